//! A session's standby links, which carry nothing but probes until one of them takes over.
//!
//! Either end makes a standby the session's link by sending its hello there, and the other follows.
//! They are served apart from that link, so that its traffic never has to look at them.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rds_proto::wire::{Extension, Extensions, Header, Violation, flag};
use rdsd_base::{Decision, FrameSink, LinkError, LinkId, Silence, Task, Timeouts};
use rdsd_session::{Probing, Session, encode_header};

use super::Context;
use super::carrier::REFUSAL_TIME;
use super::roster::Next;
use super::spare::Spare;
use crate::Report;
use crate::runtime::{Plan, ReportKind, RoundTrip};
use crate::tracing::Tap;

/// A hello that has arrived whole takes no more reads than this.
const HELLO_READS: usize = 8;

/// What the standbys need to know of the session's link.
#[derive(Clone, Copy)]
pub(super) struct Present {
    pub id: LinkId,
    pub started_at: Instant,
    pub has_transfer_under_way: bool,
}

struct Standby {
    spare: Spare,
    probing: Probing,
    checksums: bool,
    round_trip: Arc<RoundTrip>,
    /// Whether the conductor has been told that it is ready.
    is_announced: bool,
    /// Set if the peer chose it while we were starting on another.
    is_outrun: bool,
    /// Once the peer has chosen it: until when it waits for a transfer on the present link.
    waits_until: Option<Instant>,
}

/// Takes probes and echoes, and keeps what the peer sends from its hello on.
struct Sink<'a> {
    probing: &'a mut Probing,
    kept: &'a mut dyn FrameSink,
    has_hello: bool,
    now: Instant,
    tap: Option<Tap<'a>>,
}

impl FrameSink for Sink<'_> {
    fn frame(&mut self, header: &Header, payload: &[u8]) -> Result<ControlFlow<()>, Violation> {
        self.has_hello |= header.flags == flag::CONGESTION_MAP;
        if self.has_hello {
            return self.kept.frame(header, payload);
        }
        self.tap.into_iter().for_each(|tap| tap.received(header, payload.into()));
        let is_probing = header.is_ack_only() && self.probing.take(&header.extensions, self.now);
        // A caller that has keys asks for ours first. Our probe tells it that there are none.
        let is_offer = header.is_ack_only() && header.extensions.first() == Some(Extension::Terms);
        if is_probing || is_offer {
            Ok(ControlFlow::Continue(()))
        } else {
            Err(Violation::Handshake)
        }
    }
}

impl Standby {
    fn is_ready(&self) -> bool {
        self.probing.has_answer()
    }

    fn is_chosen_by_peer(&self) -> bool {
        self.spare.has_spoken()
    }

    /// Receives and sends once, and says whether there may be more to do.
    fn exchange(&mut self, session: &Session, context: &Context) -> Result<bool, LinkError> {
        // After the peer's hello it is read only to find out whether the peer has given it up again.
        if self.spare.frames.0.len() > 1 {
            return Ok(false);
        }
        let (has_hello, now) = (self.is_chosen_by_peer(), context.now);
        let tap = Tap::on_link(&context.router, &self.spare.key).map(Tap::of_standby);
        let Self { spare: Spare { link, frames, outbox, .. }, probing, .. } = self;
        let sink = &mut Sink { probing, kept: frames, has_hello, now, tap };
        let arrived = link.receive(sink, &session.counters, now)?;
        if arrived {
            session.note_standby_activity(now);
        }
        if outbox.is_empty() && probing.is_due(true) {
            let extensions = Extensions::of(probing.poll(true, now));
            let header = Header { extensions, ..Header::default() };
            outbox.stage(|out| out.extend(encode_header(&header, self.checksums)));
            tap.into_iter().for_each(|tap| tap.sent(outbox));
        }
        let has_sent = link.transmit(outbox, &session.counters)?;
        Ok(arrived || has_sent && (!outbox.is_empty() || probing.is_due(true)))
    }

