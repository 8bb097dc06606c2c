//! Writes the board, and finds the sockets that wait for a port that it clears.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::{Relaxed, Release};

use rds_proto::Host;
use rds_proto::client::{BOARD_HOSTS, Board, PORT_CLASSES, port_class};
use rdsd_store::{SocketSlot, crash};

use crate::ports::{Ports, bits};

/// The row of a host with at least one congested port.
#[derive(Debug)]
struct Row {
    index: usize,
    ports: u32,
}

/// The sockets that wait for a class of ports.
///
/// A client names only the class. But one that began to wait before a port was marked is not waiting
/// for that port, so a busy port does not keep waking those who wait for a stopped one.
#[derive(Debug, Default)]
struct Waiters {
    /// The port of the class that was marked last.
    latest: Option<(Host, u16)>,
    since_before: BTreeSet<SocketSlot>,
    since_after: BTreeSet<SocketSlot>,
}

#[derive(Debug, Default)]
pub struct Rows {
    rows: BTreeMap<Host, Row>,
    free_indices: Vec<usize>,
    waiters_by_class: BTreeMap<usize, Waiters>,
}

impl Rows {
    /// Takes a stored board's rows as they are, works its counts out again, and returns the rows.
    pub fn recover(board: &Board) -> (Self, Vec<(Host, Ports)>) {
        let (mut rows, mut found) = (Self::default(), Vec::new());
        let mut hosts_by_port = vec![0u16; board.hosts_by_port.len()];
        for index in 0..(board.hosts_used.load(Relaxed) as usize).min(BOARD_HOSTS) {
            let marked = Ports::of_row(&board.maps[index]);
            let ports =
                marked.iter().inspect(|&port| hosts_by_port[usize::from(port)] += 1).count();
            let host = Host::from_words(board.hosts[index].each_ref().map(|w| w.load(Relaxed)));
            if ports == 0 {
                rows.free_indices.push(index);
            } else {
                rows.rows.insert(host, Row { index, ports: ports as u32 });
                found.push((host, marked));
            }
        }
        for (stored, count) in board.hosts_by_port.iter().zip(hosts_by_port) {
            stored.store(count, Relaxed);
        }
        board.congested_ports.store(rows.rows.values().map(|row| row.ports).sum(), Relaxed);
        // The crash may have fallen between clearing a bit and counting the relief.
        board.reliefs.iter().for_each(|count| _ = count.fetch_add(1, Release));
        (rows, found)
    }

    pub fn congested_ports(&self, host: Host) -> u32 {
        self.rows.get(&host).map_or(0, |row| row.ports)
    }

    /// Has `socket` named when a port that is congested now, in one of these `classes`, is cleared.
    pub fn subscribe(&mut self, socket: SocketSlot, classes: u64) {
        for class in (0..PORT_CLASSES).filter(|class| classes & 1 << class != 0) {
            self.waiters_by_class.entry(class).or_default().since_after.insert(socket);
        }
    }

    /// Sets the `index`th word of a host's row, and adds the sockets that must hear to `woken`.
    pub fn set_word(
        &mut self,
        board: &Board,
        (host, index): (Host, usize),
        word: u64,
        woken: &mut BTreeSet<SocketSlot>,
    ) {
        let before =
            self.rows.get(&host).map_or(0, |row| board.maps[row.index][index].load(Relaxed));
        bits(index, word & !before).for_each(|port| self.mark(board, host, port));
        bits(index, before & !word).for_each(|port| self.clear(board, (host, port), woken));
    }

    /// Makes the board show these ports, and no others.
    pub fn show_only(
        &mut self,
        board: &Board,
        wanted: &BTreeMap<Host, &Ports>,
        woken: &mut BTreeSet<SocketSlot>,
    ) {
        let hosts: BTreeSet<Host> = self.rows.keys().chain(wanted.keys()).copied().collect();
        for host in hosts {
            let shown = self.rows.get(&host).map(|row| Ports::of_row(&board.maps[row.index]));
            let ports = wanted.get(&host).copied();
            for index in shown.iter().chain(ports).flat_map(Ports::indices) {
                self.set_word(board, (host, index), ports.map_or(0, |it| it.word(index)), woken);
            }
        }
    }

    fn mark(&mut self, board: &Board, host: Host, port: u16) {
        if !self.rows.contains_key(&host) {
            let used = board.hosts_used.load(Relaxed) as usize;
            // If the board is full, the port goes unmarked. The budgets still bound memory.
            let unused = (used < BOARD_HOSTS).then_some(used);
            let Some(index) = self.free_indices.pop().or(unused) else { return };
            board.assign(index, host);
            self.rows.insert(host, Row { index, ports: 0 });
        }
        let row = self.rows.get_mut(&host).expect("added above");
        row.ports += u32::from(board.mark(row.index, port, crash::step));
        let waiters = self.waiters_by_class.entry(port_class(port)).or_default();
        waiters.latest = Some((host, port));
        waiters.since_before.extend(std::mem::take(&mut waiters.since_after));
    }

    fn clear(
        &mut self,
        board: &Board,
        (host, port): (Host, u16),
        woken: &mut BTreeSet<SocketSlot>,
    ) {
        let Some(row) = self.rows.get_mut(&host) else { return };
        row.ports -= u32::from(board.clear(row.index, port, crash::step));
        if row.ports == 0 {
            self.free_indices.push(row.index);
            self.rows.remove(&host);
        }
        let waiters = self.waiters_by_class.entry(port_class(port)).or_default();
        woken.extend(std::mem::take(&mut waiters.since_after));
        if waiters.latest != Some((host, port)) {
            woken.extend(std::mem::take(&mut waiters.since_before));
        }
    }
}
