//! New connections on the Unix socket: each says what it wants in one packet and gets one answer.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Interest, Token};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::socket::{UnixCredentials, getsockopt, sockopt};
use rds_proto::admin::Request;
use rds_proto::client::{Answer, Opening, Refusal, Role};
use rds_proto::counters::Counter;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use slab::Slab;
use socket2::SockRef;

use super::{Conductor, FIRST_CLIENT, recovery, store};
use crate::events::Topic;
use crate::settings::MAX_SOCKETS;
use crate::socket::{Owner, Socket};
use crate::state::crash;
use crate::worker::Command;

/// Connections that have said nothing yet. One more pushes out the oldest, whose client retries.
const MAX_SILENT: usize = 256;
const SILENCE_PATIENCE: Duration = Duration::from_secs(5);
const ACCEPTS_PER_TURN: usize = 64;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// How long an attach that is over a limit waits for a closed socket to be retired.
const RETIRING_PATIENCE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Clients {
    /// Each with when it came.
    silent: Slab<(OwnedFd, Instant)>,
    /// When to take more from the listener's backlog.
    pub backlog_at: Option<Instant>,
}

impl Clients {
    pub fn expire(&mut self, now: Instant) {
        self.silent.retain(|_, (_, since)| now - *since < SILENCE_PATIENCE);
    }
}

/// Reads one packet, and the first descriptor that came with it.
fn receive(connection: BorrowedFd<'_>, packet: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received =
        rustix::net::recvmsg(connection, &mut [IoSliceMut::new(packet)], &mut control, flags)?;
    let shown = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((received.bytes, shown))
}

fn answer(
    connection: BorrowedFd<'_>,
    result: Result<&[BorrowedFd<'_>], Refusal>,
) -> io::Result<()> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    if let Ok(descriptors) = result {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    let packet = Answer(result.map(drop)).encode();
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendmsg(connection, &[IoSlice::new(&packet)], &mut control, flags)?;
    Ok(())
}

fn sealed_file(contents: &[u8]) -> io::Result<File> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let mut file = File::from(memfd_create("rdsd-reply", flags)?);
    file.write_all(contents)?;
    file.rewind()?;
    let seals = SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(file)
}

/// The inode and cookie of a descriptor that a client has shown, if it is a socket.
fn identify(shown: Option<OwnedFd>) -> Result<(u64, u64), Refusal> {
    let shown = shown.ok_or(Refusal::Malformed)?;
    // The cookie goes first: `fstat` on a file of the client's own file system could hang.
    let cookie = SockRef::from(&shown).cookie().map_err(|_| Refusal::UnknownSocket)?;
    Ok((nix::sys::stat::fstat(&shown).map_err(|_| Refusal::UnknownSocket)?.st_ino, cookie))
}

fn command_of(pid: i32) -> [u8; 16] {
    let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    let name = name.strip_suffix(b"\n").unwrap_or(&name);
    std::array::from_fn(|index| name.get(index).copied().unwrap_or(0))
}

