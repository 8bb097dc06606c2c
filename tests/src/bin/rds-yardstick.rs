//! The workload of `tests/bench/yardstick.c`, through each style of the Rust API.
//!
//! ```text
//! rds-yardstick STYLE serve    LOCAL_IP PEER_IP
//! rds-yardstick STYLE run      LOCAL_IP PEER_IP SECONDS [ONLY_THIS_SIZE]
//! rds-yardstick STYLE sessions LOCAL_IP PEER_IP COUNT
//! ```
//!
//! STYLE is `single`, `batch`, `in-place` or `epoll` (a non-blocking receiver that waits in epoll).

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use rds::{Received, Socket};
use rds_tests::Usage;

const SERVER_PORT: u16 = 4700;
const CLIENT_PORT: u16 = 4701;
const SIZES: [usize; 3] = [64, 4096, 65536];
const BATCH: usize = 64;

const ECHO: u8 = 0;
const STREAM: u8 = 1;
const QUIT: u8 = 2;

enum Style {
    Single,
    Batch,
    InPlace,
    Epoll(Epoll),
}

fn stamp(message: &mut [u8], operation: u8, sequence: u64) {
    message[..8].copy_from_slice(&sequence.to_ne_bytes());
    message[8] = operation;
    message[message.len() - 1] = sequence as u8;
}

/// Checks a message as the yardstick does, and gives its operation.
fn check(message: &[u8], expected: &mut u64) -> u8 {
    assert_eq!(message[..8], expected.to_ne_bytes(), "lost, repeated or reordered message");
    assert_eq!(message[message.len() - 1], *expected as u8, "wrong payload");
    *expected += 1;
    message[8]
}

struct End {
    socket: Socket,
    peer: SocketAddr,
    style: Style,
    buffers: Vec<Vec<u8>>,
    lengths: [Received; BATCH],
    sequence: u64,
}

impl End {
    /// Receives at least one message, and gives the last one's operation.
    fn receive(&mut self) -> rds::Result<u8> {
        let Self { socket, buffers, lengths, sequence, .. } = self;
        match &self.style {
            Style::InPlace => Ok(check(&socket.recv_in_place()?, sequence)),
            Style::Batch => {
                let count = socket.recv_batch(buffers, lengths)?;
                let messages = buffers.iter().zip(&lengths[..count]);
                Ok(messages.fold(STREAM, |_, (bytes, got)| check(&bytes[..got.length], sequence)))
            }
            style => loop {
                match (socket.recv(&mut buffers[0]), style) {
                    (Err(error), Style::Epoll(epoll)) if error.kind() == ErrorKind::WouldBlock => {
                        epoll.wait(&mut [EpollEvent::empty()], EpollTimeout::NONE).expect("epoll");
                    }
                    (length, _) => return Ok(check(&buffers[0][..length?], sequence)),
                }
            },
        }
    }

    fn serve(&mut self) -> rds::Result<()> {
        loop {
            let operation = self.receive()?;
            if operation != STREAM {
                let mut echo = [0; 64];
                stamp(&mut echo, operation, self.sequence - 1);
                self.socket.send_to(&echo, self.peer)?;
            }
            if operation == QUIT {
                return Ok(());
            }
        }
    }

    fn send(&mut self, operation: u8, length: usize) -> rds::Result<()> {
        if let Style::InPlace = self.style {
            let mut message = self.socket.reserve_to(length, self.peer)?;
            stamp(&mut message, operation, self.sequence);
            message.send()?;
        } else {
            stamp(&mut self.buffers[0][..length], operation, self.sequence);
            self.socket.send_to(&self.buffers[0][..length], self.peer)?;
        }
        self.sequence += 1;
        Ok(())
    }

    fn round_trip(&mut self, operation: u8) -> rds::Result<()> {
        self.send(operation, 64)?;
        self.sequence -= 1;
        self.receive().map(drop)
    }

