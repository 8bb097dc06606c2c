//! Keeps the board, which tells clients what ports are congested here and at peers.
//!
//! Several sources can speak for one address, as when two links lead there or it has just moved.
//! Each source's word is kept apart and ends with that source, and the board shows their union. So
//! an old map cannot overwrite a newer one, or outlive its owner.
//!
//! Telling every peer of every change would cost a busy socket an 8 KiB map for each idle peer. So
//! a map goes at once only to the peers that send to a congested port, or that were told of one. The
//! rest hear of a stall once it has lasted.
#![forbid(unsafe_code)]

mod boards;
mod ports;
mod rows;

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use rds_proto::Host;
use rds_proto::client::Board;
use rds_proto::wire::MAP_BYTES;
use rdsd_base::StallSerial;
use rdsd_store::{Damage, Memory, SessionSlot, SocketSlot, TenantId};

use crate::boards::Boards;
use crate::ports::{Ports, index_of};

/// Who must hear that a port is no longer congested.
#[derive(Debug, Default, PartialEq, Eq)]
#[must_use = "those who wait for the port would wait for ever"]
pub struct Relief {
    /// The sockets that may be waiting for it.
    pub sockets: BTreeSet<SocketSlot>,
    /// The sessions whose peers still take the port for congested.
    pub sessions: BTreeSet<SessionSlot>,
}

/// Who says that ports of an address are congested.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    /// The sockets that are bound to it here.
    Sockets,
    /// The latest map on this session's link. It is kept even if it is empty.
    Link(SessionSlot),
    /// The last map of the last link to end, or what an earlier daemon left on the board.
    Outdated,
    /// This session, which is parking their messages. It counts only while the session has a link,
    /// since nothing else would ever end it.
    Parked(SessionSlot),
}

#[derive(Debug, Default)]
struct Directory {
    claims: BTreeMap<Host, BTreeMap<Source, Ports>>,
    /// The addresses that have left this host with sockets still bound to them.
    departed: BTreeSet<Host>,
    boards: Boards,
    last_stall: StallSerial,
    /// The latest stall of each local address that has a congested port.
    stalls: BTreeMap<Host, StallSerial>,
    /// What `last_stall` was when [`Congestion::lasting_stalls`] was last called.
    reviewed_through: Option<StallSerial>,
    /// For each local address, the sessions whose last map had a congested port.
    told: BTreeMap<Host, BTreeSet<SessionSlot>>,
}

/// What those of a host's `sources` say that count just now.
fn shown(sources: &BTreeMap<Source, Ports>, is_departed: bool) -> impl Iterator<Item = &Ports> {
    let counts = move |source: &Source| match *source {
        Source::Sockets => !is_departed,
        Source::Parked(session) => sources.contains_key(&Source::Link(session)),
        Source::Link(_) | Source::Outdated => true,
    };
    sources.iter().filter(move |(source, _)| counts(source)).map(|(_, ports)| ports)
}

impl Directory {
    /// Brings the whole of each tenant's board up to date.
    fn redraw_tenants(&mut self) -> Relief {
        let (mut relief, mut all) = (Relief::default(), Vec::new());
        for (&host, sources) in &self.claims {
            let mut union = Ports::default();
            shown(sources, self.departed.contains(&host)).for_each(|ports| union.include(ports));
            all.push((host, union));
        }
        self.boards.redraw_tenants(&all, &mut relief.sockets);
        relief
    }

    /// Brings these words of a host's row up to date.
    fn publish(&mut self, host: Host, indices: impl IntoIterator<Item = usize>) -> Relief {
        let (mut relief, is_departed) = (Relief::default(), self.departed.contains(&host));
        let sources = self.claims.entry(host).or_default();
        sources.retain(|source, ports| matches!(source, Source::Link(_)) || !ports.is_empty());
        for index in indices {
            let word =
                shown(sources, is_departed).fold(0, |union, ports| union | ports.word(index));
            self.boards.set_word((host, index), word, &mut relief.sockets);
        }
        if sources.is_empty() {
            self.claims.remove(&host);
        }
        relief
    }

