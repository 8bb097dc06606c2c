//! A worker's visit to one of its sockets.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rdsd_remote::Regions;
use rdsd_session::Session;
use rdsd_socket::{Activity, Share, Socket};
use rdsd_store::Journal;

use super::Router;
use super::forward::{AckPacer, Forwarder};
use super::requests::Requests;
use super::routes::Routes;

/// What came of a visit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Visit {
    /// The socket lives on.
    Made(Activity),
    /// It is closed, and nothing more will be taken from its ring.
    Finished,
}

/// A socket, with what only its worker uses and so needs no lock.
pub(crate) struct Resident {
    pub socket: Arc<Socket>,
    pub regions: Regions,
    routes: Routes,
    pacer: AckPacer,
    /// Once the socket is closed: when to give up its messages.
    linger_until: Option<Instant>,
}

impl Resident {
    /// `sessions` are those that hold messages which the socket sent under an earlier daemon.
    pub fn new(socket: Arc<Socket>, sessions: &[Arc<Session>]) -> Self {
        let (mut routes, regions, pacer): (Routes, _, _) = Default::default();
        sessions.iter().for_each(|session| routes.remember(session));
        Self { socket, routes, regions, pacer, linger_until: None }
    }

    /// Does a bounded share of whatever the socket needs.
    #[inline]
    pub fn visit(&mut self, router: &Router, journal: &mut Journal, now: Instant) -> Visit {
        if self.socket.receive.is_closed() {
            return self.visit_closed(router, journal, now);
        }
        // The mailbox is looked at first, so that the drain includes every send before the request.
        let request = self.socket.pending_request();
        let activity = self.drain(router, journal, now, request.is_some());
        let Self { socket, routes, regions, .. } = self;
        let backpressure = &*router.backpressure;
        let mut busy = request.is_some();
        if socket.receive.awaits_reader() || request.is_some() {
            busy |= socket.receive.serve_reader(backpressure, journal);
        }
        if let Some(number) = request {
            let mut requests = Requests { router, socket, routes, regions, journal };
            socket.answer(number, |request| requests.carry_out(request, number));
        }
        let subscribe = || backpressure.congestion.await_relief(socket.id().slot());
        let mut nudge = || socket.receive.nudge(backpressure, journal);
        busy |= socket.reliefs.settle(backpressure.board(), subscribe, &mut nudge);
        busy |= socket.send.transfers.announce_completions(nudge);
        socket.unplug_if_room();
        Visit::Made(if busy && activity != Activity::Behind { Activity::Busy } else { activity })
    }

    /// Drains what a closed socket has left in its ring, for as long as it may linger.
    fn visit_closed(&mut self, router: &Router, journal: &mut Journal, now: Instant) -> Visit {
        let deadline = *self.linger_until.get_or_insert_with(|| {
            self.socket.send.seal();
            now + router.network.policy().timeouts.linger
        });
        let activity = self.drain(router, journal, now, false);
        if activity != Activity::Idle && !self.socket.send.is_drained() && now < deadline {
            return Visit::Made(activity);
        }
        if self.socket.send.buffer.logged().messages > 0 {
            self.routes.sessions().for_each(|session| session.linger(self.socket.id(), deadline));
        }
        Visit::Finished
    }

    #[inline]
    fn drain(
        &mut self,
        router: &Router,
        journal: &mut Journal,
        now: Instant,
        whole: bool,
    ) -> Activity {
        let share = match (whole, router.intake_closed.load(Relaxed)) {
            (true, _) => Share::Whole,
            (false, false) => Share::Fair,
            (false, true) => Share::Nothing,
        };
        let Self { socket, routes, regions, pacer, .. } = self;
        let mut forwarder = Forwarder { router, socket, routes, regions, pacer, now };
        let drained = socket.send.drain(
            (router.backpressure.board(), journal),
            share,
            now,
            |drain, journal, first, attached| forwarder.forward(drain, journal, first, attached),
        );
        if drained.wants_acks {
            routes.sessions().for_each(|session| session.hasten_ack());
        }
        drained.activity
    }
}