    fn burst(&mut self, length: usize, count: usize) -> rds::Result<()> {
        if !matches!(self.style, Style::Batch) {
            return (0..count).try_for_each(|_| self.send(STREAM, length));
        }
        for buffer in &mut self.buffers[..count] {
            stamp(&mut buffer[..length], STREAM, self.sequence);
            self.sequence += 1;
        }
        let batch: [_; BATCH] = std::array::from_fn(|i| (&self.buffers[i][..length], self.peer));
        let mut sent = 0;
        while sent < count {
            sent += self.socket.send_batch(&batch[sent..count])?;
        }
        Ok(())
    }

    fn time_round_trips(&mut self, time: Duration) -> rds::Result<()> {
        let (start, mut samples) = (Instant::now(), Vec::new());
        while start.elapsed() < time || samples.is_empty() {
            let sent = Instant::now();
            self.round_trip(ECHO)?;
            samples.push(sent.elapsed());
        }
        samples.sort();
        let micros = |percent: usize| samples[samples.len() * percent / 100].as_secs_f64() * 1e6;
        print!("rtt_p50_us={:.1} rtt_p99_us={:.1}", micros(50), micros(99));
        Ok(())
    }

    fn run(&mut self, time: Duration, only_size: Option<usize>) -> rds::Result<()> {
        // The first round trip waits for the link.
        self.round_trip(ECHO)?;
        if only_size.is_none() {
            self.time_round_trips(time)?;
        }
        for size in SIZES.into_iter().filter(|size| only_size.is_none_or(|only| only == *size)) {
            let (start, first) = (Instant::now(), self.sequence);
            while start.elapsed() < time {
                self.burst(size, if size == SIZES[2] { 4 } else { BATCH })?;
            }
            let count = self.sequence - first;
            self.round_trip(ECHO)?;
            print!(" per_s_{size}={:.0}", count as f64 / start.elapsed().as_secs_f64());
        }
        let cpu_ns = Usage::of(std::process::id()).cpu.as_nanos();
        println!(" messages={} cpu_ns={cpu_ns}", self.sequence);
        self.round_trip(QUIT)
    }
}

/// Brings up one session for each of `count` types of service, by a ping.
fn open_sessions(local: IpAddr, peer: IpAddr, count: u8) -> rds::Result<()> {
    (0..count).try_for_each(|tos| {
        let socket = Socket::bind((local, 0))?;
        socket.set_tos(tos)?;
        socket.send_to(&[], (peer, 0))?;
        socket.recv(&mut []).map(drop)
    })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [style, role, local, peer, rest @ ..] = arguments.as_slice() else {
        return Err("usage: rds-yardstick STYLE serve|run|sessions LOCAL_IP PEER_IP ...".into());
    };
    let (local, peer): (IpAddr, IpAddr) = (local.parse()?, peer.parse()?);
    let number = rest.first().map_or("1", String::as_str);
    let (own_port, peer_port) = match role.as_str() {
        "sessions" => return Ok(open_sessions(local, peer, number.parse()?)?),
        "serve" => (SERVER_PORT, CLIENT_PORT),
        _ => (CLIENT_PORT, SERVER_PORT),
    };
    let socket = Socket::bind((local, own_port))?;
    let style = match style.as_str() {
        "batch" => Style::Batch,
        "in-place" => Style::InPlace,
        "epoll" if own_port == SERVER_PORT => {
            let epoll = Epoll::new(EpollCreateFlags::empty())?;
            epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            socket.set_nonblocking(true)?;
            Style::Epoll(epoll)
        }
        _ => Style::Single,
    };
    let (buffers, lengths) = (vec![vec![0; SIZES[2]]; BATCH], [Received::default(); BATCH]);
    let mut end =
        End { socket, peer: (peer, peer_port).into(), style, buffers, lengths, sequence: 0 };
    if own_port == SERVER_PORT {
        return Ok(end.serve()?);
    }
    let only_size = rest.get(1).map(|size| size.parse()).transpose()?;
    Ok(end.run(Duration::from_secs_f64(number.parse()?), only_size)?)
}