    /// Probes every `period`, and fails if an echo takes longer than `patience`.
    fn serve(
        &mut self,
        session: &Session,
        (period, patience): (Duration, Duration),
        context: &Context,
    ) -> Result<Next, LinkError> {
        let now = context.now;
        let probe_at = |probing: &Probing| probing.probed_at() + period;
        if now >= probe_at(&self.probing) {
            self.probing.request_unless_open();
        }
        let mut is_busy = self.exchange(session, context)?;
        // A close may follow a hello, and whatever came just before the link was armed wakes nobody.
        if self.is_chosen_by_peer() && is_busy
            || !is_busy && self.spare.link.arm(!self.spare.outbox.is_empty())?
        {
            is_busy |= self.exchange(session, context)?;
        }
        self.probing.take_round_trip(now).into_iter().for_each(|time| self.round_trip.set(time));
        if self.is_ready() && !std::mem::replace(&mut self.is_announced, true) {
            let ready = ReportKind::StandbyReady { key: session.key, id: self.spare.id };
            context.router.runtime.report(Report(ready));
        }
        // A probe that cannot even be sent is as good as unanswered.
        let give_up_at = self.probing.open_since().unwrap_or(probe_at(&self.probing)) + patience;
        match self.probing.open_since() {
            _ if is_busy => Ok(Next::Poll),
            _ if self.is_chosen_by_peer() => Ok(Next::Rest(None)),
            None if self.spare.outbox.is_empty() => Ok(Next::Rest(Some(probe_at(&self.probing)))),
            _ if now >= give_up_at => Err(Silence::NoEcho.into()),
            _ => Ok(Next::Rest(Some(give_up_at))),
        }
    }
}

/// The standbys of one session, best first.
pub(super) struct Standbys {
    pub session: Arc<Session>,
    links: Vec<Standby>,
    plan: Plan,
    planned_at: Instant,
    /// The start of the present link's last silence, and when a standby first answered in it.
    first_answer: Option<(Instant, Instant)>,
}

