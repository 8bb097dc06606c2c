//! An asynchronous socket for the tokio runtime, which needs its I/O and time drivers.
//!
//! ```no_run
//! # async fn echo() -> std::io::Result<()> {
//! let socket = rds::tokio::Socket::bind("127.0.0.1:4000").await?;
//! let mut buffer = vec![0; rds::MAX_MESSAGE_BYTES];
//! loop {
//!     let (length, sender) = socket.recv_from(&mut buffer).await?;
//!     socket.send_to(&buffer[..length], sender).await?;
//! }
//! # }
//! ```

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use rds_client::{Mode, Sender, error};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::{Error, Event, Offer, Received, Result, Transfer};

/// The descriptor has no event of its own for a flush or for one port's congestion, so a task
/// checks those on a timer. Its period doubles from the first of these to the second.
const FIRST_POLL_PERIOD: Duration = Duration::from_millis(1);
const LONGEST_POLL_PERIOD: Duration = Duration::from_millis(16);

/// A [`rds::Socket`](crate::Socket) whose calls wait as tasks.
///
/// Tasks may share it. Every call is cancel safe: a future that is dropped has sent or received
/// nothing. The socket's own time-outs do not apply; use [`tokio::time::timeout`].
#[derive(Debug)]
pub struct Socket(AsyncFd<crate::Socket>);

impl Socket {
    /// Like [`rds::Socket::bind`](crate::Socket::bind), on tokio's pool for blocking calls.
    pub async fn bind(address: impl ToSocketAddrs + Send + 'static) -> Result<Self> {
        let bound = tokio::task::spawn_blocking(|| crate::Socket::bind(address)).await;
        Self::new(bound.map_err(|error| runtime_error(error.into()))??)
    }

    /// Puts a socket in non-blocking mode and registers it with the current runtime.
    ///
    /// # Panics
    ///
    /// If there is no current runtime with an I/O driver.
    pub fn new(socket: crate::Socket) -> Result<Self> {
        socket.set_nonblocking(true)?;
        // SAFETY: a `Socket` owns one descriptor for life, and this type never lends it out
        // mutably.
        #[allow(unsafe_code)]
        let registered = unsafe { AsyncFd::register(socket) };
        registered.map(Self).map_err(|error| runtime_error(error.into()))
    }

    /// The socket itself, for its options, `connect`, `cancel` and regions. Leave it non-blocking.
    pub fn get_ref(&self) -> &crate::Socket {
        self.0.get_ref()
    }

    /// Gives the socket back, still in non-blocking mode.
    pub fn into_inner(self) -> crate::Socket {
        self.0.into_inner()
    }

    /// The address and port that the socket is bound to.
    pub fn local_addr(&self) -> Result<SocketAddr> {
        self.get_ref().local_addr()
    }

    /// Like [`rds::Socket::send_to`](crate::Socket::send_to). It waits out congestion.
    pub async fn send_to(&self, message: &[u8], address: SocketAddr) -> Result<usize> {
        self.sending(address, |socket| socket.send_to(message, address)).await
    }

    /// Like [`rds::Socket::send`](crate::Socket::send).
    pub async fn send(&self, message: &[u8]) -> Result<usize> {
        self.send_to(message, self.get_ref().peer_addr()?).await
    }

