//! A client's Unix connection and memfd, as the engine uses them.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, Shutdown, recv, send, shutdown};
use rds_proto::client::{ARENA_BYTES, FILE_BYTES, MAPPING_BYTES, Token, WakeWord};
use rdsd_base::{Client, Connection};
use rdsd_store::{Memory, SocketSlot, WorkerId};
use rdsd_sys::{Mapped, SharedFile};
use rdsd_transport::Source;
use rustix::thread::futex;

/// The two descriptors of a socket.
pub struct UnixConnection {
    /// None if the client hung up while no daemon was running.
    fd: Option<OwnedFd>,
    file: Arc<SharedFile>,
    worker_registries: Arc<[Registry]>,
}

impl UnixConnection {
    /// For a new socket, with a mapping of zeros.
    pub fn create(fd: OwnedFd, worker_registries: Arc<[Registry]>) -> io::Result<Arc<Self>> {
        let file = SharedFile::create_partly_mapped("rds-socket", FILE_BYTES, MAPPING_BYTES)?;
        Ok(Arc::new(Self { fd: Some(fd), file: Arc::new(file), worker_registries }))
    }

    /// From what the descriptor store has kept.
    pub fn recover(
        fd: Option<OwnedFd>,
        mapping: OwnedFd,
        worker_registries: Arc<[Registry]>,
    ) -> io::Result<Arc<Self>> {
        let file = SharedFile::open_partly_mapped(mapping, FILE_BYTES, MAPPING_BYTES)?;
        Ok(Arc::new(Self { fd, file: Arc::new(file), worker_registries }))
    }

    /// What the engine is given.
    pub fn client(self: &Arc<Self>) -> Client {
        Client { mapping: Memory::new(self.file.clone()), connection: self.clone() }
    }

    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.fd.as_ref().map(AsFd::as_fd)
    }

    pub fn mapping_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The length of the next packet, which is removed unless `flags` say to peek.
    fn next_packet(&self, flags: MsgFlags) -> Option<usize> {
        let flags = flags | MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_TRUNC;
        recv(self.fd()?.as_raw_fd(), &mut [], flags).ok()
    }
}

impl Connection for UnixConnection {
    fn watch(&self, worker: WorkerId, slot: SocketSlot) -> io::Result<bool> {
        let Some(fd) = self.fd() else { return Ok(false) };
        let (registry, token) = (&self.worker_registries[worker.0], Source::Socket(slot).token());
        registry.register(&mut SourceFd(&fd.as_raw_fd()), token, Interest::READABLE).map(|()| true)
    }

    fn unwatch(&self, worker: WorkerId) {
        // Closing ours would not do, since the descriptor store's copy keeps it in the epoll set.
        if let Some(fd) = self.fd() {
            let _ = self.worker_registries[worker.0].deregister(&mut SourceFd(&fd.as_raw_fd()));
        }
    }

    fn peek_packet(&self) -> Option<usize> {
        self.next_packet(MsgFlags::MSG_PEEK)
    }

    fn skip_packet(&self) {
        self.next_packet(MsgFlags::empty());
    }

    fn unread_bytes(&self) -> usize {
        self.fd().and_then(|fd| rustix::io::ioctl_fionread(fd).ok()).unwrap_or(0) as usize
    }

    fn send_token(&self, token: Token) {
        if let Some(fd) = self.fd() {
            // A connection that is full is readable already, and one that is closed needs nothing.
            let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
            let _ = send(fd.as_raw_fd(), &token.encode(), flags);
        }
    }

    fn has_unread_output(&self) -> bool {
        self.fd().is_some_and(rdsd_sys::has_unread_output)
    }

    fn has_hung_up(&self) -> bool {
        self.fd().is_none_or(|fd| {
            let mut watched = [PollFd::new(fd, PollFlags::from_bits_retain(libc::POLLRDHUP))];
            poll(&mut watched, PollTimeout::ZERO) == Ok(1)
        })
    }

    fn hang_up(&self) {
        // Closing it would not end it, since the descriptor store holds a copy.
        if let Some(fd) = self.fd() {
            let _ = shutdown(fd.as_raw_fd(), Shutdown::Both);
        }
    }

    fn wake(&self, word: &WakeWord) {
        // It cannot fail on a word that is mapped and aligned.
        let _ = futex::wake(&word.0, futex::Flags::empty(), i32::MAX as u32);
    }

    fn map_arena(&self) -> io::Result<Memory> {
        Ok(Memory::new(Arc::new(Mapped::new(self.mapping_fd(), MAPPING_BYTES, ARENA_BYTES)?)))
    }

    fn discard_arena(&self, range: Range<usize>) {
        self.file.discard(MAPPING_BYTES + range.start..MAPPING_BYTES + range.end);
    }
}
