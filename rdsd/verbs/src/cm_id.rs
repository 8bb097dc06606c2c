//! An RDMA CM id: a listener, or one end of a connection.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Weak};
use std::time::Duration;

use rdma_sys::{
    ibv_context, ibv_event_type, ibv_qp_attr, ibv_qp_state, rdma_cm_id, rdma_conn_param,
    rdma_port_space,
};
use socket2::SockAddr;

use crate::cm_channel::RawChannel;
use crate::error::{Error, Result, check, non_null};
use crate::{CmChannel, DeviceId, QueuePair};

const OPTION_LEVEL_ID: c_int = 0;
const OPTION_TOS: c_int = 0;
const OPTION_REUSEADDR: c_int = 1;
const OPTION_AFONLY: c_int = 2;

/// How many RDMA READs may be under way, as this end sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReadDepths {
    /// The peer's READs that this end serves at once.
    pub responder_resources: u8,
    /// This end's READs that may be outstanding at once.
    pub initiator_depth: u8,
}

/// What one end tells the other in a request or a reply.
#[derive(Clone, Copy, Debug)]
pub struct ConnectParams<'a> {
    /// At most 56 bytes in a request and 196 in a reply.
    pub private_data: &'a [u8],
    /// READ depths. A reply's must not exceed the request's.
    pub reads: ReadDepths,
    /// Retries after a time-out, up to 7. The request's value governs both ends.
    pub retry_count: u8,
    /// The peer's retries when no receive is posted here; 7 is for ever.
    pub rnr_retry_count: u8,
}

/// A CM id in the TCP port space. Dropping it rejects or disconnects, as its state requires.
pub struct CmId(Arc<RawId>, PhantomData<*mut ()>);

struct RawId {
    raw: NonNull<rdma_cm_id>,
    _channel: Arc<RawChannel>,
}

// SAFETY: another thread can only resolve its route or destroy it, and librdmacm allows both while
// the channel's thread takes events.
unsafe impl Send for RawId {}
// SAFETY: as above.
unsafe impl Sync for RawId {}

/// Starts to resolve an id's route, on any thread.
pub struct RouteResolver(Weak<RawId>);

impl RouteResolver {
    /// Does so, unless the id has been dropped. Where ibacm is installed, librdmacm first waits for
    /// its answer, with no time-out.
    pub fn resolve(self, timeout: Duration) -> Result<()> {
        let Some(id) = self.0.upgrade() else { return Ok(()) };
        // SAFETY: the id is alive, and has a device.
        check("rdma_resolve_route", unsafe {
            rdma_sys::rdma_resolve_route(id.raw.as_ptr(), milliseconds(timeout))
        })
    }
}

impl CmId {
    /// Creates one whose events arrive on `channel` with `token`.
    pub fn new(channel: &CmChannel, token: u64) -> Result<Self> {
        let mut raw = ptr::null_mut();
        let token = ptr::without_provenance_mut(token as usize);
        let space = rdma_port_space::RDMA_PS_TCP;
        // SAFETY: the channel is alive. The token is never dereferenced.
        check("rdma_create_id", unsafe {
            rdma_sys::rdma_create_id(channel.shared().raw(), &mut raw, token, space)
        })?;
        // SAFETY: created just now, on that channel.
        Ok(unsafe { Self::adopt(non_null("rdma_create_id", raw)?, channel) })
    }

    /// # Safety
    /// `raw` is a live id on `channel` that nothing else owns.
    pub(crate) unsafe fn adopt(raw: NonNull<rdma_cm_id>, channel: &CmChannel) -> Self {
        Self(Arc::new(RawId { raw, _channel: channel.shared().clone() }), PhantomData)
    }

    fn raw(&self) -> *mut rdma_cm_id {
        self.0.raw.as_ptr()
    }

    /// Changes the token of its events. The id of a request starts with its listener's.
    pub fn set_token(&self, token: u64) {
        // SAFETY: the id is alive, and the field is the application's.
        unsafe { (*self.raw()).context = ptr::without_provenance_mut(token as usize) };
    }

