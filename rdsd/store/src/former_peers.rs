//! What sessions expected of the peers that they no longer talk to.
//!
//! A peer that loses its address, or stays away until its session is forgotten, may come back and
//! resend what was delivered long ago. The number kept here lets a session tell that from news.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use rds_proto::Host;
use twox_hash::XxHash64;

use crate::layout::{FORMER_PEERS_OFFSET, FormerPeer, FormerPeerRecords, MAX_FORMER_PEERS};
use crate::{SessionKey, State};

/// The table of former peers. When it is full, the oldest record makes way. Its lock is a leaf.
#[derive(Debug)]
pub struct FormerPeers(Mutex<State>);

/// The hash is stored, so it must never change.
fn hash(hosts: &[Host]) -> u64 {
    let words = hosts.iter().flat_map(|host| host.to_words());
    XxHash64::oneshot(0, &words.flat_map(u64::to_le_bytes).collect::<Vec<_>>())
}

fn place(key: SessionKey) -> u64 {
    hash(&[key.local, key.remote]) << 8 | u64::from(key.tos)
}

fn table(state: &State) -> &FormerPeerRecords {
    state.memory().bytes().overlay(FORMER_PEERS_OFFSET)
}

fn records_of(state: &State, identity: u64) -> impl Iterator<Item = &FormerPeer> {
    let used = table(state).iter().take(state.root().former_peers.load() as usize);
    used.filter(move |record| record.identity.load() == identity)
}

impl FormerPeers {
    pub(crate) fn new(state: State) -> Self {
        Self(Mutex::new(state))
    }

    /// What names a daemon that has stated a session's `addresses`, its own first. One daemon numbers
    /// the messages between each pair of addresses separately, and NAT can make pairs look the same.
    pub fn identity(incarnation: u64, addresses: [Host; 2]) -> u64 {
        incarnation ^ hash(&addresses)
    }

    /// Notes what the session with `key` expects of a peer. This takes effect at once.
    pub fn remember(&self, key: SessionKey, identity: u64, expected: u64) {
        let (state, place) = (self.0.lock(), place(key));
        if let Some(known) = records_of(&state, identity).find(|it| it.place.load() == place) {
            return known.expected.store(expected);
        }
        // In this order, a crash between any two stores leaves nothing false in the table.
        let (root, filled) = (state.root(), state.root().former_peers.load());
        let record = &table(&state)[filled as usize % MAX_FORMER_PEERS];
        root.former_peers.store(filled.saturating_add(1));
        root.forgotten_below.raise(record.expected.load());
        record.identity.store(0);
        record.place.store(place);
        record.expected.store(expected);
        record.identity.store(identity);
    }

    /// What was expected of a peer in each of the sessions between the addresses of `key`, by ToS.
    pub fn recall(&self, key: SessionKey, identity: u64) -> BTreeMap<u8, u64> {
        let (state, addresses) = (self.0.lock(), place(key) >> 8);
        let records = records_of(&state, identity).filter(|it| it.place.load() >> 8 == addresses);
        records.map(|record| (record.place.load() as u8, record.expected.load())).collect()
    }

    /// A number above all that were delivered from the peers whose records have made way.
    pub fn forgotten_below(&self) -> u64 {
        self.0.lock().root().forgotten_below.load()
    }
}
