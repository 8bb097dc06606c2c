//! The daemon's side of a client's socket.
//!
//! Nothing in the mapping is trusted. The cursors that count are here and in the state; a value
//! from the client is loaded once and checked, and a bad one closes that socket alone.

mod connection;
mod control;
mod credit;
mod overshoot;
mod receiver;
mod remote;
mod route;
mod sender;
mod stored;
mod table;

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

pub use credit::Load;
use parking_lot::Mutex;
use rds_proto::admin;
use rds_proto::client::{Binding, MAX_BUFFER_BYTES, Mapping, Refusal, RingError, WakeWord};
use rds_proto::counters::{Counter, Counters, Scope};
pub use receiver::Delivery;
pub use stored::{Owner, SocketId};
pub use table::Sockets;

use self::credit::Credit;
use self::receiver::Receiver;
use self::sender::Sender;
use crate::events::Topic;
use crate::inbox::Inbox;
use crate::remote::Regions;
use crate::shared::Shared;
use crate::state::{Journal, crash};
use crate::sys::SharedFile;
use crate::worker::Command;

/// The start of each ring is where light traffic stays, so it is never given back.
const KEPT_RING_BYTES: usize = 16 << 10;

/// How a client broke the protocol.
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("in a ring, {0}")]
    Ring(#[from] RingError),
    #[error("it sent a message before binding")]
    Unbound,
    #[error("it sent a packet of {0} bytes, which is neither a bell nor a plug")]
    Packet(usize),
    #[error("it has more transfers under way than there are tickets")]
    Tickets,
}

/// What came of a worker's visit to a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visit {
    /// Something was done, so more is likely soon.
    Busy,
    /// The same, and messages are left in the ring.
    Behind,
    /// There was nothing to do.
    Idle,
    /// Messages wait in the ring for a limit to ease. Nothing announces that, so try again later.
    HeldUp,
    /// The socket is closed and its ring is drained.
    Finished,
}

/// See the module's description.
pub struct Socket {
    /// Its slot and generation.
    pub id: SocketId,
    /// Who opened it.
    pub owner: Owner,
    /// Its counters.
    pub counters: Counters,
    /// None if the client hung up while no daemon ran.
    connection: Option<OwnedFd>,
    file: SharedFile,
    binding: OnceLock<Binding>,
    sender: Mutex<Sender>,
    receiver: Arc<Mutex<Receiver>>,
    credit: Mutex<Credit>,
    home: Arc<Inbox<Command>>,
    /// Set while the home worker polls the socket or has been asked to.
    attended: AtomicBool,
    closed: AtomicBool,
    faulted: AtomicBool,
    /// The receiver waits for the client to read: to refill the ring, or to end congestion.
    awaits_reader: AtomicBool,
    relief_announced: AtomicBool,
    /// A plug lies unread in the connection.
    plugged: AtomicBool,
    regions: Mutex<Regions>,
    transfers_under_way: AtomicUsize,
    /// A transfer has ended with a completion, and the client has yet to be nudged.
    completion_due: AtomicBool,
}

