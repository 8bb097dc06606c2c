//! One socket's requests, and the check of their echoes.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use parking_lot::Mutex;
use rds::{MAX_MESSAGE_BYTES, Socket};

use super::report::Stats;
use super::workload::Workload;
use super::{BUFFER_BYTES, Flags};
use crate::interrupt::Interrupt;
use crate::ping::is_transient;
use crate::pipe::retry_interrupted;

/// The limit on bytes in flight. Even one message beyond it fits in the receive buffer, so echoes
/// never congest this socket, and the two ends cannot deadlock by both waiting to send.
const WINDOW_BYTES: usize = BUFFER_BYTES - 2 * MAX_MESSAGE_BYTES;

pub struct Driver<'a> {
    socket: &'a Socket,
    peer: SocketAddr,
    workload: &'a Workload,
    stats: &'a Mutex<Stats>,
    flags: &'a Flags,
    in_flight: VecDeque<(Instant, &'a [u8])>,
    bytes_in_flight: usize,
    answered: u64,
}

impl<'a> Driver<'a> {
    pub fn new(
        socket: &'a Socket,
        peer: SocketAddr,
        workload: &'a Workload,
        stats: &'a Mutex<Stats>,
        flags: &'a Flags,
    ) -> Self {
        let in_flight = VecDeque::new();
        Self { socket, peer, workload, stats, flags, in_flight, bytes_in_flight: 0, answered: 0 }
    }

    /// Sends until the count or `stop`, and then waits for every echo.
    pub fn run(mut self, stop: &Interrupt) -> Result<()> {
        let (mut random, mut buffer) = (fastrand::Rng::new(), vec![0; MAX_MESSAGE_BYTES]);
        loop {
            let stopping = stop.is_raised();
            while !stopping && self.has_room() {
                let message = self.workload.message(&mut random);
                self.in_flight.push_back((Instant::now(), message));
                self.bytes_in_flight += message.len();
                retry_interrupted(|| self.socket.send_to(message, self.peer))?;
            }
            let Some((sent, request)) = self.in_flight.pop_front() else { return Ok(()) };
            let length =
                receive(self.socket, self.peer, &mut buffer, self.answered, self.flags.timeout)?;
            let round_trip = sent.elapsed();
            compare(self.answered, request, &buffer[..length])?;
            self.bytes_in_flight -= length;
            self.answered += 1;
            self.stats.lock().record(length, round_trip);
        }
    }

    fn has_room(&self) -> bool {
        self.in_flight.len() < self.flags.depth.into()
            && self.bytes_in_flight < WINDOW_BYTES
            && self.flags.count != Some(self.answered + self.in_flight.len() as u64)
    }
}

/// Waits for the answer to message `number`.
pub fn receive(
    socket: &Socket,
    peer: SocketAddr,
    buffer: &mut [u8],
    number: u64,
    timeout: Duration,
) -> Result<usize> {
    let mut since = None;
    loop {
        match socket.recv_from(buffer) {
            Ok((length, from)) => {
                ensure!(from == peer, "a message came from {from}, which is not the peer");
                return Ok(length);
            }
            Err(error) if !is_transient(&error) => return Err(error.into()),
            Err(_) if since.get_or_insert_with(Instant::now).elapsed() < timeout => {}
            Err(_) => bail!("the echo of message {number} did not come within {timeout:?}"),
        }
    }
}

pub fn compare(number: u64, request: &[u8], echo: &[u8]) -> Result<()> {
    if request == echo {
        return Ok(());
    }
    let (sent, got) = (request.len(), echo.len());
    let fault = match request.iter().zip(echo).position(|(ours, theirs)| ours != theirs) {
        Some(offset) if sent == got => format!("differs at byte {offset} of {sent}"),
        _ => format!("has {got} bytes, not {sent}"),
    };
    bail!(
        "the echo of message {number} {fault}: something was damaged, lost, repeated or reordered"
    )
}
