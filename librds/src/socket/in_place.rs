//! Writing and reading a message where it lies in the socket's rings, which saves a copy.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::{Deref, DerefMut};
use std::time::SystemTime;

use rds_client::{BorrowedMessage, Reservation};

use super::Socket;
use crate::{Cookie, Result};

impl Socket {
    /// Waits as [`send_to`](Self::send_to) does, and gives room for a message of `length` bytes to
    /// be written in place.
    ///
    /// ```no_run
    /// # use std::io::Read;
    /// # let socket = rds::Socket::bind("127.0.0.1:0")?;
    /// let mut message = socket.reserve_to(65536, "127.0.0.1:4000")?;
    /// let length = std::io::stdin().read(&mut message)?;
    /// message.truncate(length);
    /// message.send()?;
    /// # Ok::<(), std::io::Error>(())
    /// ```
    #[inline]
    pub fn reserve_to(&self, length: usize, address: impl ToSocketAddrs) -> Result<WriteGuard<'_>> {
        let to = Some(self.destination(address)?);
        self.handle().sender().reserve(length, to, self.mode()).map(WriteGuard)
    }

    /// Like [`reserve_to`](Self::reserve_to), to the address given to [`connect`](Self::connect).
    #[inline]
    pub fn reserve(&self, length: usize) -> Result<WriteGuard<'_>> {
        self.handle().sender().reserve(length, None, self.mode()).map(WriteGuard)
    }

    /// Waits as [`recv`](Self::recv) does, and gives the message without copying it.
    ///
    /// ```no_run
    /// # let socket = rds::Socket::bind("127.0.0.1:0")?;
    /// let request = socket.recv_in_place()?;
    /// socket.send_to(&request, request.source())?;
    /// # Ok::<(), rds::Error>(())
    /// ```
    #[inline]
    pub fn recv_in_place(&self) -> Result<ReadGuard<'_>> {
        self.handle().receiver().borrow(self.mode()).map(ReadGuard)
    }
}

/// A message being written in place. It starts with leftover bytes of this socket's earlier
/// messages, so fill it or [`truncate`](Self::truncate) it. Dropping it sends nothing.
///
/// While it lives, other threads' sends on the socket wait, even in non-blocking mode, and this
/// thread's give `EDEADLK`. It cannot move to another thread:
///
/// ```compile_fail,E0277
/// fn is_send<T: Send>() {}
/// is_send::<rds::WriteGuard<'static>>();
/// ```
#[must_use = "the message is sent only by `send`"]
pub struct WriteGuard<'a>(Reservation<'a>);

impl WriteGuard<'_> {
    /// Shortens the message. A greater length changes nothing.
    #[inline]
    pub fn truncate(&mut self, length: usize) {
        self.0.truncate(length);
    }

    /// Sends the message without waiting, and returns its length.
    #[inline]
    pub fn send(self) -> Result<usize> {
        self.0.commit()
    }
}

impl Deref for WriteGuard<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl DerefMut for WriteGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.bytes_mut()
    }
}

impl fmt::Debug for WriteGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteGuard").field("length", &self.len()).finish()
    }
}

/// A message being read in place. Dropping it removes the message from the queue.
///
/// While it lives, other threads' receives on the socket wait, even in non-blocking mode, and this
/// thread's give `EDEADLK`. It cannot move to another thread:
///
/// ```compile_fail,E0277
/// fn is_send<T: Send>() {}
/// is_send::<rds::ReadGuard<'static>>();
/// ```
pub struct ReadGuard<'a>(BorrowedMessage<'a>);

impl ReadGuard<'_> {
    /// The sender.
    #[inline]
    pub fn source(&self) -> SocketAddr {
        self.0.info().source_address()
    }

    /// When the message reached this host, if [`Socket::set_timestamps`] was on then.
    pub fn arrived(&self) -> Option<SystemTime> {
        self.0.info().arrived()
    }

    /// The offer that came with it.
    pub fn offer(&self) -> Option<Cookie> {
        self.0.info().attached.offer
    }
}

impl Deref for ReadGuard<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl fmt::Debug for ReadGuard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("ReadGuard");
        fields.field("length", &self.len()).field("source", &self.source()).finish()
    }
}
