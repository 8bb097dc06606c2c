//! Keeps the board, which tells clients what ports are congested here and at peers.
//!
//! Telling every peer of every change would cost a busy socket an 8 KiB map for each idle peer. So
//! a map goes at once only to the peers that send to a congested port, or that were told of one. The
//! rest hear of a stall once it has lasted.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use parking_lot::Mutex;
use rds_proto::Host;
use rds_proto::client::{BOARD_HOSTS, BOARD_MAGIC, Board};
use rds_proto::wire::MAP_BYTES;
use rdsd_base::StallSerial;
use rdsd_store::{Damage, Memory, SessionSlot, SocketSlot, crash};

/// Who must hear that a port is no longer congested.
#[derive(Debug, Default, PartialEq, Eq)]
#[must_use = "those who wait for the port would wait for ever"]
pub struct Relief {
    /// The sockets that wait for some port.
    pub sockets: BTreeSet<SocketSlot>,
    /// The sessions whose peers still take the port for congested.
    pub sessions: BTreeSet<SessionSlot>,
}

/// A host with at least one congested port.
#[derive(Debug)]
struct Listed {
    /// Where its map is on the board.
    index: usize,
    ports: u32,
    last_stall: StallSerial,
}

#[derive(Debug, Default)]
struct Directory {
    listed: BTreeMap<Host, Listed>,
    free_indices: Vec<usize>,
    last_stall: StallSerial,
    /// What `last_stall` was when [`Congestion::lasting_stalls`] was last called.
    reviewed_through: Option<StallSerial>,
    /// For each local address, the sessions whose last map had a congested port.
    told: BTreeMap<Host, BTreeSet<SessionSlot>>,
    waiting: BTreeSet<SocketSlot>,
}

/// The daemon's side of the [`Board`].
#[derive(Debug)]
pub struct Congestion {
    memory: Memory,
    directory: Mutex<Directory>,
}

impl Congestion {
    /// Makes an empty board in `memory`, which must be all zeros.
    pub fn create(memory: Memory) -> Self {
        let congestion = Self { memory, directory: Mutex::default() };
        congestion.board().magic.store(BOARD_MAGIC, Release);
        congestion
    }

    /// Recovery: takes a stored board's maps as they are, and works its counts out again.
    pub fn recover(memory: Memory) -> Result<Self, Damage> {
        let board: &Board = memory.bytes().overlay(0);
        if board.magic.load(Relaxed) != BOARD_MAGIC {
            return Err(Damage::BoardLayout);
        }
        let mut directory = Directory::default();
        let mut hosts_by_port = vec![0u16; board.hosts_by_port.len()];
        for index in 0..(board.hosts_used.load(Relaxed) as usize).min(BOARD_HOSTS) {
            let marked = ports_of(&board.maps[index]);
            let ports =
                marked.inspect(|&port| hosts_by_port[usize::from(port)] += 1).count() as u32;
            let host = Host::from_words(board.hosts[index].each_ref().map(|w| w.load(Relaxed)));
            if ports == 0 {
                directory.free_indices.push(index);
            } else {
                let last_stall = StallSerial::default();
                directory.listed.insert(host, Listed { index, ports, last_stall });
            }
        }
        for (stored, count) in board.hosts_by_port.iter().zip(hosts_by_port) {
            stored.store(count, Relaxed);
        }
        board.congested_ports.store(directory.listed.values().map(|l| l.ports).sum(), Relaxed);
        // The crash may have fallen between clearing a bit and counting the relief.
        board.reliefs.iter().for_each(|count| _ = count.fetch_add(1, Release));
        Ok(Self { memory, directory: Mutex::new(directory) })
    }

    /// The board.
    #[inline]
    pub fn board(&self) -> &Board {
        self.memory.bytes().overlay(0)
    }

    /// Marks a local port as congested.
    pub fn stall(&self, host: Host, port: u16) -> StallSerial {
        let mut directory = self.directory.lock();
        self.mark(&mut directory, host, port);
        directory.last_stall
    }

    /// Marks a local port as clear.
    pub fn relieve(&self, host: Host, port: u16) -> Relief {
        let mut directory = self.directory.lock();
        if !self.clear(&mut directory, host, port) {
            return Relief::default();
        }
        let sessions = directory.told.remove(&host).unwrap_or_default();
        Relief { sockets: std::mem::take(&mut directory.waiting), sessions }
    }

