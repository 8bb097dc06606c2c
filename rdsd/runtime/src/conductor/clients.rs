//! Gives clients their sockets, and keeps the descriptors of each for as long as it lives.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rds_proto::client::{Mapping, Refusal, option};
use rdsd_engine::Conductor;
use rdsd_store::layout::Owner;
use rdsd_store::{SocketSlot, Uid, crash};
use rdsd_sys::SharedFile;

use super::descriptors;
use super::openings::Caller;
use super::shown::Identity;
use crate::connection::UnixConnection;
use crate::packets::answer;
use crate::post::Post;
use crate::{ServiceManager, shares};

/// How long an attach that is over a limit waits for a closed socket to be retired.
const RETIRING_TIMEOUT: Duration = Duration::from_millis(100);
const RETIRING_CHECK_INTERVAL: Duration = Duration::from_micros(50);

/// How long a process that opens one socket after another is taken to keep its name.
const COMMAND_LIFETIME: Duration = Duration::from_millis(5);

/// The descriptors of all sockets.
pub(super) struct Clients {
    connections: BTreeMap<SocketSlot, Arc<UnixConnection>>,
    /// The board, opened for reading only.
    board: File,
    /// The next socket's memfd. It is made while the last client is busy with its answer.
    spare_file: Option<SharedFile>,
    /// The last client's pid, its command, and when that was read.
    latest_command: Option<(u32, [u8; 16], Instant)>,
    manager: Arc<dyn ServiceManager>,
    post: Arc<Post>,
}

impl Clients {
    pub fn new(
        connections: BTreeMap<SocketSlot, Arc<UnixConnection>>,
        board: File,
        manager: Arc<dyn ServiceManager>,
        post: Arc<Post>,
    ) -> Self {
        let spare_file = UnixConnection::make_file().ok();
        Self { connections, board, spare_file, latest_command: None, manager, post }
    }

    /// Gives the engine what its workers have reported, and closes the sockets that this ends.
    pub fn read_reports(&mut self, engine: &mut Conductor, now: Instant) {
        let mut reports = Vec::new();
        self.post.conductor.collect(&mut reports);
        for report in reports {
            if let Some(slot) = engine.handle(report, now) {
                descriptors::remove_socket(&*self.manager, slot);
                self.connections.remove(&slot);
            }
        }
    }

    pub fn tick(&self) {
        self.connections.values().for_each(|connection| connection.retry_if_held_up());
    }

    /// Makes a socket of the caller's connection.
    pub fn attach(
        &mut self,
        caller: &Caller,
        Identity { inode, cookie }: Identity,
        engine: &mut Conductor,
    ) -> Result<(), Refusal> {
        let (uid, pid) = (caller.user, caller.pid);
        let slot = self.find_slot(uid, engine);
        let slot = slot.inspect_err(|&refusal| engine.note_refused_socket(pid, refusal))?;
        let file = self.spare_file.take().map_or_else(UnixConnection::make_file, Ok);
        let file = file.map_err(|error| short_of_resources(&self.post, error))?;
        let connection =
            UnixConnection::create(Arc::clone(&caller.connection), file, self.post.clone());
        let owner = Owner { uid, pid, inode, cookie, command: self.command_of(pid) };
        let socket = engine.create_socket(slot, owner, connection.client());
        // It is lodged before it is answered, because a socket that a client has must outlive us.
        if let Err(error) = descriptors::lodge_socket(&*self.manager, slot, &connection) {
            engine.abandon(socket);
            descriptors::remove_socket(&*self.manager, slot);
            return Err(short_of_resources(&self.post, error));
        }
        crash::step();
        engine.adopt(socket, self.send_files(caller.connection.as_fd(), connection.mapping_fd()));
        self.connections.insert(slot, connection);
        self.spare_file = UnixConnection::make_file().ok();
        Ok(())
    }

    fn command_of(&mut self, pid: u32) -> [u8; 16] {
        let is_fresh =
            |&(known, _, at): &(_, _, Instant)| known == pid && at.elapsed() < COMMAND_LIFETIME;
        let latest = self.latest_command.filter(is_fresh);
        self.latest_command
            .insert(latest.unwrap_or_else(|| (pid, read_command(pid), Instant::now())))
            .1
    }

    /// Gives the caller the mapping of the socket whose descriptor it has shown. The first release's
    /// library sends no `body`.
    pub fn reattach(
        &self,
        caller: &Caller,
        (Identity { inode, cookie }, body): (Identity, &[u8]),
        engine: &Conductor,
    ) -> Result<(), Refusal> {
        let known = engine.find_socket(inode, cookie).and_then(|slot| self.connections.get(&slot));
        let known = known.ok_or(Refusal::UnknownSocket)?;
        if body.first().is_none_or(|&flags| u32::from(flags) & option::LONG_MESSAGES == 0) {
            let mapping = known.client().mapping;
            Mapping::new(mapping.bytes())
                .header
                .options
                .flags
                .fetch_and(!option::LONG_MESSAGES, SeqCst);
        }
        self.send_files(caller.connection.as_fd(), known.mapping_fd());
        Ok(())
    }

    /// Answers with a socket's mapping and the board, and says whether that went.
    pub fn send_files(&self, to: BorrowedFd<'_>, mapping: BorrowedFd<'_>) -> bool {
        answer(to, Ok(&[mapping, self.board.as_fd()]))
    }

    /// How many sockets there are descriptors for. Each takes two here and two in the descriptor
    /// store. Some of ours must be left for links, and a full store would refuse without a word.
    fn room(&self) -> usize {
        let room_here = shares::socket_descriptors();
        let room_stored = self.manager.store_capacity().unwrap_or(usize::MAX);
        room_here.min(room_stored.saturating_sub(descriptors::OWN_DESCRIPTORS)) / 2
    }

    fn find_slot(&mut self, user: Uid, engine: &mut Conductor) -> Result<SocketSlot, Refusal> {
        let (room, deadline) = (self.room(), Instant::now() + RETIRING_TIMEOUT);
        loop {
            let vacancy = engine.socket_vacancy(user, room);
            // A socket that its client has just closed must not count against a limit, though its
            // worker may not have finished with it yet.
            if vacancy.is_ok()
                || Instant::now() > deadline
                || !(engine.has_closing_socket(user) || engine.evict_closed_socket(user))
            {
                return vacancy;
            }
            std::thread::sleep(RETIRING_CHECK_INTERVAL);
            self.read_reports(engine, Instant::now());
        }
    }
}

/// Tells the operator why a client could not be served, and gives what the client is told.
pub(super) fn short_of_resources(post: &Post, error: io::Error) -> Refusal {
    post.warn(format_args!("cannot serve a client: {error}"));
    Refusal::Resources
}

fn read_command(pid: u32) -> [u8; 16] {
    let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    let name = name.strip_suffix(b"\n").unwrap_or(&name);
    std::array::from_fn(|index| name.get(index).copied().unwrap_or(0))
}
