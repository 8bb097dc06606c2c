//! The names of users, workers, sockets and sessions. Each has a type of its own, so that one cannot
//! be passed for another.

use std::fmt;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use rds_proto::Host;

/// The most workers. Each has a redo record in the state.
pub const MAX_WORKERS: usize = 64;
/// The most sockets, so that their names in the descriptor store fit one environment variable.
pub const MAX_SOCKETS: usize = 15_000;
/// The most sessions.
pub const MAX_SESSIONS: usize = 65_536;
/// The most tenants. Each has two descriptors in the descriptor store.
pub const MAX_TENANTS: usize = 256;

/// A Unix user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Uid(pub u32);

/// A tenant. It is a hash of the tenant's name, so it needs no table to stay the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TenantId(NonZeroU32);

impl TenantId {
    /// The lowest.
    pub const MIN: Self = Self(NonZeroU32::MIN);

    /// That of the tenant with this name, by FNV-1a. The stored state depends on it.
    pub fn of(name: &str) -> Self {
        let mix = |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        Self::new(name.bytes().fold(0x811c_9dc5, mix)).unwrap_or(Self::MIN)
    }

    /// The inverse of [`TenantId::get`]. 0 is none.
    pub fn new(number: u32) -> Option<Self> {
        NonZeroU32::new(number).map(Self)
    }

    /// Its number.
    pub fn get(self) -> u32 {
        self.0.get()
    }

    /// The daemon's name for `host` on this tenant's own loopback.
    pub fn loopback(self, host: Host) -> Host {
        host.in_scope(self.get())
    }

    /// The tenant whose loopback `host` is on.
    pub fn of_loopback(host: Host) -> Option<Self> {
        Self::new(host.scope()).filter(|_| !host.is_link_local())
    }
}

/// Whose limits something counts against. All of a tenant's users count as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "the types say it")]
pub enum Principal {
    User(Uid),
    Tenant(TenantId),
}

impl Principal {
    /// That of `user`, who may have come through a `tenant`'s socket.
    #[inline]
    pub fn of(user: Uid, tenant: Option<TenantId>) -> Self {
        tenant.map_or(Self::User(user), Self::Tenant)
    }
}

/// One of the threads that carry traffic, counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub usize);

/// The position of a record in one of the state's tables.
pub trait Slot: Copy + Ord + fmt::Debug {
    /// The slot at `index`, if the table has one.
    fn new(index: usize) -> Option<Self>;

    /// Its position in the table.
    fn index(self) -> usize;

    /// Which of `workers` looks after what is in this slot.
    #[inline]
    fn worker(self, workers: usize) -> WorkerId {
        WorkerId(self.index() % workers)
    }
}

/// Where a socket is stored. The slot is used again once the socket is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SocketSlot(u16);

impl Slot for SocketSlot {
    #[inline]
    fn new(index: usize) -> Option<Self> {
        (index < MAX_SOCKETS).then_some(Self(index as u16))
    }

    #[inline]
    fn index(self) -> usize {
        self.0.into()
    }
}

/// Where a session is stored. The slot is used again once the session is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionSlot(u16);

impl Slot for SessionSlot {
    #[inline]
    fn new(index: usize) -> Option<Self> {
        (index < MAX_SESSIONS).then_some(Self(index as u16))
    }

    #[inline]
    fn index(self) -> usize {
        self.0.into()
    }
}

/// Names one socket for as long as the state lives, even after its slot has gone to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SocketId(pub(crate) u64);

impl SocketId {
    /// The id of the `generation`th socket that a state has held, counting from 1.
    pub fn new(generation: u64, slot: SocketSlot) -> Self {
        Self(generation << 16 | u64::from(slot.0))
    }

    /// The socket's slot.
    #[inline]
    pub fn slot(self) -> SocketSlot {
        SocketSlot(self.0 as u16)
    }
}

/// The number of a block in the pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockIndex(pub u32);

/// Names a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionKey {
    /// Our address.
    pub local: Host,
    /// The peer's address.
    pub remote: Host,
    /// The type of service. It is 0 unless the transport has a link for each.
    pub tos: u8,
}

impl SessionKey {
    /// The key of the session between the same addresses that has this `tos`.
    pub fn with_tos(self, tos: u8) -> Self {
        Self { tos, ..self }
    }

    /// The keys of all sessions between the same addresses.
    pub fn siblings(self) -> RangeInclusive<Self> {
        self.with_tos(0)..=self.with_tos(u8::MAX)
    }
}

impl fmt::Display for SessionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> {}", self.local, self.remote)?;
        if self.tos == 0 { Ok(()) } else { write!(f, " tos {}", self.tos) }
    }
}