    fn set_option<T>(&self, name: c_int, mut value: T) -> Result<()> {
        // SAFETY: the id is alive, and the call reads no more than the size given.
        check("rdma_set_option", unsafe {
            let value = (&raw mut value).cast();
            rdma_sys::rdma_set_option(self.raw(), OPTION_LEVEL_ID, name, value, size_of::<T>())
        })
    }

    /// Sets the traffic class. Call it before resolving the route.
    pub fn set_tos(&self, tos: u8) -> Result<()> {
        self.set_option(OPTION_TOS, tos)
    }

    /// Binds to a local address, and so to the device that serves it.
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        let address = SockAddr::from(address);
        // SAFETY: the id is alive, and the address is only read.
        check("rdma_bind_addr", unsafe {
            rdma_sys::rdma_bind_addr(self.raw(), address.as_ptr().cast_mut().cast())
        })
    }

    /// Binds to `address` alone, even if its old connections linger, and listens.
    pub fn listen(&self, address: SocketAddr, backlog: u16) -> Result<()> {
        self.set_option::<c_int>(OPTION_REUSEADDR, 1)?;
        if address.is_ipv6() {
            self.set_option::<c_int>(OPTION_AFONLY, 1)?;
        }
        self.bind(address)?;
        // SAFETY: the id is alive.
        check("rdma_listen", unsafe { rdma_sys::rdma_listen(self.raw(), backlog.into()) })
    }

    /// Starts to resolve `remote` to a hardware address, from `local`.
    pub fn resolve_address(
        &self,
        local: SocketAddr,
        remote: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        let (local, remote) = (SockAddr::from(local), SockAddr::from(remote));
        // SAFETY: the id is alive, and the addresses are only read.
        check("rdma_resolve_addr", unsafe {
            rdma_sys::rdma_resolve_addr(
                self.raw(),
                local.as_ptr().cast_mut().cast(),
                remote.as_ptr().cast_mut().cast(),
                milliseconds(timeout),
            )
        })
    }

    /// What resolves the route, once the address is resolved.
    pub fn route_resolver(&self) -> Result<RouteResolver> {
        // On a device without a GUID librdmacm resolves the address, and then crashes on the route.
        self.context().ok_or_else(|| Error::new("rdma_resolve_route", libc::ENODEV))?;
        Ok(RouteResolver(Arc::downgrade(&self.0)))
    }

    /// Sends a request, once the route is resolved.
    pub fn connect(&self, pair: &QueuePair, params: &ConnectParams) -> Result<()> {
        let mut params = self.raw_params("rdma_connect", pair, params)?;
        // SAFETY: the id is alive and has a device, and the private data outlives the call.
        check("rdma_connect", unsafe { rdma_sys::rdma_connect(self.raw(), &mut params) })
    }

    /// Confirms the peer's response, once the queue pair is active. No event follows.
    pub fn establish(&self) -> Result<()> {
        // SAFETY: the id is alive.
        check("rdma_establish", unsafe { rdma_sys::rdma_establish(self.raw()) })
    }

    /// Accepts a request, once the queue pair is active.
    pub fn accept(&self, pair: &QueuePair, params: &ConnectParams) -> Result<()> {
        let mut params = self.raw_params("rdma_accept", pair, params)?;
        // SAFETY: the id is alive and has a device, and the private data outlives the call.
        check("rdma_accept", unsafe { rdma_sys::rdma_accept(self.raw(), &mut params) })
    }

    /// Refuses a request or a response, with no private data.
    pub fn reject(&self) -> Result<()> {
        // SAFETY: the id is alive.
        check("rdma_reject", unsafe { rdma_sys::rdma_reject(self.raw(), ptr::null(), 0) })
    }

    /// Tells the CM that data has arrived, in case the peer's confirmation was lost.
    pub fn notify_established(&self) -> Result<()> {
        // SAFETY: the id is alive.
        let status =
            unsafe { rdma_sys::rdma_notify(self.raw(), ibv_event_type::IBV_EVENT_COMM_EST) };
        match check("rdma_notify", status) {
            Err(error) if error.errno() == libc::EISCONN => Ok(()),
            result => result,
        }
    }

    /// Tells the peer that the connection is over, or answers its saying so. The queue pair is
    /// left as it is: see [`QueuePair::fail`].
    pub fn disconnect(&self) -> Result<()> {
        self.context().ok_or_else(|| Error::new("rdma_disconnect", libc::ENOTCONN))?;
        // SAFETY: the id is alive and has a device.
        check("rdma_disconnect", unsafe { rdma_sys::rdma_disconnect(self.raw()) })
    }

    pub(crate) fn context(&self) -> Option<NonNull<ibv_context>> {
        // SAFETY: the id is alive.
        NonNull::new(unsafe { (*self.raw()).verbs })
    }

    /// The device and port that it is bound to.
    pub fn device(&self) -> Option<(DeviceId, u8)> {
        let context = self.context()?.as_ptr();
        // SAFETY: the id is alive, and keeps its context open.
        Some(unsafe { (DeviceId::of((*context).device), (*self.raw()).port_num) })
    }

    /// This end's address.
    pub fn local_address(&self) -> Option<SocketAddr> {
        // SAFETY: the id is alive, and the union is as large as this member and starts as zeros.
        socket_address(unsafe { &(*self.raw()).route.addr.src_addr_union.src_storage })
    }

    /// The peer's address, as the CM has it.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        // SAFETY: the id is alive, and the union is as large as this member and starts as zeros.
        socket_address(unsafe { &(*self.raw()).route.addr.dst_addr_union.dst_storage })
    }

    /// The attributes, and their mask, that take a queue pair of this connection to `state`.
    pub(crate) fn attributes_for(&self, state: ibv_qp_state::Type) -> Result<(ibv_qp_attr, i32)> {
        // SAFETY: it holds only integers.
        let mut attr: ibv_qp_attr = unsafe { std::mem::zeroed() };
        attr.qp_state = state;
        let mut mask = 0;
        // SAFETY: the id is alive and both results are writable.
        check("rdma_init_qp_attr", unsafe {
            rdma_sys::rdma_init_qp_attr(self.raw(), &mut attr, &mut mask)
        })?;
        Ok((attr, mask))
    }

    fn raw_params(
        &self,
        call: &'static str,
        pair: &QueuePair,
        params: &ConnectParams,
    ) -> Result<rdma_conn_param> {
        self.context().ok_or_else(|| Error::new(call, libc::ENODEV))?;
        let length = u8::try_from(params.private_data.len());
        Ok(rdma_conn_param {
            private_data: params.private_data.as_ptr().cast(),
            private_data_len: length.map_err(|_| Error::new(call, libc::EINVAL))?,
            responder_resources: params.reads.responder_resources,
            initiator_depth: params.reads.initiator_depth,
            flow_control: 1,
            retry_count: params.retry_count,
            rnr_retry_count: params.rnr_retry_count,
            srq: 0,
            qp_num: pair.number(),
        })
    }
}

