//! A client that uses its connection and mapping directly, and so can break every rule.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Release};

use rds_proto::client::{Kind, MAPPING_BYTES, Mapping, Opening, Record, Refusal, Request, Role};
use rds_proto::memory::Span;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use socket2::Socket;

use crate::{admin, uninterrupted, wait_until};

/// A file mapped shared and writable.
#[derive(Debug)]
pub struct Mapped {
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Mapped {}

impl Mapped {
    /// Maps the first `length` bytes.
    pub fn new(file: &File, length: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mmap(ptr::null_mut(), length, access, MapFlags::SHARED, file, 0) }?;
        Ok(Self { start: NonNull::new(start.cast()).expect("a mapping"), length })
    }

    /// Its bytes.
    pub fn span(&self) -> Span<'_> {
        // SAFETY: the bytes stay mapped and writable until the drop, and only spans reach them.
        unsafe { Span::from_raw(self.start, self.length) }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and no span outlives the borrow that made it.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.length) };
    }
}

/// A message from a receive ring.
#[derive(Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Popped {
    pub record: Record,
    pub attachment: Vec<u64>,
    pub payload: Vec<u8>,
}

/// An attached socket, without librds.
#[derive(Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct RawClient {
    pub connection: Socket,
    pub mapping_file: File,
    pub board_file: File,
    pub memory: Mapped,
}

impl RawClient {
    /// Attaches and binds.
    #[track_caller]
    pub fn bind(daemon: &Path, address: SocketAddr) -> Self {
        let client = Self::attach(daemon);
        client.try_bind(address).expect("binding");
        client
    }

    /// Attaches, and stays unbound.
    #[track_caller]
    pub fn attach(daemon: &Path) -> Self {
        let connection = admin::connect(daemon).expect("connecting");
        admin::send(&connection, &Opening::prefix(Role::Attach), &[connection.as_fd()])
            .expect("attaching");
        let files = admin::answer(&connection).expect("attaching");
        let [mapping_file, board_file] = files.try_into().expect("a mapping and a board");
        let client = Self::over(connection, mapping_file, board_file);
        client.mapping().header.signals.attached.store(1, std::sync::atomic::Ordering::SeqCst);
        client
    }

    /// Takes over the client's side of a socket that exists already.
    pub fn over(connection: Socket, mapping_file: File, board_file: File) -> Self {
        let memory = Mapped::new(&mapping_file, MAPPING_BYTES).expect("mapping");
        Self { connection, mapping_file, board_file, memory }
    }

    /// Asks for an address.
    #[track_caller]
    pub fn try_bind(&self, address: SocketAddr) -> Result<(), Refusal> {
        self.request(Request::Bind { host: address.into(), port: address.port(), transport: None })
    }

    /// The mapping's parts.
    pub fn mapping(&self) -> Mapping<'_> {
        Mapping::new(self.memory.span())
    }

    /// Wakes the daemon, whether it asked for that or not.
    pub fn ring(&self) {
        let _ = self.connection.send_with_flags(&[0], libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
    }

    /// Makes a control request and waits for the reply.
    #[track_caller]
    pub fn request(&self, request: Request) -> Result<(), Refusal> {
        let mailbox = &self.mapping().header.mailbox;
        mailbox.post(request);
        self.ring();
        wait_until("the reply to a request", || mailbox.is_idle());
        mailbox.reply().map(drop)
    }

    /// Puts a message in the send ring, with no regard for the send buffer, congestion or routes.
    /// Says whether there was room.
    pub fn push(&self, target: SocketAddr, payload: &[u8]) -> bool {
        self.push_attached(target, &[], payload)
    }

    /// The same, with any words as its attachment.
    pub fn push_attached(&self, target: SocketAddr, attachment: &[u64], payload: &[u8]) -> bool {
        let Mapping { header, send_ring, .. } = self.mapping();
        let record = Record::message(target.into(), target.port(), payload.len() as u32);
        let record = Record { attachment_words: attachment.len() as u8, ..record };
        let entered = header.sending.gate.enter();
        let (tail, read) = (header.sending.tail.load(), header.drained.read.load(Acquire));
        let placed = entered.then(|| send_ring.place(tail, read, &record)).flatten();
        if let Some(placed) = placed {
            placed
                .attachment
                .iter()
                .zip(attachment)
                .for_each(|(word, &value)| word.store(value, Release));
            placed.payload.copy_from(payload);
            header.sending.tail.publish(placed.tail);
        }
        header.sending.gate.leave();
        header.signals.doorbell.ring(|| {
            self.ring();
            true
        });
        placed.is_some()
    }

    /// Takes the next message out of the receive ring, if there is one.
    pub fn pop(&self) -> Option<Popped> {
        let Mapping { header, receive_ring, .. } = self.mapping();
        loop {
            let (read, tail) =
                (header.receiving.read.load(Acquire), header.delivered.tail.load().0);
            let entry = receive_ring.peek(read, tail).expect("a sound receive ring")?;
            let attachment = entry.attachment.iter().map(|word| word.load(Acquire)).collect();
            let mut payload = Vec::new();
            entry.payload.view().append_to(&mut payload);
            let before = header.receiving.read_bytes.at(read);
            header.receiving.read_bytes.prepare(before, before + payload.len() as u64, entry.next);
            header.receiving.read.store(entry.next, Release);
            self.ring();
            if entry.record.kind == Kind::Message {
                return Some(Popped { record: entry.record, attachment, payload });
            }
        }
    }

    /// Waits for the daemon to hang up, and gives the reason that it left in the mapping.
    #[track_caller]
    pub fn wait_for_hang_up(&self) -> Option<Refusal> {
        wait_for_end(&self.connection);
        self.mapping().header.identity.closure().err()
    }
}

impl Drop for RawClient {
    fn drop(&mut self) {
        crate::close_now(&self.connection);
    }
}

/// Reads until the other side closes or resets a connection that has a read time-out.
#[track_caller]
pub fn wait_for_end(mut connection: impl Read) {
    let start = std::time::Instant::now();
    loop {
        match uninterrupted(|| connection.read(&mut [0; 16 << 10])) {
            Ok(0) => return,
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => return,
            Ok(_) => assert!(start.elapsed() < crate::PATIENCE, "the daemon does not hang up"),
            Err(error) => panic!("waiting for the daemon to hang up: {error}"),
        }
    }
}

/// Makes `MSG_PEEK` pass over the short packets that are queued in a socket.
pub fn hide_from_peeks(socket: &Socket) {
    let (fd, offset) = (std::os::fd::AsRawFd::as_raw_fd(socket), 1000 as libc::c_int);
    let (value, length) = ((&raw const offset).cast(), size_of_val(&offset) as libc::socklen_t);
    // SAFETY: the value is an int, as its length says.
    let returned =
        unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_PEEK_OFF, value, length) };
    assert_eq!(returned, 0);
}