impl Standbys {
    pub fn new(session: Arc<Session>, now: Instant) -> Self {
        Self {
            session,
            links: Vec::new(),
            plan: Plan::default(),
            planned_at: now,
            first_answer: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    pub fn add(&mut self, mut spare: Spare, round_trip: Arc<RoundTrip>, context: &Context) {
        let (mut probing, early) = (Probing::new(context.now), std::mem::take(&mut spare.frames));
        let (kept, now) = (&mut spare.frames, context.now);
        let tap = Tap::on_link(&context.router, &spare.key).map(Tap::of_standby);
        let mut sink = Sink { probing: &mut probing, kept, has_hello: false, now, tap };
        let replayed = early.replay(&mut sink);
        let watched = spare.link.watch(context.id, Task::Standbys(self.session.slot));
        if let Err(reason) = replayed.map_err(LinkError::from).and(watched) {
            return spare.hand_back(reason, context);
        }
        let checksums = spare.link.capabilities().checksums_headers;
        self.links.push(Standby {
            spare,
            probing,
            checksums,
            round_trip,
            is_announced: false,
            is_outrun: false,
            waits_until: None,
        });
    }

    pub fn set_plan(&mut self, plan: Plan, now: Instant) {
        let place = |id| plan.ranking.iter().position(|&it| it == id).unwrap_or(usize::MAX);
        self.links.sort_by_key(|standby| place(standby.spare.id));
        (self.plan, self.planned_at) = (plan, now);
    }

    /// Gives up those whose id is `meant`.
    pub fn end(&mut self, meant: impl Fn(LinkId) -> bool, reason: &LinkError, context: &Context) {
        for standby in self.links.extract_if(.., |it| meant(it.spare.id)) {
            standby.spare.hand_back(reason.clone(), context);
        }
    }

    /// Serves each. If one is to take over from the `present` link, takes it out and says why.
    pub fn serve(
        &mut self,
        present: Option<Present>,
        context: &Context,
    ) -> (Next, Option<(Spare, Decision)>) {
        let (now, timeouts) = (context.now, context.router.network.policy().timeouts);
        let is_greeted = self.session.peer().is_some();
        let switch =
            self.plan.switch.filter(|it| is_greeted && present.map(|it| it.id) == Some(it.from));
        // The echo that lets the session move must be a fresh one.
        let due_since = switch.map(|it| it.not_before.max(self.planned_at));
        let mut next = Next::Rest(due_since.filter(|&at| at > now));
        let mut failed = Vec::new();
        for standby in &mut self.links {
            let is_target = switch.is_some_and(|it| it.to == standby.spare.id);
            if let Some(since) = due_since.filter(|&at| is_target && at <= now) {
                standby.probing.request_unless_sent_since(since);
            }
            let pace = pace(standby, (self.plan.leads, is_target), timeouts);
            match standby.serve(&self.session, pace, context) {
                Ok(Next::Rest(due)) => {
                    next = next.sooner(Next::Rest(due.map(|at| context.coalesce(at, timeouts))))
                }
                Ok(Next::Poll) => next = Next::Poll,
                Err(reason) => failed.push((standby.spare.id, reason)),
            }
        }
        failed.iter().for_each(|(id, reason)| self.end(|it| it == *id, reason, context));

        while let Some(index) = self.links.iter().position(Standby::is_chosen_by_peer) {
            // If the two ends have chosen different links, the leader's has a head start.
            let own_turn = present.filter(|_| self.plan.leads && !is_greeted);
            let until = own_turn.map(|it| it.started_at + timeouts.path / 4).filter(|&at| at > now);
            let standby = &mut self.links[index];
            let linked = self.session.linked_incarnation();
            let reason = match until {
                _ if linked.is_some() && linked != standby.spare.key.peer_incarnation() => {
                    Decision::PeerChanged
                }
                _ if standby.is_outrun && is_greeted => Decision::Redundant,
                Some(until) => {
                    standby.is_outrun = true;
                    return (next.sooner(Next::Rest(Some(until))), None);
                }
                None => {
                    let patience = REFUSAL_TIME.min(timeouts.path / 4);
                    let until = *standby.waits_until.get_or_insert(now + patience);
                    if now < until && present.is_some_and(|it| it.has_transfer_under_way) {
                        return (next.sooner(Next::Rest(Some(until))), None);
                    }
                    return (
                        Next::Poll,
                        Some((self.links.remove(index).spare, Decision::PeerMoved)),
                    );
                }
            };
            self.links.remove(index).spare.hand_back(reason.into(), context);
        }
        let is_next = |standby: &Standby| match switch.zip(due_since) {
            Some((switch, since)) => {
                standby.spare.id == switch.to && standby.probing.answered_since(since).is_some()
            }
            None => present.is_none() && self.plan.leads && standby.is_ready(),
        };
        match self.links.iter().position(is_next) {
            Some(index) => (Next::Poll, Some((self.links.remove(index).spare, Decision::Moved))),
            None => (next, None),
        }
    }

    /// The session's link has ended. Takes out the standby that the peer has chosen, or else the
    /// best that answers.
    pub fn take_successor(&mut self, context: &Context) -> Option<Spare> {
        let mut failed = Vec::new();
        for standby in &mut self.links {
            let exchanges = std::iter::repeat_with(|| standby.exchange(&self.session, context));
            let last = exchanges.take(HELLO_READS).find(|moved| !matches!(moved, Ok(true)));
            failed.extend(last.and_then(Result::err).map(|reason| (standby.spare.id, reason)));
        }
        failed.iter().for_each(|(id, reason)| self.end(|it| it == *id, reason, context));
        let chosen = self.links.iter().position(|it| it.is_chosen_by_peer() && !it.is_outrun);
        let index = chosen.or_else(|| self.links.iter().position(Standby::is_ready))?;
        Some(self.links.remove(index).spare)
    }

    /// The session's link has been silent `since` then. Has each standby probed, and says whether the
    /// path is to blame. If the peer had only been slow, it would have answered on both by now.
    pub fn blames_path(&mut self, since: Instant, timeout: Duration, context: &Context) -> bool {
        self.links.iter_mut().for_each(|it| it.probing.request_unless_sent_since(since));
        let answers = self.links.iter().filter_map(|it| it.probing.answered_since(since));
        let known = self.first_answer.filter(|&(silence, _)| silence == since);
        self.first_answer = answers.min().map(|at| known.unwrap_or((since, at)));
        let verdict_at = self.first_answer.map(|(_, at)| (since + timeout).max(at + timeout / 2));
        if verdict_at.is_none_or(|at| context.now < at) {
            return false;
        }
        let is_silent = |it: &mut Standby| {
            it.is_ready() && !it.is_chosen_by_peer() && it.probing.answered_since(since).is_none()
        };
        for standby in self.links.extract_if(.., is_silent) {
            standby.spare.hand_back(Silence::NoAnswer.into(), context);
        }
        true
    }
}

/// How often a standby is probed, and how long an echo may take.
fn pace(
    standby: &Standby,
    (leads, is_target): (bool, bool),
    timeouts: Timeouts,
) -> (Duration, Duration) {
    let patience = timeouts.path.max(timeouts.peer / 3);
    match (is_target, leads) {
        _ if !standby.is_ready() => (timeouts.peer, timeouts.connect),
        // It must stay healthy until the session moves there.
        (true, _) => (timeouts.path / 2, timeouts.path),
        (false, true) => (timeouts.probe_period(), patience),
        // The leader's probes serve both ends.
        (false, false) => (timeouts.probe_period() * 6 / 5, patience),
    }
}
