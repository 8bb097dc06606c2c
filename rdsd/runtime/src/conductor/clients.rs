//! Gives clients their sockets, and keeps the descriptors of each for as long as it lives.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rds_proto::client::{Mapping, Refusal, option};
use rdsd_engine::Conductor;
use rdsd_store::layout::Owner;
use rdsd_store::{Principal, SocketSlot, crash};
use rdsd_sys::SharedFile;

use super::descriptors;
use super::openings::Caller;
use super::shown::Identity;
use crate::connection::UnixConnection;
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
        manager: Arc<dyn ServiceManager>,
        post: Arc<Post>,
    ) -> Self {
        let spare_file = UnixConnection::make_file().ok();
        Self { connections, spare_file, latest_command: None, manager, post }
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

    /// Makes a socket of the caller's connection. It reads this `board`, and tenants have taken this
    /// many places in the descriptor store.
    pub fn attach(
        &mut self,
        caller: &Caller,
        Identity { inode, cookie }: Identity,
        (board, taken_places): (Arc<File>, usize),
        engine: &mut Conductor,
    ) -> Result<(), Refusal> {
        let Caller { user: uid, tenant, pid, .. } = *caller;
        let slot = self.find_slot(caller.principal(), taken_places, engine);
        let slot = slot.inspect_err(|&refusal| engine.note_refused_socket(pid, refusal))?;
        let file = self.spare_file.take().map_or_else(UnixConnection::make_file, Ok);
        let file = file.map_err(|error| short_of_resources(&self.post, error))?;
        let connection = UnixConnection::create(
            Arc::clone(&caller.connection),
            (file, board),
            tenant,
            self.post.clone(),
        );
        let owner = Owner { uid, tenant, pid, inode, cookie, command: self.command_of(pid) };
        let socket = engine.create_socket(slot, owner, connection.client());
        // It is lodged before it is answered, because a socket that a client has must outlive us.
        if let Err(error) = descriptors::lodge_socket(&*self.manager, slot, &connection) {
            engine.abandon(socket);
            descriptors::remove_socket(&*self.manager, slot);
            return Err(short_of_resources(&self.post, error));
        }
        crash::step();
        engine.adopt(socket, connection.files().send(caller.connection.as_fd()));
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
        known.files().send(caller.connection.as_fd());
        Ok(())
    }

    /// How many sockets there are descriptors for. Each takes two here and two in the descriptor
    /// store. Some of ours must be left for links, and a full store would refuse without a word.
    fn room(&self, taken_places: usize) -> usize {
        let room_here = shares::socket_descriptors();
        let room_stored = self.manager.store_capacity().unwrap_or(usize::MAX);
        room_here.min(room_stored.saturating_sub(descriptors::OWN_DESCRIPTORS + taken_places)) / 2
    }

    fn find_slot(
        &mut self,
        user: Principal,
        taken_places: usize,
        engine: &mut Conductor,
    ) -> Result<SocketSlot, Refusal> {
        let (room, deadline) = (self.room(taken_places), Instant::now() + RETIRING_TIMEOUT);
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
pub(super) fn short_of_resources(post: &Post, error: impl Display) -> Refusal {
    post.warn(format_args!("cannot serve a client: {error:#}"));
    Refusal::Resources
}

fn read_command(pid: u32) -> [u8; 16] {
    let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    let name = name.strip_suffix(b"\n").unwrap_or(&name);
    std::array::from_fn(|index| name.get(index).copied().unwrap_or(0))
}
