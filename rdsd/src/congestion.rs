//! Writes the board, and tells those who wait that a port has been relieved.
//!
//! Telling every peer of every change would cost a busy socket 8 KiB for each idle peer. So a map
//! goes at once only to peers that send to a congested port or were told of one. The conductor
//! tells the rest when congestion lasts.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, Weak};

use nix::sys::stat::{Mode, fchmod};
use parking_lot::Mutex;
use rds_proto::Host;
use rds_proto::client::{BOARD_HOSTS, BOARD_MAGIC, Board, port_class};
use rds_proto::wire::MAP_BYTES;

use crate::session::Session;
use crate::socket::Socket;
use crate::state::{Unusable, crash};
use crate::sys::SharedFile;

/// A host with at least one congested port.
#[derive(Debug)]
struct Listed {
    index: usize,
    ports: u32,
    /// The serial number of its latest stall.
    last_stall: u64,
}

#[derive(Debug, Default)]
struct Directory {
    listed: HashMap<Host, Listed>,
    free_indices: Vec<usize>,
    /// Counts stalls.
    serial: u64,
    /// By local address and slot, the sessions whose last map had a congested port.
    told: HashMap<Host, HashMap<usize, Weak<Session>>>,
    /// By slot, the sockets that wait for some relief.
    waiting: HashMap<usize, Weak<Socket>>,
}

/// The daemon's side of the [`Board`].
#[derive(Debug)]
pub struct Congestion {
    file: SharedFile,
    read_only: File,
    directory: Mutex<Directory>,
}

impl Congestion {
    /// Makes an empty board.
    pub fn create() -> io::Result<Self> {
        let file = SharedFile::create("rdsd-board", size_of::<Board>())?;
        // Keeps a client from opening its copy again for writing. A write seal would also stop a
        // restarted daemon from mapping it.
        fchmod(&file, Mode::S_IRUSR)?;
        let congestion = Self::with(file)?;
        congestion.board().magic.store(BOARD_MAGIC, Release);
        Ok(congestion)
    }

    /// Recovery: maps a stored board and counts it afresh.
    pub fn recover(fd: OwnedFd) -> Result<Self, Unusable> {
        let mut congestion = Self::with(SharedFile::open(fd, size_of::<Board>())?)?;
        let board: &Board = congestion.file.bytes().overlay(0);
        if board.magic.load(Relaxed) != BOARD_MAGIC {
            return Err(Unusable::Damaged("the congestion board has another layout"));
        }
        let directory = congestion.directory.get_mut();
        let mut hosts_by_port = vec![0u16; board.hosts_by_port.len()];
        for index in 0..(board.hosts_used.load(Relaxed) as usize).min(BOARD_HOSTS) {
            let marked = ports_of(&board.maps[index]);
            let ports =
                marked.inspect(|&port| hosts_by_port[usize::from(port)] += 1).count() as u32;
            let host = Host::from_words(board.hosts[index].each_ref().map(|w| w.load(Relaxed)));
            if ports == 0 {
                directory.free_indices.push(index);
            } else {
                directory.listed.insert(host, Listed { index, ports, last_stall: 0 });
            }
        }
        for (stored, count) in board.hosts_by_port.iter().zip(hosts_by_port) {
            stored.store(count, Relaxed);
        }
        board.congested_ports.store(directory.listed.values().map(|l| l.ports).sum(), Relaxed);
        // The crash may have fallen between clearing a bit and counting the relief.
        board.reliefs.iter().for_each(|count| _ = count.fetch_add(1, Release));
        Ok(congestion)
    }