impl Socket {
    #[inline]
    fn mapping(&self) -> Mapping<'_> {
        Mapping::new(self.file.bytes())
    }

    /// The descriptor of the mapping.
    pub fn mapping_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The daemon's end of the connection.
    pub fn connection(&self) -> Option<BorrowedFd<'_>> {
        self.connection.as_ref().map(AsFd::as_fd)
    }

    /// The socket's address, once it has one.
    pub fn binding(&self) -> Option<Binding> {
        self.binding.get().copied()
    }

    /// Whether the client is gone or was cut off.
    pub fn is_closed(&self) -> bool {
        self.closed.load(SeqCst)
    }

    fn send_buffer_bytes(&self) -> u64 {
        self.mapping().header.options.send_buffer_bytes.load(Relaxed).min(MAX_BUFFER_BYTES).into()
    }

    fn receive_buffer_bytes(&self) -> u64 {
        let asked = self.mapping().header.options.receive_buffer_bytes.load(Relaxed);
        asked.min(MAX_BUFFER_BYTES).into()
    }

    /// Where the client says that it last waited.
    pub fn client_cpu(&self) -> Option<usize> {
        (self.mapping().header.signals.waiter_cpu.load(Relaxed) as usize).checked_sub(1)
    }

    /// Makes the home worker visit the socket.
    pub fn poke(&self) {
        if !self.attended.swap(true, SeqCst) {
            self.home.post(Command::Visit(self.id));
        }
    }

    /// Some port has been relieved, perhaps one that this socket waits for.
    pub fn announce_relief(&self) {
        self.relief_announced.store(true, SeqCst);
        self.poke();
    }

    /// Home worker: starts polling, so that nobody needs to wake it.
    pub fn attend(&self) {
        self.attended.store(true, SeqCst);
        self.mapping().header.signals.doorbell.wake();
    }

    /// Home worker: stops polling. It must visit once more.
    pub fn leave(&self) {
        self.attended.swap(false, SeqCst);
        self.mapping().header.signals.doorbell.sleep();
    }

    /// Home worker: does a bounded share of whatever the socket needs.
    pub fn visit(self: &Arc<Self>, shared: &Shared, journal: &mut Journal, now: Instant) -> Visit {
        let mut sender = self.sender.lock();
        if self.is_closed() {
            return sender.drain_closed(self, shared, journal, now);
        }
        let header = self.mapping().header;
        let request = (!header.mailbox.is_idle()).then(|| header.mailbox.asked());
        let mut visit = sender.drain(self, shared, journal, now, request.is_some());
        sender.serve_flush(self);
        let mut busy = request.is_some();
        if self.awaits_reader.load(SeqCst) || request.is_some() {
            busy |= self.serve_reader(shared, journal);
        }
        if let Some(number) = request {
            self.answer(number, &mut sender, shared, journal);
        }
        busy |= self.settle_interest(&mut sender, shared, journal);
        busy |= self.announce_completions(shared, journal);
        self.unplug_if_room(shared);
        if busy && visit != Visit::Behind {
            visit = Visit::Busy;
        }
        visit
    }

    /// Wakes senders whose congested ports were relieved, and raises `POLLIN` if they asked.
    fn settle_interest(
        self: &Arc<Self>,
        sender: &mut Sender,
        shared: &Shared,
        journal: &mut Journal,
    ) -> bool {
        let header = self.mapping().header;
        let serial = Some(header.interest.serial());
        let announced = self.relief_announced.load(SeqCst);
        if !announced && sender.interest_serial == serial {
            return false;
        }
        // After a crash a notice may be set whose nudge never went.
        let recovered = std::mem::replace(&mut sender.interest_serial, serial).is_none();
        self.relief_announced.swap(false, SeqCst);
        if header.interest.is_waiting() {
            // Before looking, so that no relief falls between the two.
            shared.congestion.await_relief(self);
        }
        let reliefs = &shared.congestion.board().reliefs;
        let noticed = header.interest.settle(|class| reliefs[class].load(SeqCst));
        crash::step();
        if noticed || recovered && header.interest.notice() != 0 {
            self.nudge(shared, journal);
        }
        wake(&header.signals.writable);
        announced
    }

    /// Frees the port, ends the offers and drops what the client has not read. What it sent is
    /// still drained, by the home worker. Any thread may call this, and again.
    pub fn close(&self, shared: &Shared, journal: &mut Journal) {
        self.close_receiver(shared, journal);
        shared.remote.offers.revoke_all(self.id);
        shared.sockets.unbind(self);
        if self.binding().is_some_and(|binding| !shared.sockets.has_host(binding.host)) {
            // If the address has left this host, it is now free to be a peer's.
            shared.routing_version.fetch_add(1, SeqCst);
        }
        self.hang_up();
        self.poke();
    }

    /// Cuts off a client that broke the protocol. The hang-up makes the home worker close it.
    fn fault(&self, shared: &Shared, fault: Fault) {
        if !self.faulted.swap(true, SeqCst) {
            shared.counters.add(Counter::ClientFaults, 1);
            shared.events.warn(Topic::Socket, self, format_args!("closed because {fault}"));
            self.mapping().header.identity.set_closure(Refusal::Corrupt);
            self.hang_up();
        }
    }

    /// Conductor, once a second: gives back the pages of rings that have lain empty since.
    pub fn trim(&self) {
        self.trim_receive_ring();
        if let Some(mut sender) = self.sender.try_lock() {
            sender.trim(self);
        }
    }

    /// Whether the daemon has taken all that the client has sent.
    pub fn is_drained(&self) -> bool {
        self.sender.lock().read == self.mapping().header.sending.tail.load().position
    }

    /// The socket's counters, with those that the client keeps.
    pub fn all_counters(&self) -> Counters {
        let (all, options) = (Counters::default(), &self.mapping().header.options);
        all.absorb(&self.counters);
        all.add(Counter::Enobufs, options.enobufs.load(Relaxed));
        all.add(Counter::Ewouldblock, options.ewouldblock.load(Relaxed));
        all
    }

    /// The socket as status shows it.
    pub fn status(&self) -> admin::Socket {
        let (binding, peer) = (self.binding(), self.mapping().header.options.peer());
        let (receive_queue_bytes, congested) = self.receive_queue();
        admin::Socket {
            address: binding.map(|binding| binding.host.ip()),
            port: binding.map_or(0, |binding| binding.port),
            transport: binding.map(|binding| binding.transport),
            connected_address: peer.map(|(host, _)| host.ip()),
            connected_port: peer.map_or(0, |(_, port)| port),
            pid: self.owner.pid,
            uid: self.owner.uid,
            command: self.owner.command(),
            inode: self.owner.inode,
            send_buffer_bytes: self.send_buffer_bytes(),
            receive_buffer_bytes: self.receive_buffer_bytes(),
            send_queue_bytes: self.send_queue_bytes(),
            receive_queue_bytes,
            congested,
            counters: self.all_counters().by_name(Scope::Socket),
        }
    }
}

impl fmt::Display for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.binding() {
            Some(Binding { host, port, .. }) => write!(f, "socket {}", host.with_port(port))?,
            None => write!(f, "unbound socket")?,
        }
        write!(f, " of pid {}", self.owner.pid)
    }
}

/// Wakes the clients that sleep on `word`, if any do.
#[inline]
fn wake(word: &WakeWord) {
    if word.advance() {
        crash::step();
        wake_all(word);
    }
}

fn wake_all(word: &WakeWord) {
    // It cannot fail on a word that is mapped and aligned.
    let _ = rustix::thread::futex::wake(
        &word.0,
        rustix::thread::futex::Flags::empty(),
        i32::MAX as u32,
    );
}
