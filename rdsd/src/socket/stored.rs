//! A socket's slot in the state, and the making of a [`Socket`] from one.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rds_proto::client::{Binding, FILE_BYTES, MAPPING_BYTES, Mapping};
use rds_proto::counters::Counters;

use super::{Credit, Receiver, Sender, Socket, wake_all};
use crate::shared::Shared;
use crate::state::{SLOT_WORDS, State, Unusable, Word};
use crate::sys::{self, SharedFile};

/// Where each field starts in the slot.
pub(super) mod field {
    /// 0 in a free slot.
    pub const ID: usize = 0;
    /// 1 once the attach has been answered.
    pub const ANSWERED: usize = 1;
    /// 1 once the port has been freed.
    pub const CLOSED: usize = 2;
    /// Five words.
    pub const OWNER: usize = 3;
    /// Four words.
    pub const BINDING: usize = 8;
    /// The number of the request that bound the socket.
    pub const BOUND_BY: usize = 12;
    /// The send ring's read position, and the payload bytes before it.
    pub const SENDER: usize = 13;
    /// The receive ring's tail (two words), and the payload bytes ever delivered.
    pub const RECEIVER: usize = 15;
    /// The overflow log's root, three words.
    pub const OVERFLOW: usize = 18;
}

/// Names a socket for as long as the state lives. It is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SocketId(pub u64);

impl SocketId {
    /// The socket's slot.
    #[inline]
    pub fn slot(self) -> usize {
        self.0 as u16 as usize
    }

    pub(super) fn word(self, field: usize) -> Word {
        Word::socket(self.slot()) + field
    }
}

/// Who opened a socket.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    /// Whose limits the socket counts against.
    pub uid: u32,
    /// The process that connected.
    pub pid: u32,
    /// The inode of the client's end of the connection.
    pub inode: u64,
    /// That end's `SO_COOKIE`, which the kernel never gives out twice.
    pub cookie: u64,
    /// The process's name, padded with zeros.
    pub command: [u8; 16],
}

impl Owner {
    /// The process's name.
    pub fn command(&self) -> String {
        let name = self.command.split(|&byte| byte == 0).next().unwrap_or_default();
        String::from_utf8_lossy(name).into_owned()
    }

    fn to_words(self) -> [u64; 5] {
        let command = u128::from_le_bytes(self.command);
        let ids = u64::from(self.uid) << 32 | u64::from(self.pid);
        [ids, self.inode, self.cookie, command as u64, (command >> 64) as u64]
    }

    fn from_words([ids, inode, cookie, low, high]: [u64; 5]) -> Self {
        let command = (u128::from(high) << 64 | u128::from(low)).to_le_bytes();
        Self { uid: (ids >> 32) as u32, pid: ids as u32, inode, cookie, command }
    }
}

impl Socket {
    /// Makes a socket in a free slot.
    pub fn create(
        shared: &Shared,
        slot: usize,
        owner: Owner,
        connection: OwnedFd,
    ) -> io::Result<Self> {
        let file = SharedFile::create_partly_mapped("rds-socket", FILE_BYTES, MAPPING_BYTES)?;
        Mapping::new(file.bytes()).initialise();
        let state = &shared.storage.state;
        let generation = state.load(Word::SOCKET_GENERATION) + 1;
        state.store(Word::SOCKET_GENERATION, generation);
        state.raise(Word::SOCKET_SLOTS_USED, slot as u64 + 1);
        let mut words = [0; SLOT_WORDS];
        words[field::ID] = generation << 16 | slot as u64;
        words[field::OWNER..field::BINDING].copy_from_slice(&owner.to_words());
        state.fill_slot(Word::socket(slot), &words);
        Self::load(shared, slot, file, Some(connection)).map_err(io::Error::other)
    }

    /// Recovery: makes the socket of a slot from the descriptors that the store kept.
    pub fn recover(
        shared: &Shared,
        slot: usize,
        mapping: OwnedFd,
        connection: Option<OwnedFd>,
    ) -> Result<Self, Unusable> {
        let file = SharedFile::open_partly_mapped(mapping, FILE_BYTES, MAPPING_BYTES)?;
        let socket = Self::load(shared, slot, file, connection)?;
        if shared.storage.state.load(socket.id.word(field::ANSWERED)) == 0 {
            // The client marks the mapping before it takes the answer off the connection, so an
            // answer that was sent shows in one place or the other, in this order.
            let queued = socket.connection().is_some_and(|fd| sys::has_unread_output(fd));
            if queued || socket.mapping().header.signals.attached.load(Acquire) != 0 {
                socket.note_answered(&shared.storage.state);
            } else {
                socket.hang_up();
            }
        }
        Ok(socket)
    }

    fn load(
        shared: &Shared,
        slot: usize,
        file: SharedFile,
        connection: Option<OwnedFd>,
    ) -> Result<Self, Unusable> {
        let state = &shared.storage.state;
        let id = SocketId(state.load(Word::socket(slot)));
        if id.slot() != slot {
            return Err(Unusable::Damaged("a socket is in the wrong slot"));
        }
        let binding = Binding::from_words(state.load_all(id.word(field::BINDING)));
        let [read, taken_bytes] = state.load_all(id.word(field::SENDER));
        Ok(Self {
            id,
            owner: Owner::from_words(state.load_all(id.word(field::OWNER))),
            counters: Counters::default(),
            connection,
            file,
            binding: binding.map_or_else(OnceLock::new, OnceLock::from),
            sender: Mutex::new(Sender::new(read, taken_bytes)),
            receiver: Arc::new(Mutex::new(Receiver::load(shared, id, binding)?)),
            credit: Mutex::new(Credit::new(read, taken_bytes)),
            home: Arc::clone(&shared.workers[shared.worker_of(slot)]),
            attended: AtomicBool::new(true),
            closed: AtomicBool::new(state.load(id.word(field::CLOSED)) != 0),
            faulted: AtomicBool::new(false),
            awaits_reader: AtomicBool::new(false),
            relief_announced: AtomicBool::new(false),
            plugged: AtomicBool::new(false),
            regions: Mutex::default(),
            transfers_under_way: AtomicUsize::new(0),
            completion_due: AtomicBool::new(false),
        })
    }

    /// Whether a slot holds a socket.
    pub fn is_stored(state: &State, slot: usize) -> bool {
        state.load(Word::socket(slot) + field::ID) != 0
    }

    /// Frees a slot.
    pub fn erase(state: &State, slot: usize) {
        state.store(Word::socket(slot) + field::ID, 0);
    }

    /// Records that the client has been told of its socket.
    pub fn note_answered(&self, state: &State) {
        state.store(self.id.word(field::ANSWERED), 1);
    }

    /// Recovery, once every log has been charged: tells the client all that the crash may have
    /// kept from it.
    pub fn republish(&self) {
        let header = self.mapping().header;
        if let Some(binding) = self.binding() {
            header.identity.set_binding(binding);
        }
        header.identity.set_stall(Ok(()));
        header.sending.gate.trim(|| ());
        self.credit(Default::default());
        self.recover_transfers();
        self.republish_receive_ring();
        let signals = &header.signals;
        [&signals.readable, &signals.writable, &signals.control].into_iter().for_each(wake_all);
    }
}
