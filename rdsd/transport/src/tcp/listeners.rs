//! The listeners on one TCP port.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Interest, Registry, Token};
use rds_proto::{Host, Transport};
use rdsd_base::{Path, Topic};

use super::fault::ListenError;
use super::sockets;
use crate::{Context, Served};

/// The token of every listener.
pub const LISTENERS: Token = Token(usize::MAX - 1);
const ACCEPTS_PER_POLL: usize = 256;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub struct Listeners {
    port: u16,
    listeners: BTreeMap<Host, TcpListener>,
    problems: BTreeMap<Host, ListenError>,
    /// When to accept next, if a listener may have connections waiting.
    pub accept_at: Option<Instant>,
}

impl Listeners {
    pub fn new(port: u16) -> Self {
        Self { port, listeners: BTreeMap::new(), problems: BTreeMap::new(), accept_at: None }
    }

    /// Listens on `candidates` and on no others, and returns those where it does.
    pub fn serve(
        &mut self,
        candidates: &[Host],
        registry: &Registry,
        context: &Context,
    ) -> Vec<Served> {
        self.listeners.retain(|host, _| candidates.contains(host));
        self.problems.retain(|host, _| candidates.contains(host));
        for &host in candidates {
            if self.listeners.contains_key(&host) {
                continue;
            }
            let address = host.with_port(self.port);
            let listen = || -> io::Result<_> {
                let mut listener = sockets::listen(address, &context.settings)?;
                registry.register(&mut listener, LISTENERS, Interest::READABLE)?;
                Ok(listener)
            };
            match listen() {
                Ok(listener) => {
                    self.problems.remove(&host);
                    self.listeners.insert(host, listener);
                }
                Err(error) => {
                    let problem = ListenError { address, error };
                    if !self.problems.contains_key(&host) {
                        context.events.warn(Topic::Device, host, &problem);
                    }
                    self.problems.insert(host, problem);
                }
            }
        }
        self.listeners.keys().map(|&host| (host, None)).collect()
    }

    /// Takes a batch of connections, if that is due.
    pub fn accept(&mut self, now: Instant, context: &Context) -> Vec<(Path, TcpStream)> {
        let mut accepted = Vec::new();
        if self.accept_at.take_if(|at| *at <= now).is_none() {
            return accepted;
        }
        for (&local, listener) in &self.listeners {
            loop {
                match listener.accept() {
                    Ok((stream, remote)) => {
                        let path = Path { local, remote: remote.into(), transport: Transport::Tcp };
                        accepted.push((path, stream));
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) => {
                        let text = format_args!("cannot accept a TCP connection: {error}");
                        context.events.warn(Topic::Link, local, text);
                        self.accept_at = Some(now + ACCEPT_RETRY);
                        break;
                    }
                }
                if accepted.len() >= ACCEPTS_PER_POLL {
                    self.accept_at = Some(now);
                    break;
                }
            }
        }
        accepted
    }

    /// Why listeners are missing.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.problems.values().map(ToString::to_string)
    }
}
