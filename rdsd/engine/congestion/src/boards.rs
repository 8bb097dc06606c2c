//! The boards of the main socket's clients and of each tenant.
//!
//! All show the same of the addresses that hosts share. Each shows its own loopback and no other, under
//! the plain addresses that clients know.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::{Relaxed, Release};

use rds_proto::Host;
use rds_proto::client::{BOARD_MAGIC, Board};
use rdsd_store::{Damage, Memory, SocketSlot, TenantId};

use crate::ports::Ports;
use crate::rows::Rows;

#[derive(Debug)]
struct Kept {
    memory: Memory,
    rows: Rows,
}

#[derive(Debug, Default)]
pub struct Boards {
    /// That of the main socket has no tenant.
    by_tenant: BTreeMap<Option<TenantId>, Kept>,
    /// Whether 127/8 has a transport, and so is no more private than any other network.
    pub loopback_is_split: bool,
}

/// Makes an empty board in `memory`, which must be all zeros.
pub fn initialise(memory: &Memory) {
    memory.bytes().overlay::<Board>(0).magic.store(BOARD_MAGIC, Release);
}

impl Boards {
    /// Takes a board as it is, and returns what it shows.
    pub fn add(
        &mut self,
        tenant: Option<TenantId>,
        memory: Memory,
    ) -> Result<Vec<(Host, Ports)>, Damage> {
        let board: &Board = memory.bytes().overlay(0);
        if board.magic.load(Relaxed) != BOARD_MAGIC {
            return Err(Damage::BoardLayout);
        }
        let (rows, found) = Rows::recover(board);
        self.by_tenant.insert(tenant, Kept { memory, rows });
        Ok(found)
    }

    /// Clears a tenant's board, and gives it up.
    pub fn remove(&mut self, tenant: TenantId, woken: &mut BTreeSet<SocketSlot>) {
        if let Some(Kept { memory, mut rows }) = self.by_tenant.remove(&Some(tenant)) {
            rows.show_only(memory.bytes().overlay(0), &BTreeMap::new(), woken);
        }
    }

    pub fn memory(&self, tenant: Option<TenantId>) -> Option<&Memory> {
        self.by_tenant.get(&tenant).map(|kept| &kept.memory)
    }

    pub fn rows(&mut self, tenant: Option<TenantId>) -> Option<&mut Rows> {
        self.by_tenant.get_mut(&tenant).map(|kept| &mut kept.rows)
    }

    /// The boards that show `host`.
    fn showing(&self, host: Host) -> impl Fn(Option<TenantId>) -> bool + use<> {
        let is_private = host.ip().is_loopback() && !(host.is_ipv4() && self.loopback_is_split);
        let owner = TenantId::of_loopback(host);
        // A board has one row for an address. After a split that is the shared one's, and only the
        // limits hold back what is left of a tenant's own.
        move |tenant| if is_private { tenant == owner } else { owner.is_none() }
    }

    /// Sets the `index`th word of a host's row wherever that is shown.
    pub fn set_word(
        &mut self,
        (host, index): (Host, usize),
        word: u64,
        woken: &mut BTreeSet<SocketSlot>,
    ) {
        let shows = self.showing(host);
        for (_, Kept { memory, rows }) in self.by_tenant.iter_mut().filter(|it| shows(*it.0)) {
            rows.set_word(memory.bytes().overlay(0), (host.plain(), index), word, woken);
        }
    }

    /// Makes each tenant's board show its part of `all`, and nothing else.
    pub fn redraw_tenants(&mut self, all: &[(Host, Ports)], woken: &mut BTreeSet<SocketSlot>) {
        let all: Vec<_> =
            all.iter().map(|(host, ports)| (self.showing(*host), host, ports)).collect();
        for (&tenant, Kept { memory, rows }) in self.by_tenant.range_mut(Some(TenantId::MIN)..) {
            let own = all.iter().filter(|(shows, ..)| shows(tenant));
            let own = own.map(|&(_, host, ports)| (host.plain(), ports)).collect();
            rows.show_only(memory.bytes().overlay(0), &own, woken);
        }
    }
}