    /// Puts a peer's map on the board, in place of its last.
    pub fn replace(&self, host: Host, map: &[u8; MAP_BYTES]) -> Relief {
        let mut directory = self.directory.lock();
        let mut relieved = false;
        let mut index = directory.listed.get(&host).map(|listed| listed.index);
        for (word, bytes) in map.as_chunks().0.iter().enumerate() {
            let old = index.map_or(0, |index| self.board().maps[index][word].load(Relaxed));
            let new = u64::from_le_bytes(*bytes);
            if old != new {
                bits(word, new & !old).for_each(|port| self.mark(&mut directory, host, port));
                bits(word, old & !new).for_each(|port| _ = self.clear(&mut directory, host, port));
                relieved |= old & !new != 0;
                index = directory.listed.get(&host).map(|listed| listed.index);
            }
        }
        let sockets =
            if relieved { std::mem::take(&mut directory.waiting) } else { BTreeSet::new() };
        Relief { sockets, sessions: BTreeSet::new() }
    }

    /// Appends the map of a local address for `session` to send, and returns the latest stall that
    /// the map accounts for.
    pub fn write_map(&self, host: Host, session: SessionSlot, out: &mut Vec<u8>) -> StallSerial {
        let mut directory = self.directory.lock();
        if let Some(listed) = directory.listed.get(&host) {
            let words = self.board().maps[listed.index].iter();
            out.extend(words.flat_map(|word| word.load(Relaxed).to_le_bytes()));
            directory.told.entry(host).or_default().insert(session);
        } else {
            out.resize(out.len() + MAP_BYTES, 0);
        }
        directory.last_stall
    }

    /// Has `socket` named in the next [`Relief`], whichever port that is for.
    pub fn await_relief(&self, socket: SocketSlot) {
        self.directory.lock().waiting.insert(socket);
    }

    /// How many ports of `host` are congested.
    pub fn congested_ports(&self, host: Host) -> u32 {
        self.directory.lock().listed.get(&host).map_or(0, |listed| listed.ports)
    }

    /// Every congested port, with its host.
    pub fn all_congested(&self) -> Vec<(Host, u16)> {
        let directory = self.directory.lock();
        let of_host = |(&host, listed): (&Host, &Listed)| {
            ports_of(&self.board().maps[listed.index]).map(move |port| (host, port))
        };
        directory.listed.iter().flat_map(of_host).collect()
    }

    /// The latest stall of each host that is still congested and has had no new stall since the
    /// last call.
    pub fn lasting_stalls(&self) -> BTreeMap<Host, StallSerial> {
        let directory = &mut *self.directory.lock();
        let reviewed_through = directory.reviewed_through.replace(directory.last_stall);
        let stalls = directory.listed.iter().map(|(&host, listed)| (host, listed.last_stall));
        stalls.filter(|&(_, stall)| Some(stall) <= reviewed_through).collect()
    }

    fn mark(&self, directory: &mut Directory, host: Host, port: u16) {
        let board = self.board();
        directory.last_stall.0 += 1;
        let last_stall = directory.last_stall;
        if !directory.listed.contains_key(&host) {
            let used = board.hosts_used.load(Relaxed) as usize;
            // If the board is full, the port goes unmarked. The overflow budget still bounds memory.
            let unused = (used < BOARD_HOSTS).then_some(used);
            let Some(index) = directory.free_indices.pop().or(unused) else { return };
            board.assign(index, host);
            directory.listed.insert(host, Listed { index, ports: 0, last_stall });
        }
        let listed = directory.listed.get_mut(&host).expect("listed above");
        listed.last_stall = last_stall;
        listed.ports += u32::from(board.mark(listed.index, port, crash::step));
    }

    /// Says whether the port was congested.
    fn clear(&self, directory: &mut Directory, host: Host, port: u16) -> bool {
        let Some(listed) = directory.listed.get_mut(&host) else { return false };
        if !self.board().clear(listed.index, port, crash::step) {
            return false;
        }
        listed.ports -= 1;
        if listed.ports == 0 {
            directory.free_indices.push(listed.index);
            directory.listed.remove(&host);
        }
        true
    }
}

/// The ports of the set bits in a map's `word`th word.
fn bits(word: usize, value: u64) -> impl Iterator<Item = u16> {
    let nonzero = |rest: u64| (rest != 0).then_some(rest);
    std::iter::successors(nonzero(value), move |rest| nonzero(rest & (rest - 1)))
        .map(move |rest| (word * 64) as u16 + rest.trailing_zeros() as u16)
}

fn ports_of(map: &[AtomicU64]) -> impl Iterator<Item = u16> {
    map.iter().enumerate().flat_map(|(word, value)| bits(word, value.load(Relaxed)))
}

#[cfg(test)]
mod tests;
