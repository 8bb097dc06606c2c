//! The state's tables, reached by typed indexes.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Release;

use rds_proto::{Host, Transport};

use crate::layout::{
    self, BLOCK_LINKS_OFFSET, BlockLink, BlockLinks, Field, Numbering, Owner, PATHS_OFFSET,
    PathsRecord, PathsRecords, RecordWords, Root, SESSIONS_OFFSET, SOCKETS_OFFSET, SessionClass,
    SessionRecord, SessionRecords, SocketRecord, SocketRecords,
};
use crate::migration::{MIGRATIONS, Plan};
use crate::{
    BlockIndex, Journal, Memory, Principal, SessionKey, SessionSlot, Slot, SocketId, SocketSlot,
    Unusable, WorkerId, crash,
};

const PLAN: Plan<'static> = Plan { target: layout::VERSION, migrations: MIGRATIONS };
/// A state that has crashed this many recoveries in a row is given up.
const MAX_FAILED_RECOVERIES: u64 = 3;

/// A state in the present layout. Clones refer to the same one.
#[derive(Clone, Debug)]
pub struct State(Memory);

impl State {
    /// Where [`Root::failed_recoveries`] lies, for the handler of fatal signals that counts there.
    pub const FAILED_RECOVERIES_OFFSET: usize = offset_of!(Root, failed_recoveries);

    /// Makes an empty state in `memory`, which must be all zeros.
    pub fn create(memory: Memory, incarnation: u64) -> Self {
        let state = Self(memory);
        state.root().incarnation.store(incarnation);
        state.root().version.store(layout::VERSION);
        state.root().magic.store(layout::MAGIC);
        state
    }

    /// Whether a stored state that starts with these two words has a layout that can be opened.
    pub fn check_version(first_words: [u64; 2]) -> Result<(), Unusable> {
        PLAN.check(first_words)
    }

    /// Opens a stored state: finishes the commits that a crash cut short, and migrates it from an
    /// older layout. This may itself be cut short anywhere.
    pub fn open(memory: Memory) -> Result<Self, Unusable> {
        let state = Self(memory);
        Self::check_version([state.root().magic.load(), state.root().version.load()])?;
        match state.root().failed_recoveries.load() {
            failures @ MAX_FAILED_RECOVERIES.. => Err(Unusable::KeepsFailing(failures)),
            _ => PLAN.run(&state.0).map(|()| state),
        }
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.0
    }

    /// The journal of a worker.
    pub fn worker_journal(&self, worker: WorkerId) -> Journal {
        Journal::for_worker(&self.0, worker)
    }

    /// The journal of the conductor.
    pub fn conductor_journal(&self) -> Journal {
        Journal::for_conductor(&self.0)
    }

    /// The fields that belong to no socket or session.
    #[inline]
    pub fn root(&self) -> &Root {
        self.0.bytes().overlay(0)
    }

    /// The record in a socket's slot.
    #[inline]
    pub fn socket(&self, slot: SocketSlot) -> &SocketRecord {
        &self.0.bytes().overlay::<SocketRecords>(SOCKETS_OFFSET)[slot.index()]
    }

    /// The record in a session's slot.
    #[inline]
    pub fn session(&self, slot: SessionSlot) -> &SessionRecord {
        &self.0.bytes().overlay::<SessionRecords>(SESSIONS_OFFSET)[slot.index()]
    }

    /// The record of the paths of the session in a slot.
    pub fn paths(&self, slot: SessionSlot) -> &PathsRecord {
        &self.0.bytes().overlay::<PathsRecords>(PATHS_OFFSET)[slot.index()]
    }

    /// The addresses that the operator has drained.
    pub fn drained(&self) -> impl Iterator<Item = Host> {
        self.root().drains.iter().filter(|it| it.is_used.load()).map(|it| it.host.load())
    }

    /// Adds an address to those if there is room, or removes it. Only one thread may do this.
    pub fn set_drained(&self, host: Host, is_drained: bool) {
        let drains = &self.root().drains;
        if let Some(known) = drains.iter().find(|it| it.is_used.load() && it.host.load() == host) {
            known.is_used.store(is_drained);
        } else if let Some(free) = drains.iter().find(|it| is_drained && !it.is_used.load()) {
            free.host.initialise(host);
            free.is_used.store(true);
        }
    }

    pub(crate) fn block_link(&self, block: BlockIndex) -> Option<&Field<BlockLink, 1>> {
        self.0.bytes().overlay::<BlockLinks>(BLOCK_LINKS_OFFSET).get(block.0 as usize)
    }

    /// The slots that hold a socket.
    pub fn sockets(&self) -> impl Iterator<Item = SocketSlot> {
        slots_below(&self.root().socket_slots_used)
            .filter(|&slot| self.socket(slot).id.load().is_some())
    }

    /// The slots that hold a session.
    pub fn sessions(&self) -> impl Iterator<Item = SessionSlot> {
        slots_below(&self.root().session_slots_used)
            .filter(|&slot| self.session(slot).class.load().is_some())
    }

    /// Stores a new socket in a free slot. Only one thread may do this at a time.
    pub fn create_socket(&self, slot: SocketSlot, owner: Owner) {
        let generation = self.root().socket_generation.load() + 1;
        self.root().socket_generation.store(generation);
        self.root().socket_slots_used.raise(slot.index() as u64 + 1);
        self.clear_record(SOCKETS_OFFSET, slot);
        let record = self.socket(slot);
        record.owner.initialise(owner);
        record.tenant.initialise(owner.tenant);
        crash::step();
        record.id.store(Some(SocketId::new(generation, slot)));
    }

    /// Stores a new session in a free slot.
    pub fn create_session(
        &self,
        slot: SessionSlot,
        (key, transport): (SessionKey, Transport),
        opener: Option<Principal>,
        first_sequence: u64,
    ) {
        self.root().session_slots_used.raise(slot.index() as u64 + 1);
        self.clear_record(SESSIONS_OFFSET, slot);
        let record = self.session(slot);
        record.local.initialise(key.local);
        record.remote.initialise(key.remote);
        record.opener.initialise(opener);
        record
            .numbering
            .initialise(Numbering { next_sequence: first_sequence, ..Default::default() });
        crash::step();
        record.class.store(Some(SessionClass { transport, tos: key.tos }));
    }

    fn clear_record(&self, table_offset: usize, slot: impl Slot) {
        let offset = table_offset + slot.index() * size_of::<RecordWords>();
        let words: &RecordWords = self.0.bytes().overlay(offset);
        words.iter().for_each(|word| word.store(0, Release));
    }
}

fn slots_below<S: Slot>(high_water_mark: &Field<u64, 1>) -> impl Iterator<Item = S> {
    (0..high_water_mark.load() as usize).map_while(S::new)
}
