//! A socket's options. They lie in the mapping, so forks and duplicates share them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;
use std::time::Duration;

use rds_proto::Transport;
use rds_proto::client::{Binding, MAX_BUFFER_BYTES, Refusal, Request, option};

use super::{Address, Endpoint, Handle, Mode, Side, Word, flag, wait};
use crate::{Error, Result, sys};

/// Linux's least sizes, which `getsockopt` reports as 4,608 and 2,304.
const MIN_SEND_BUFFER_BYTES: usize = 2304;
const MIN_RECEIVE_BUFFER_BYTES: usize = 1152;
const CONNECTED: u32 = 1 << 16;

impl Endpoint {
    /// The socket's address and transport, once it is bound.
    #[inline]
    pub fn binding(&self) -> Option<Binding> {
        self.header().identity.binding()
    }

    /// The default destination.
    #[inline]
    pub fn peer(&self) -> Option<Address> {
        let serial = self.word(Word::PeerSerial);
        let before = serial.load(Acquire);
        let peer = self.header().options.peer();
        fence(Acquire);
        if before.is_multiple_of(2) && serial.load(Relaxed) == before {
            return peer;
        }
        let _locked = self.lock(Side::Send);
        self.header().options.peer()
    }

    /// Sets the default destination.
    pub fn connect(&self, (host, port): Address) -> Result<()> {
        if !host.is_unicast() {
            return Err(Error::refused(Refusal::InvalidAddress));
        }
        let (options, serial) = (&self.header().options, self.word(Word::PeerSerial));
        let _locked = self.lock(Side::Send)?;
        let writing = serial.load(Relaxed) | 1;
        serial.store(writing, Relaxed);
        // A process killed in here leaves the socket unconnected, not pointed at a mixed address.
        options.peer_port.store(0, Relaxed);
        fence(Release);
        options.peer_host.iter().zip(host.to_words()).for_each(|(word, v)| word.store(v, Relaxed));
        options.peer_port.store(CONNECTED | u32::from(port), Release);
        serial.store(writing + 1, Release);
        Ok(())
    }

    /// The transport that `bind` will insist on.
    pub fn requested_transport(&self) -> Option<Transport> {
        Transport::from_code(self.word(Word::RequestedTransport).load(Relaxed) as u8)
    }

    /// Sets [`Endpoint::requested_transport`].
    pub fn request_transport(&self, transport: Option<Transport>) {
        self.word(Word::RequestedTransport).store(transport.map_or(0, |t| t as u64), Relaxed);
    }

    /// The type of service.
    #[inline]
    pub fn tos(&self) -> u8 {
        self.word(Word::Tos).load(Relaxed) as u8
    }

    /// Sets the type of service. Each has its own session, so a change after the first send could
    /// reorder messages, and is refused.
    pub fn set_tos(&self, tos: u8) -> Result<()> {
        let _locked = self.lock(Side::Send)?;
        if self.header().sending.tail.load().position != 0 {
            return Err(Error::TOS_FIXED);
        }
        self.word(Word::Tos).store(tos.into(), Relaxed);
        Ok(())
    }

    /// How long a receive may block.
    pub fn read_timeout(&self) -> Option<Duration> {
        self.timeout(Word::ReadTimeoutNanos)
    }

    /// How long a send or a flush may block.
    pub fn write_timeout(&self) -> Option<Duration> {
        self.timeout(Word::WriteTimeoutNanos)
    }

    /// Sets [`Endpoint::read_timeout`]. Zero means none.
    pub fn set_read_timeout(&self, timeout: Option<Duration>) {
        self.set_timeout(Word::ReadTimeoutNanos, timeout);
    }

    /// Sets [`Endpoint::write_timeout`]. Zero means none.
    pub fn set_write_timeout(&self, timeout: Option<Duration>) {
        self.set_timeout(Word::WriteTimeoutNanos, timeout);
    }

