//! A worker's visit to one of its sockets.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use rdsd_remote::Regions;
use rdsd_session::Session;
use rdsd_socket::{Activity, Drained, Share, Socket, Stop};
use rdsd_store::Journal;

use super::forward::{AckPacer, Forwarder};
use super::inquiry::Inquiry;
use super::lending::Lending;
use super::regions::SlowRequest;
use super::requests::Requests;
use super::routes::Routes;
use super::{Router, SessionHost};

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
    slow_request: Option<SlowRequest>,
    inquiry: Inquiry,
    routes: Routes,
    pacer: AckPacer,
    lending: Lending,
    /// The session in whose line it waits for room.
    line: Option<Arc<Session>>,
    /// Once the socket is closed: when to give up its messages.
    linger_until: Option<Instant>,
}

impl Resident {
    /// `sessions` are those that hold messages which the socket sent under an earlier daemon.
    pub fn new(router: &Router, socket: Arc<Socket>, sessions: &[Arc<Session>]) -> Self {
        let (mut routes, regions, pacer, lending): (Routes, _, _, _) = Default::default();
        for session in sessions {
            routes.remember(router, session.key);
            router.contacts.note(socket.endpoint.owner.tenant, session.key);
        }
        Self {
            socket,
            routes,
            regions,
            pacer,
            lending,
            slow_request: None,
            inquiry: Inquiry::default(),
            line: None,
            linger_until: None,
        }
    }

    /// Does a bounded share of whatever the socket needs.
    #[inline]
    pub fn visit(&mut self, router: &Router, journal: &mut Journal, now: Instant) -> Visit {
        if self.socket.receive.is_closed() {
            return self.visit_closed(router, journal, now);
        }
        // The mailbox is looked at first, so that the drain includes every send before the request.
        let request = self.socket.pending_request();
        let is_new = request.is_some() && self.slow_request.is_none() && !self.inquiry.is_open();
        let Drained { activity, ended_throttle, .. } = self.drain(router, journal, now, is_new);
        let Self { socket, routes, regions, slow_request, inquiry, .. } = self;
        let backpressure = &*router.backpressure;
        let mut busy = false;
        if socket.receive.awaits_reader() || is_new {
            busy |= socket.receive.serve_reader(backpressure, journal);
        }
        if let Some(number) = request {
            let mut requests =
                Requests { router, socket, routes, regions, slow_request, inquiry, journal };
            socket.answer(number, |request| requests.carry_out(request, number));
            // An errand or an inquiry wakes the worker when it is done.
            busy |= is_new || slow_request.is_none() && !inquiry.is_open();
        }
        let subscribe = |classes| {
            backpressure
                .congestion
                .await_relief((socket.id().slot(), socket.endpoint.owner.tenant), classes)
        };
        let mut nudge = || socket.receive.nudge(backpressure, journal);
        let user = Some(socket.endpoint.owner.principal());
        let has_eased = |trials_passed: &mut u64| {
            *trials_passed != router.sessions.trials_passed() || !router.sessions.is_full(user)
        };
        if routes.awaits_vacancy.take_if(has_eased).is_some() || ended_throttle {
            socket.reliefs.end_all_waits(&mut nudge);
        }
        busy |= socket.reliefs.settle(socket.endpoint.board(), subscribe, &mut nudge);
        busy |= socket.send.transfers.announce_completions(nudge);
        socket.unplug_if_room();
        Visit::Made(match activity {
            Activity::Behind => Activity::Behind,
            _ if busy => Activity::Busy,
            Activity::Idle if routes.awaits_vacancy.is_some() => Activity::Blocked,
            other => other,
        })
    }

    /// Drains what a closed socket has left in its ring, for as long as it may linger.
    fn visit_closed(&mut self, router: &Router, journal: &mut Journal, now: Instant) -> Visit {
        let renewed = now + router.network.policy().timeouts.linger;
        if self.linger_until.is_none() {
            self.socket.send.seal();
        }
        let Drained { activity, stop, .. } = self.drain(router, journal, now, false);
        // The time does not run while the ring waits for a destination that may be alive.
        let running = self.linger_until.filter(|_| !matches!(stop, Some(Stop::Wait(_))));
        let deadline = *self.linger_until.insert(running.unwrap_or(renewed));
        if activity != Activity::Idle && !self.socket.send.is_drained() {
            if now < deadline {
                return Visit::Made(activity);
            }
            self.socket.send.give_up();
            _ = self.drain(router, journal, now, true);
        }
        self.join_line(router, None);
        // The socket counts against the limits for as long as its errand does, which then wakes it.
        if self.slow_request.as_ref().is_some_and(SlowRequest::is_under_way) {
            return Visit::Made(Activity::Idle);
        }
        // Recovery will no longer find the ring.
        let lender = &self.socket.endpoint.lender;
        if lender.oldest().is_some() {
            self.routes.sessions(router).for_each(|session| session.return_loans(lender));
        }
        if self.socket.send.buffer.logged().messages > 0 {
            let sessions = self.routes.sessions(router);
            sessions.for_each(|session| session.linger(self.socket.id(), deadline));
        }
        Visit::Finished
    }

    /// Notes where the socket waits in line now, and leaves any other line.
    #[inline]
    fn join_line(&mut self, router: &Router, line: Option<Arc<Session>>) {
        if let Some(left) = std::mem::replace(&mut self.line, line)
            && self.line.as_ref().is_none_or(|line| !Arc::ptr_eq(line, &left))
        {
            let waiter = (self.socket.endpoint.owner.principal(), self.socket.id());
            left.leave_line(waiter, &SessionHost::new(router, &left));
        }
    }

    #[inline]
    fn drain(
        &mut self,
        router: &Router,
        journal: &mut Journal,
        now: Instant,
        whole: bool,
    ) -> Drained {
        let share = match (whole, router.intake_closed.load(Relaxed)) {
            (true, _) => Share::Whole,
            (false, false) => Share::Fair,
            (false, true) => Share::Nothing,
        };
        let Self { socket, routes, regions, pacer, lending, .. } = self;
        let mut forwarder =
            Forwarder { router, socket, routes, regions, pacer, lending, now, line: None };
        let drained = socket.send.drain(
            (socket.endpoint.board(), journal),
            share,
            now,
            |drain, journal, first, attached| forwarder.forward(drain, journal, first, attached),
        );
        let line = forwarder.line;
        if drained.wants_acks {
            routes.sessions(router).for_each(|session| session.hasten_ack());
        }
        if drained.recalls_loans {
            routes
                .sessions(router)
                .for_each(|session| session.return_loans(&socket.endpoint.lender));
        }
        self.join_line(router, line);
        drained
    }
}