impl Drop for RawId {
    fn drop(&mut self) {
        // SAFETY: the id is alive, and its events were acknowledged as they were taken.
        unsafe { rdma_sys::rdma_destroy_id(self.raw.as_ptr()) };
    }
}

fn milliseconds(duration: Duration) -> c_int {
    duration.as_millis().clamp(1, c_int::MAX as u128) as c_int
}

fn socket_address(storage: &libc::sockaddr_storage) -> Option<SocketAddr> {
    let raw = ptr::from_ref(storage);
    match c_int::from(storage.ss_family) {
        libc::AF_INET => {
            // SAFETY: the storage is large and aligned enough for any family.
            let raw = unsafe { &*raw.cast::<libc::sockaddr_in>() };
            let ip = Ipv4Addr::from(u32::from_be(raw.sin_addr.s_addr));
            Some((ip, u16::from_be(raw.sin_port)).into())
        }
        libc::AF_INET6 => {
            // SAFETY: as above.
            let raw = unsafe { &*raw.cast::<libc::sockaddr_in6>() };
            let ip = Ipv6Addr::from(raw.sin6_addr.s6_addr);
            Some(SocketAddrV6::new(ip, u16::from_be(raw.sin6_port), 0, raw.sin6_scope_id).into())
        }
        _ => None,
    }
}