    /// Changes what one source says of one port. Returns none if it said so already.
    fn set(
        &mut self,
        source: Source,
        (host, port): (Host, u16),
        is_congested: bool,
    ) -> Option<Relief> {
        let ports = self.claims.entry(host).or_default().entry(source).or_default();
        let is_change = ports.set(port, is_congested);
        Some(self.publish(host, [index_of(port)])).filter(|_| is_change)
    }

    /// Changes the sources of a host in any way.
    fn change(&mut self, host: Host, change: impl FnOnce(&mut BTreeMap<Source, Ports>)) -> Relief {
        let sources = self.claims.entry(host).or_default();
        let mut indices: BTreeSet<usize> = sources.values().flat_map(Ports::indices).collect();
        change(sources);
        indices.extend(sources.values().flat_map(Ports::indices));
        self.publish(host, indices)
    }

    fn own_ports(&self, host: Host) -> Option<&Ports> {
        self.claims.get(&host)?.get(&Source::Sockets)
    }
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
        boards::initialise(&memory);
        Self::recover(memory, BTreeMap::new()).expect("it has just been made")
    }

    /// Recovery: takes all that a stored board says for outdated. Those of the `tenants` stay as they
    /// are until [`Congestion::redraw_tenants`].
    pub fn recover(memory: Memory, tenants: BTreeMap<TenantId, Memory>) -> Result<Self, Damage> {
        let mut boards = Boards::default();
        let found = boards.add(None, memory.clone())?;
        tenants.into_iter().try_for_each(|(id, board)| boards.add(Some(id), board).map(drop))?;
        let claims =
            found.into_iter().map(|(host, ports)| (host, [(Source::Outdated, ports)].into()));
        let directory = Directory { claims: claims.collect(), boards, ..Directory::default() };
        Ok(Self { memory, directory: Mutex::new(directory) })
    }

    /// Gives a tenant that has no socket yet a board in `memory`, which must be all zeros.
    pub fn add_board(&self, tenant: TenantId, memory: Memory) -> Relief {
        boards::initialise(&memory);
        let mut directory = self.directory.lock();
        directory.boards.add(Some(tenant), memory).expect("it has just been made");
        directory.redraw_tenants()
    }

    /// Clears a tenant's board for good.
    pub fn remove_board(&self, tenant: TenantId) -> Relief {
        let mut relief = Relief::default();
        self.directory.lock().boards.remove(tenant, &mut relief.sockets);
        relief
    }

    /// Brings the whole of each tenant's board up to date. Whether the `loopback_is_split` decides
    /// whose 127/8 is.
    pub fn redraw_tenants(&self, loopback_is_split: bool) -> Relief {
        let mut directory = self.directory.lock();
        directory.boards.loopback_is_split = loopback_is_split;
        directory.redraw_tenants()
    }

    /// The board that a tenant's sockets read, or else the main one.
    pub fn board_of(&self, tenant: Option<TenantId>) -> Memory {
        self.directory.lock().boards.memory(tenant).unwrap_or(&self.memory).clone()
    }

    /// The main board.
    #[inline]
    pub fn board(&self) -> &Board {
        self.memory.bytes().overlay(0)
    }

    /// Marks a local port as congested.
    pub fn stall(&self, host: Host, port: u16) -> StallSerial {
        let directory = &mut *self.directory.lock();
        directory.set(Source::Sockets, (host, port), true);
        directory.last_stall.0 += 1;
        directory.stalls.insert(host, directory.last_stall);
        directory.last_stall
    }

    /// Marks a local port as clear.
    pub fn relieve(&self, host: Host, port: u16) -> Relief {
        let mut directory = self.directory.lock();
        let Some(relief) = directory.set(Source::Sockets, (host, port), false) else {
            return Relief::default();
        };
        if directory.own_ports(host).is_none() {
            directory.stalls.remove(&host);
        }
        Relief { sessions: directory.told.remove(&host).unwrap_or_default(), ..relief }
    }

    /// Takes the addresses that have left this host with sockets still bound to them. What those
    /// sockets have not read is no reason to stop sending to the new owner.
    pub fn set_departed(&self, departed: BTreeSet<Host>) -> Relief {
        let (mut directory, mut relief) = (self.directory.lock(), Relief::default());
        let changed: Vec<Host> =
            departed.symmetric_difference(&directory.departed).copied().collect();
        directory.departed = departed;
        for host in changed {
            relief.sockets.extend(directory.change(host, |_| ()).sockets);
        }
        relief
    }

    /// Takes the map that `session`'s link has brought from `host`, in place of that link's last.
    pub fn replace(&self, host: Host, session: SessionSlot, map: &[u8; MAP_BYTES]) -> Relief {
        let ports = Ports::of_map(map);
        self.directory.lock().change(host, |sources| {
            sources.remove(&Source::Outdated);
            sources.insert(Source::Link(session), ports);
        })
    }

    /// `session`'s link to `host` has ended. As in Linux its map stands meanwhile, and so do the
    /// ports that it has parked, but only until any link brings another map.
    pub fn outdate(&self, host: Host, session: SessionSlot) -> Relief {
        self.directory.lock().change(host, |sources| {
            let mut last = sources.remove(&Source::Link(session));
            if let (Some(last), Some(parked)) = (&mut last, sources.get(&Source::Parked(session))) {
                last.include(parked);
            }
            let has_link = sources.keys().any(|source| matches!(source, Source::Link(_)));
            sources.extend(last.filter(|_| !has_link).map(|ports| (Source::Outdated, ports)));
        })
    }

    /// Drops the outdated maps of the hosts that no link is going to bring another from.
    pub fn forget_outdated(&self, is_gone: impl Fn(Host) -> bool) -> Relief {
        let (mut directory, mut relief) = (self.directory.lock(), Relief::default());
        let outdated = directory.claims.iter().filter(|(_, it)| it.contains_key(&Source::Outdated));
        let gone: Vec<Host> =
            outdated.map(|(&host, _)| host).filter(|&host| is_gone(host)).collect();
        for host in gone {
            let forget = |sources: &mut BTreeMap<_, _>| _ = sources.remove(&Source::Outdated);
            relief.sockets.extend(directory.change(host, forget).sockets);
        }
        relief
    }

    /// Says whether `session` is parking the messages for a port of `host`.
    pub fn set_parked(
        &self,
        (host, port): (Host, u16),
        session: SessionSlot,
        is_parked: bool,
    ) -> Relief {
        let source = Source::Parked(session);
        self.directory.lock().set(source, (host, port), is_parked).unwrap_or_default()
    }

    /// `session`, which led to `host`, is about to be forgotten.
    pub fn forget_parked(&self, host: Host, session: SessionSlot) -> Relief {
        let forget = |sources: &mut BTreeMap<_, _>| _ = sources.remove(&Source::Parked(session));
        self.directory.lock().change(host, forget)
    }

    /// Appends the map of a local address for `session` to send, and returns the latest stall that
    /// the map accounts for.
    pub fn write_map(&self, host: Host, session: SessionSlot, out: &mut Vec<u8>) -> StallSerial {
        let (mut directory, start) = (self.directory.lock(), out.len());
        out.resize(start + MAP_BYTES, 0);
        if let Some(ports) = directory.own_ports(host) {
            ports.write(&mut out[start..]);
            directory.told.entry(host).or_default().insert(session);
        }
        directory.last_stall
    }

    /// Has `socket` named in the [`Relief`] of any port that is congested now, in one of the
    /// `classes` whose bits are set.
    pub fn await_relief(&self, (socket, tenant): (SocketSlot, Option<TenantId>), classes: u64) {
        let boards = &mut self.directory.lock().boards;
        let tenant = tenant.filter(|_| boards.memory(tenant).is_some());
        boards.rows(tenant).into_iter().for_each(|rows| rows.subscribe(socket, classes));
    }

    /// How many ports of `host` are congested.
    pub fn congested_ports(&self, host: Host) -> u32 {
        self.directory.lock().boards.rows(None).map_or(0, |rows| rows.congested_ports(host))
    }

    /// The latest stall of each local address that is still congested and has had no new stall
    /// since the last call.
    pub fn lasting_stalls(&self) -> BTreeMap<Host, StallSerial> {
        let directory = &mut *self.directory.lock();
        let reviewed_through = directory.reviewed_through.replace(directory.last_stall);
        let stalls = directory.stalls.iter().map(|(&host, &stall)| (host, stall));
        stalls.filter(|&(_, stall)| Some(stall) <= reviewed_through).collect()
    }
}

#[cfg(test)]
mod tests;