    /// Like [`rds::Socket::send_to_vectored`](crate::Socket::send_to_vectored).
    pub async fn send_to_vectored(
        &self,
        parts: &[IoSlice<'_>],
        address: SocketAddr,
    ) -> Result<usize> {
        self.sending(address, |socket| socket.send_to_vectored(parts, address)).await
    }

    /// Like [`rds::Socket::send_batch`](crate::Socket::send_batch).
    pub async fn send_batch(&self, messages: &[(impl AsRef<[u8]>, SocketAddr)]) -> Result<usize> {
        let Some(&(_, first)) = messages.first() else { return Ok(0) };
        self.sending(first, |socket| socket.send_batch(messages)).await
    }

    /// Like [`rds::Socket::send_offer`](crate::Socket::send_offer).
    pub async fn send_offer(
        &self,
        message: &[u8],
        offer: &Offer,
        address: SocketAddr,
    ) -> Result<usize> {
        self.sending(address, |socket| socket.send_offer(message, offer, address)).await
    }

    /// Like [`rds::Socket::send_transfer`](crate::Socket::send_transfer). Its completion comes from
    /// [`recv_event`](Self::recv_event).
    pub async fn send_transfer(
        &self,
        message: &[u8],
        transfer: Transfer<'_>,
        address: SocketAddr,
    ) -> Result<usize> {
        self.sending(address, |socket| socket.send_transfer(message, transfer.clone(), address))
            .await
    }

    /// Like [`rds::Socket::recv_event`](crate::Socket::recv_event).
    pub async fn recv_event(&self, buffer: &mut [u8]) -> Result<Event> {
        self.when(Interest::READABLE, |socket| socket.recv_event(buffer)).await
    }

    /// Like [`rds::Socket::flush`](crate::Socket::flush).
    pub async fn flush(&self) -> Result<()> {
        let flush = self.get_ref().handle().sender().flusher().begin()?;
        self.until(|sender| !sender.flusher().is_pending(&flush)).await?;
        self.get_ref().handle().sender().flusher().finish(&flush, Mode::DontWait)
    }

    /// Like [`rds::Socket::recv_from`](crate::Socket::recv_from).
    pub async fn recv_from(&self, buffer: &mut [u8]) -> Result<(usize, SocketAddr)> {
        self.when(Interest::READABLE, |socket| socket.recv_from(buffer)).await
    }

    /// Like [`rds::Socket::recv`](crate::Socket::recv).
    pub async fn recv(&self, buffer: &mut [u8]) -> Result<usize> {
        self.when(Interest::READABLE, |socket| socket.recv(buffer)).await
    }

    /// Like [`rds::Socket::peek_from`](crate::Socket::peek_from).
    pub async fn peek_from(&self, buffer: &mut [u8]) -> Result<(usize, SocketAddr)> {
        self.when(Interest::READABLE, |socket| socket.peek_from(buffer)).await
    }

    /// Like [`rds::Socket::recv_vectored`](crate::Socket::recv_vectored).
    pub async fn recv_vectored(&self, parts: &mut [IoSliceMut<'_>]) -> Result<Received> {
        self.when(Interest::READABLE, |socket| socket.recv_vectored(parts)).await
    }

    /// Like [`rds::Socket::recv_batch`](crate::Socket::recv_batch).
    pub async fn recv_batch(
        &self,
        buffers: &mut [impl AsMut<[u8]>],
        received: &mut [Received],
    ) -> Result<usize> {
        self.when(Interest::READABLE, |socket| socket.recv_batch(buffers, received)).await
    }

    async fn sending(
        &self,
        to: SocketAddr,
        send: impl Fn(&crate::Socket) -> Result<usize>,
    ) -> Result<usize> {
        loop {
            self.until(|sender| !sender.is_congested((to.into(), to.port()))).await?;
            match self.when(Interest::WRITABLE, &send).await {
                Err(error) if error.is_congestion() => {}
                outcome => return outcome,
            }
        }
    }

    async fn when<T>(
        &self,
        interest: Interest,
        mut call: impl FnMut(&crate::Socket) -> Result<T>,
    ) -> Result<T> {
        let attempt = |socket: &crate::Socket| match call(socket) {
            Err(error) if error.errno() == libc::EAGAIN => Err(io::ErrorKind::WouldBlock.into()),
            outcome => Ok(outcome),
        };
        self.0.async_io(interest, attempt).await.map_err(runtime_error)?
    }

    async fn until(&self, condition: impl Fn(Sender<'_>) -> bool) -> Result<()> {
        let (handle, mut period) = (self.get_ref().handle(), FIRST_POLL_PERIOD);
        while !condition(handle.sender()) {
            handle.notifier().check_connection()?;
            tokio::time::sleep(period).await;
            period = LONGEST_POLL_PERIOD.min(period * 2);
        }
        Ok(())
    }
}

fn runtime_error(error: io::Error) -> Error {
    error::worded(error.raw_os_error().unwrap_or(libc::EIO), format!("tokio failed: {error}"))
}
