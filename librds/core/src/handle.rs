//! A socket as one call sees it.

use std::os::fd::BorrowedFd;

use rds_proto::client::{Binding, Refusal, Request};
use serde::de::DeserializeOwned;

use crate::closing::Closing;
use crate::endpoint::{Address, Endpoint};
use crate::error::{self, Result};
use crate::notifier::Notifier;
use crate::options::Options;
use crate::receive::Receiver;
use crate::remote::RemoteMemory;
use crate::requests::Requester;
use crate::send::Sender;
use crate::wait::Mode;
use crate::{admin, opening};

/// An [`Endpoint`] with one of its descriptors. It gives the socket's parts, and does the few
/// things that need more than one of them.
#[derive(Clone, Copy, Debug)]
pub struct Handle<'a>(Notifier<'a>);

impl<'a> Handle<'a> {
    /// Joins the endpoint to a descriptor of the same socket.
    #[inline]
    pub fn new(endpoint: &'a Endpoint, fd: BorrowedFd<'a>) -> Self {
        static NEVER: Closing = Closing::new();
        Self::closable(endpoint, fd, &NEVER)
    }

    /// Like [`Handle::new`], for a descriptor that another thread may close during the call.
    #[inline]
    pub fn closable(endpoint: &'a Endpoint, fd: BorrowedFd<'a>, closing: &'a Closing) -> Self {
        Self(Notifier::new(endpoint, fd, closing))
    }

    /// The memory that the socket shares with the daemon.
    #[inline]
    pub fn endpoint(self) -> &'a Endpoint {
        self.0.endpoint()
    }

    /// The socket's address and transport, once it is bound.
    #[inline]
    pub fn binding(self) -> Option<Binding> {
        self.endpoint().binding()
    }

    /// The part that sends.
    #[inline]
    pub fn sender(self) -> Sender<'a> {
        Sender::new(self.0)
    }

    /// The part that receives.
    #[inline]
    pub fn receiver(self) -> Receiver<'a> {
        Receiver::new(self.0)
    }

    /// The part that uses the descriptor.
    #[inline]
    pub fn notifier(self) -> Notifier<'a> {
        self.0
    }

    /// The part that makes requests of the daemon.
    #[inline]
    pub fn requester(self) -> Requester<'a> {
        Requester::new(self.0)
    }

    /// The part that makes regions and offers.
    #[inline]
    pub fn remote_memory(self) -> RemoteMemory<'a> {
        RemoteMemory::new(self.0)
    }

    /// The socket's options.
    #[inline]
    pub fn options(self) -> Options<'a> {
        Options::of(self.endpoint())
    }

    /// Sets the default destination.
    pub fn connect(self, to: Address) -> Result<()> {
        if !to.0.is_unicast() {
            return Err(error::refused(Refusal::InvalidAddress));
        }
        self.options().store_peer(to, &self.sender().lock(Mode::Descriptor, &mut None)?);
        Ok(())
    }

    /// Sets the type of service. Each type has its own session, so a change after the first send
    /// could reorder messages, and is refused.
    pub fn set_tos(self, tos: u8) -> Result<()> {
        self.options().store_tos(tos, &self.sender().lock(Mode::Descriptor, &mut None)?)
    }

    /// Sets the send buffer's size, to the nearest that is allowed.
    pub fn set_send_buffer_bytes(self, bytes: usize) -> Result<()> {
        self.options().store_send_buffer_bytes(bytes);
        self.endpoint().wake_senders();
        self.requester().request(Request::Sync)?;
        self.0.plug_if_full()
    }

    /// Sets the receive buffer's size, to the nearest that is allowed.
    pub fn set_receive_buffer_bytes(self, bytes: usize) -> Result<()> {
        self.options().store_receive_buffer_bytes(bytes);
        self.requester().request(Request::Sync)
    }

    /// Sets [`Options::timestamps`], for messages that arrive from now on.
    pub fn set_timestamps(self, on: bool) -> Result<()> {
        self.options().store_timestamps(on);
        self.requester().request(Request::Sync)
    }

    /// Makes an admin request of the daemon that this socket belongs to.
    pub fn query<T: DeserializeOwned>(self, request: &admin::Request) -> Result<T> {
        self.0.check_connection()?;
        opening::ask_daemon_of(self.0.fd()?, |path| admin::query(path, request))
    }
}