    fn with(file: SharedFile) -> io::Result<Self> {
        let read_only = File::open(format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()))?;
        Ok(Self { file, read_only, directory: Mutex::default() })
    }

    /// The board.
    #[inline]
    pub fn board(&self) -> &Board {
        self.file.bytes().overlay(0)
    }

    /// The descriptor for the store.
    pub fn writable_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// The descriptor for clients.
    pub fn read_only_fd(&self) -> BorrowedFd<'_> {
        self.read_only.as_fd()
    }

    /// Marks a local port congested, and returns the serial number of that stall.
    pub fn stall(&self, host: Host, port: u16) -> u64 {
        let mut directory = self.directory.lock();
        self.mark(&mut directory, host, port);
        directory.serial
    }

    /// Clears a local port, and has those who were told of it told again.
    pub fn relieve(&self, host: Host, port: u16) {
        let mut directory = self.directory.lock();
        if self.clear(&mut directory, host, port) {
            wake_waiting(&mut directory);
            let told = directory.told.get_mut(&host).into_iter().flat_map(HashMap::drain);
            told.filter_map(|(_, session)| session.upgrade()).for_each(|s| s.send_map());
        }
    }

    /// Publishes a peer's map.
    pub fn replace(&self, host: Host, map: &[u8; MAP_BYTES]) {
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
        if relieved {
            wake_waiting(&mut directory);
        }
    }

    /// Clears every port that `keep` does not vouch for.
    pub fn retain(&self, keep: impl Fn(Host, u16) -> bool) {
        let listed: Vec<_> =
            self.directory.lock().listed.iter().map(|(h, l)| (*h, l.index)).collect();
        for (host, index) in listed {
            let stale = ports_of(&self.board().maps[index]).filter(|&port| !keep(host, port));
            stale.for_each(|port| self.relieve(host, port));
        }
    }

    /// Appends the map of `session`'s local address, and returns the serial number it is good for.
    pub fn write_map(&self, session: &Arc<Session>, out: &mut Vec<u8>) -> u64 {
        let mut directory = self.directory.lock();
        let host = session.key.local;
        if let Some(listed) = directory.listed.get(&host) {
            let words = self.board().maps[listed.index].iter();
            out.extend(words.flat_map(|word| word.load(Relaxed).to_le_bytes()));
            directory.told.entry(host).or_default().insert(session.slot, Arc::downgrade(session));
        } else {
            out.resize(out.len() + MAP_BYTES, 0);
        }
        directory.serial
    }

    /// Has `socket` poked at the next relief of any port.
    pub fn await_relief(&self, socket: &Arc<Socket>) {
        self.directory.lock().waiting.insert(socket.id.slot(), Arc::downgrade(socket));
    }

    /// How many ports of `host` are congested.
    pub fn congested_ports(&self, host: Host) -> u32 {
        self.directory.lock().listed.get(&host).map_or(0, |listed| listed.ports)
    }

    /// The serial number of the latest stall of each host that has a congested port.
    pub fn last_stalls(&self) -> HashMap<Host, u64> {
        self.directory.lock().listed.iter().map(|(host, l)| (*host, l.last_stall)).collect()
    }

    fn mark(&self, directory: &mut Directory, host: Host, port: u16) {
        let board = self.board();
        directory.serial += 1;
        if !directory.listed.contains_key(&host) {
            let used = board.hosts_used.load(Relaxed) as usize;
            // With the board full the port goes unmarked, and the overflow budget is the backstop.
            let unused = (used < BOARD_HOSTS).then_some(used);
            let Some(index) = directory.free_indices.pop().or(unused) else { return };
            let words = board.hosts[index].iter().zip(host.to_words());
            words.for_each(|(word, value)| word.store(value, Release));
            board.hosts_used.fetch_max(index as u32 + 1, Release);
            directory.listed.insert(host, Listed { index, ports: 0, last_stall: 0 });
        }
        let listed = directory.listed.get_mut(&host).expect("listed above");
        listed.last_stall = directory.serial;
        let bit = 1 << (port % 64);
        if board.maps[listed.index][usize::from(port / 64)].fetch_or(bit, Release) & bit == 0 {
            crash::step();
            listed.ports += 1;
            board.hosts_by_port[usize::from(port)].fetch_add(1, Release);
            board.congested_ports.fetch_add(1, Release);
        }
    }

    fn clear(&self, directory: &mut Directory, host: Host, port: u16) -> bool {
        let board = self.board();
        let Some(listed) = directory.listed.get_mut(&host) else { return false };
        let bit = 1 << (port % 64);
        if board.maps[listed.index][usize::from(port / 64)].fetch_and(!bit, Release) & bit == 0 {
            return false;
        }
        crash::step();
        board.hosts_by_port[usize::from(port)].fetch_sub(1, Release);
        board.congested_ports.fetch_sub(1, Release);
        board.reliefs[port_class(port)].fetch_add(1, Release);
        listed.ports -= 1;
        if listed.ports == 0 {
            directory.free_indices.push(listed.index);
            directory.listed.remove(&host);
        }
        true
    }
}

fn wake_waiting(directory: &mut Directory) {
    let waiting = directory.waiting.drain().filter_map(|(_, socket)| socket.upgrade());
    waiting.for_each(|socket| socket.announce_relief());
}

/// The ports of the set bits of a map's `word`th word.
fn bits(word: usize, value: u64) -> impl Iterator<Item = u16> {
    let nonzero = |rest: u64| (rest != 0).then_some(rest);
    std::iter::successors(nonzero(value), move |rest| nonzero(rest & (rest - 1)))
        .map(move |rest| (word * 64) as u16 + rest.trailing_zeros() as u16)
}

fn ports_of(map: &[AtomicU64]) -> impl Iterator<Item = u16> {
    map.iter().enumerate().flat_map(|(word, value)| bits(word, value.load(Relaxed)))
}