    #[inline]
    fn timeout(&self, word: Word) -> Option<Duration> {
        match self.word(word).load(Relaxed) {
            0 => None,
            nanos => Some(Duration::from_nanos(nanos)),
        }
    }

    fn set_timeout(&self, word: Word, timeout: Option<Duration>) {
        let nanos = timeout.unwrap_or_default().as_nanos().try_into().unwrap_or(u64::MAX);
        self.word(word).store(nanos, Relaxed);
    }

    /// The send buffer's size. `getsockopt` reports twice this.
    #[inline]
    pub fn send_buffer_bytes(&self) -> usize {
        self.header().options.send_buffer_bytes.load(Relaxed) as usize
    }

    /// The receive buffer's size. `getsockopt` reports twice this.
    pub fn receive_buffer_bytes(&self) -> usize {
        self.header().options.receive_buffer_bytes.load(Relaxed) as usize
    }

    /// Sets both sizes on a socket that is not bound yet, which saves asking the daemon to look.
    pub(crate) fn preset_buffer_bytes(&self, bytes: u32) {
        self.header().options.send_buffer_bytes.store(bytes, Relaxed);
        self.header().options.receive_buffer_bytes.store(bytes, Relaxed);
    }

    /// Whether messages are stamped with their time of arrival.
    pub fn timestamps(&self) -> bool {
        self.has(option::TIMESTAMPS)
    }

    /// Whether the end of a congestion that refused a send is reported as a notice.
    #[inline]
    pub fn congestion_monitor(&self) -> bool {
        self.has(flag::CONGESTION_MONITOR)
    }

    /// Sets [`Endpoint::congestion_monitor`]. Older notices are forgotten.
    pub fn set_congestion_monitor(&self, on: bool) {
        if self.congestion_monitor() != on {
            self.header().interest.take_notice();
            self.set(flag::CONGESTION_MONITOR, on);
        }
    }

    /// The mode of a descriptor whose `O_NONBLOCK` only [`Handle::set_nonblocking`] can change
    /// until it is watched. Knowing it saves a system call in each wait.
    #[inline]
    pub(crate) fn private_mode(&self) -> Mode {
        match (self.has(flag::WATCHED), self.has(flag::NONBLOCKING)) {
            (true, _) => Mode::Descriptor,
            (false, true) => Mode::DontWait,
            (false, false) => Mode::Wait,
        }
    }
}

impl Handle<'_> {
    /// Sets the send buffer's size, to the nearest that is allowed.
    pub fn set_send_buffer_bytes(self, bytes: usize) -> Result<()> {
        let bytes = bytes.clamp(MIN_SEND_BUFFER_BYTES, MAX_BUFFER_BYTES as usize);
        self.header().options.send_buffer_bytes.store(bytes as u32, Relaxed);
        wait::wake(&self.header().signals.writable);
        self.request(Request::Sync)?;
        self.plug_if_full()
    }

    /// Sets the receive buffer's size, to the nearest that is allowed.
    pub fn set_receive_buffer_bytes(self, bytes: usize) -> Result<()> {
        let bytes = bytes.clamp(MIN_RECEIVE_BUFFER_BYTES, MAX_BUFFER_BYTES as usize);
        self.header().options.receive_buffer_bytes.store(bytes as u32, Relaxed);
        self.request(Request::Sync)
    }

    /// Sets [`Endpoint::timestamps`], for messages that arrive from now on.
    pub fn set_timestamps(self, on: bool) -> Result<()> {
        self.set(option::TIMESTAMPS, on);
        self.request(Request::Sync)
    }

    /// Sets the descriptor's `O_NONBLOCK`.
    pub fn set_nonblocking(self, nonblocking: bool) -> Result<()> {
        sys::set_nonblocking(self.fd()?, nonblocking)?;
        self.set(flag::NONBLOCKING, nonblocking);
        Ok(())
    }
}