impl Conductor {
    pub(super) fn accept_clients(&mut self, now: Instant) {
        for _ in 0..ACCEPTS_PER_TURN {
            match self.listener.accept() {
                Ok(connection) => self.admit_client(connection, now),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.clients.backlog_at = None;
                    return;
                }
                Err(error) => {
                    let text = format_args!("cannot accept a client: {error}");
                    self.shared.events.warn(Topic::Daemon, "rdsd", text);
                    self.clients.backlog_at = Some(now + ACCEPT_RETRY);
                    return;
                }
            }
        }
    }

    fn admit_client(&mut self, connection: OwnedFd, now: Instant) {
        let silent = &mut self.clients.silent;
        if silent.len() == MAX_SILENT {
            let oldest = silent.iter().min_by_key(|(_, (_, since))| *since).map(|(index, _)| index);
            oldest.map(|index| silent.remove(index));
        }
        let token = Token(FIRST_CLIENT + silent.vacant_key());
        let source = &mut SourceFd(&connection.as_raw_fd());
        if self.poll.registry().register(source, token, Interest::READABLE).is_ok() {
            let index = silent.insert((connection, now));
            self.hear_client(index);
        }
    }

    pub(super) fn hear_client(&mut self, index: usize) {
        let Some((connection, _)) = self.clients.silent.get(index) else { return };
        let mut packet = [0; Opening::MAX_BYTES];
        let received = receive(connection.as_fd(), &mut packet);
        if received.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            return;
        }
        let (connection, _) = self.clients.silent.remove(index);
        let _ = self.poll.registry().deregister(&mut SourceFd(&connection.as_raw_fd()));
        let (Ok((length @ 1.., shown)), Ok(client)) =
            (received, getsockopt(&connection, sockopt::PeerCredentials))
        else {
            return;
        };
        let result = Opening::decode(&packet[..length]).and_then(|opening| match opening.role {
            Role::Attach => self.attach(connection.as_fd(), client, shown),
            Role::Reattach => self.reattach(connection.as_fd(), shown),
            Role::Admin => self.administer(connection.as_fd(), client, opening.body),
        });
        if let Err(refusal) = result {
            // A client that has gone needs no answer.
            let _ = answer(connection.as_fd(), Err(refusal));
        }
    }

    /// Each socket takes two descriptors here and two in the store. Some must be left for links,
    /// and a full store would refuse without a word.
    fn socket_limit(&self) -> usize {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        let room_here = usize::try_from(descriptors / 8 * 7).unwrap_or(usize::MAX);
        let room_stored = self.manager.store_capacity().unwrap_or(usize::MAX);
        let room = room_here.min(room_stored.saturating_sub(store::OWN_DESCRIPTORS));
        self.shared.settings().limits.sockets.min(MAX_SOCKETS).min(room / 2)
    }

    fn short_of_resources(&self, error: io::Error) -> Refusal {
        self.shared.events.warn(
            Topic::Daemon,
            "rdsd",
            format_args!("cannot serve a client: {error}"),
        );
        Refusal::Resources
    }

    fn attach(
        &mut self,
        connection: BorrowedFd<'_>,
        client: UnixCredentials,
        own_end: Option<OwnedFd>,
    ) -> Result<(), Refusal> {
        let (inode, cookie) = identify(own_end)?;
        let (uid, pid) = (client.uid(), client.pid());
        let slot = self.find_slot(uid).inspect_err(|refusal| {
            self.shared.counters.add(Counter::QuotaHits, 1);
            self.shared.events.warn(Topic::Socket, format_args!("pid {pid}"), refusal);
        })?;
        let owner = Owner { uid, pid: pid as u32, inode, cookie, command: command_of(pid) };
        let shared = &self.shared;
        let socket =
            connection.try_clone_to_owned().and_then(|c| Socket::create(shared, slot, owner, c));
        let socket = Arc::new(socket.map_err(|error| self.short_of_resources(error))?);
        shared.sockets.insert(&socket);
        // Lodged before it is answered: a socket that a client has must survive us.
        if let Err(error) = store::lodge_socket(&self.manager, &socket) {
            self.forget_socket(&socket);
            return Err(self.short_of_resources(error));
        }
        crash::step();
        match answer(connection, Ok(&[socket.mapping_fd(), shared.congestion.read_only_fd()])) {
            Ok(()) => {
                crash::step();
                socket.note_answered(&shared.storage.state);
            }
            Err(_) => socket.hang_up(),
        }
        shared.counters.add(Counter::SocketsOpened, 1);
        shared.workers[shared.worker_of(slot)].post(Command::Adopt(socket));
        Ok(())
    }

    fn find_slot(&mut self, uid: u32) -> Result<usize, Refusal> {
        let (limit, user_limit) =
            (self.socket_limit(), self.shared.settings().limits.sockets_per_user);
        let deadline = Instant::now() + RETIRING_PATIENCE;
        loop {
            let vacancy = self.shared.sockets.vacancy(uid, limit, user_limit);
            // A socket that its client has just closed must not count, though its worker may not
            // have finished with it yet.
            let is_leaving =
                |s: &Arc<Socket>| s.owner.uid == uid && s.has_hung_up() && s.is_drained();
            if vacancy.is_ok()
                || Instant::now() > deadline
                || !self.shared.sockets.all().iter().any(is_leaving)
            {
                return vacancy;
            }
            std::thread::yield_now();
            self.read_reports(Instant::now());
        }
    }

    pub(super) fn forget_socket(&self, socket: &Socket) {
        Socket::erase(&self.shared.storage.state, socket.id.slot());
        store::remove_socket(&self.manager, socket.id.slot());
        self.shared.sockets.remove(socket.id);
        self.shared.counters.absorb(&socket.all_counters());
    }

    fn reattach(&self, connection: BorrowedFd<'_>, shown: Option<OwnedFd>) -> Result<(), Refusal> {
        let identity = identify(shown)?;
        let is_shown =
            |s: &Arc<Socket>| (s.owner.inode, s.owner.cookie) == identity && !s.is_closed();
        let socket =
            self.shared.sockets.all().into_iter().find(is_shown).ok_or(Refusal::UnknownSocket)?;
        let _ =
            answer(connection, Ok(&[socket.mapping_fd(), self.shared.congestion.read_only_fd()]));
        Ok(())
    }

    fn administer(
        &mut self,
        connection: BorrowedFd<'_>,
        client: UnixCredentials,
        body: &[u8],
    ) -> Result<(), Refusal> {
        let request = serde_json::from_slice(body)
            .map_err(|error| if error.is_data() { Refusal::Version } else { Refusal::Malformed })?;
        let reply = match request {
            Request::Status => {
                recovery::succeeded(&self.shared);
                serde_json::to_vec(&self.status())
            }
            Request::Messages { queue } => serde_json::to_vec(&self.messages(queue)),
            Request::Events { after } => serde_json::to_vec(&self.shared.events.after(after)),
            Request::Reset { peer }
                if [0, nix::unistd::geteuid().as_raw()].contains(&client.uid()) =>
            {
                serde_json::to_vec(&self.peers.reset(peer, Instant::now()))
            }
            Request::Reset { .. } => return Err(Refusal::Permission),
            _ => return Err(Refusal::Version),
        };
        let file = reply.map_err(io::Error::from).and_then(|reply| sealed_file(&reply));
        let file = file.map_err(|error| self.short_of_resources(error))?;
        let _ = answer(connection, Ok(&[file.as_fd()]));
        Ok(())
    }
}
