//! The sockets that a worker is home to.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::Interest;
use mio::event::Event;
use mio::unix::SourceFd;

use super::roster::{Next, Roster};
use super::{Context, Report, Source};
use crate::socket::{Socket, SocketId, Visit};

/// A socket that is held up is tried again after as long as it has been so, within these bounds.
const SHORTEST_RETRY: Duration = Duration::from_millis(1);
const LONGEST_RETRY: Duration = Duration::from_millis(100);

struct Homed {
    socket: Arc<Socket>,
    attended: bool,
    busy_at: Instant,
}

#[derive(Default)]
pub(super) struct Sockets {
    roster: Roster<Homed>,
    /// Those whose connection has packets to read.
    readable: Vec<usize>,
    finished: Vec<usize>,
}

impl Sockets {
    pub fn any_active(&self) -> bool {
        self.roster.any_active() || !self.readable.is_empty()
    }

    /// If just one socket is active, where its client last ran.
    pub fn sole_client_cpu(&self) -> Option<usize> {
        self.roster.sole_active()?.socket.client_cpu()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.roster.next_deadline()
    }

    pub fn adopt(&mut self, socket: Arc<Socket>, context: &mut Context) {
        let homed = Homed { socket: Arc::clone(&socket), attended: false, busy_at: context.now };
        let token = Source::Socket.token(self.roster.insert(socket.id.slot(), homed));
        let watched = socket.connection().is_some_and(|connection| {
            let source = &mut SourceFd(&connection.as_raw_fd());
            let result = context.registry.register(source, token, Interest::READABLE);
            result.inspect_err(|error| tracing::error!("cannot watch {socket}: {error}")).is_ok()
        });
        if !watched || socket.is_closed() {
            socket.close(&context.shared, &mut context.journal);
        }
    }

    pub fn visit(&mut self, id: SocketId) {
        if let Some(index) = self.roster.index_of(id.slot()) {
            self.roster.activate(index);
        }
    }

    pub fn handle_event(&mut self, index: usize, event: &Event, context: &mut Context) {
        let Some(homed) = self.roster.get_mut(index) else { return };
        if !(event.is_read_closed() || event.is_error()) {
            if !self.readable.contains(&index) {
                self.readable.push(index);
            }
        } else if !homed.socket.is_closed() {
            homed.socket.close(&context.shared, &mut context.journal);
        }
        self.roster.activate(index);
    }

    /// Visits the active sockets, and says whether any moved messages and has more.
    pub fn serve(&mut self, context: &mut Context) -> bool {
        let Context { shared, journal, registry, now, poll_for } = context;
        let mut behind = false;
        self.roster.serve(*now, |index, homed| {
            let socket = &homed.socket;
            let quiet_for = *now - homed.busy_at;
            // A socket on its way to rest gets one more visit, after clients start ringing.
            let leaving = homed.attended && quiet_for >= *poll_for;
            if leaving {
                socket.leave();
            } else if !homed.attended {
                socket.attend();
            }
            homed.attended = !leaving;
            match socket.visit(shared, journal, *now) {
                Visit::Busy => homed.busy_at = *now,
                Visit::Behind => (behind, homed.busy_at) = (true, *now),
                Visit::Finished => self.finished.push(index),
                Visit::Idle if leaving => return Next::Rest(None),
                Visit::HeldUp if leaving => {
                    return Next::Rest(Some(*now + quiet_for.clamp(SHORTEST_RETRY, LONGEST_RETRY)));
                }
                Visit::Idle | Visit::HeldUp => {}
            }
            Next::Poll
        });
        for index in self.finished.drain(..) {
            let socket = self.roster.remove(index).socket;
            if let Some(connection) = socket.connection() {
                // The store's copy would keep it in the epoll set after we close ours.
                let _ = registry.deregister(&mut SourceFd(&connection.as_raw_fd()));
            }
            shared.conductor.post(Report::SocketFinished(socket));
        }
        behind
    }

    pub fn read_connections(&mut self, context: &Context) {
        self.readable.retain(|&index| {
            let homed = self.roster.get_mut(index);
            homed.is_some_and(|homed| homed.socket.read_connection(&context.shared))
        });
    }
}
