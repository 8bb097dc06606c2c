//! The link that carries a session just now.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rds_proto::counters::Counters;
use rdsd_base::{
    Decision, FrameSink, Frames, Link, LinkError, LinkId, LinkKey, Outbox, Silence, Task,
};
use rdsd_session::Session;

use super::Context;
use super::contender::{Contender, Standing};
use super::roster::Next;
use super::spare::Spare;
use super::standbys::Present;
use crate::Report;
use crate::router::SessionHost;
use crate::runtime::ReportKind;
use crate::tracing::Tap;

/// How long a link is quiet before it gives back its buffers.
const SHRINK_AFTER: Duration = Duration::from_secs(1);
/// How often a link that never rests looks at its deadlines.
const CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// How long a kernel gets to close its side of a link that we have half closed.
const CLOSING_TIME: Duration = Duration::from_millis(500);
/// A peer that refuses a transfer also disconnects and moves to a standby, and Soft-RoCE can report
/// those first. So a transfer gets this long to end, or its program would be told that it was dropped.
pub(super) const REFUSAL_TIME: Duration = Duration::from_millis(20);
/// What has been posted to a queue pair cannot be taken back. If it holds up a client's ring and
/// makes no progress for this long, the link is reset.
const RECALL_TIMEOUT: Duration = Duration::from_millis(200);
/// Bounds the reading of what a link still holds, before it is given up.
const LAST_READS: usize = 1024;
/// A silent link is doubted after this part of `timeouts.path`, and again after each further one.
const DOUBTS_PER_TIMEOUT: u32 = 8;

/// A link, with the session that it carries.
pub(super) struct Carrier {
    pub session: Arc<Session>,
    pub id: LinkId,
    pub key: LinkKey,
    link: Box<dyn Link>,
    pub outbox: Outbox,
    started_at: Instant,
    /// When it last carried or acknowledged a message, unless it has shrunk since.
    busy_at: Option<Instant>,
    /// Whether other threads have been told that it is being polled.
    polled: bool,
    check_at: Instant,
    /// Once it has stopped sending: when to stop reading, and why the link is ending.
    closing: Option<(Instant, LinkError)>,
    pub contender: Option<Contender>,
    /// While it holds a recalled loan: how far it has got, and since when.
    recall: Option<(u64, Instant)>,
    has_standbys: bool,
    /// The start of the last silence in which the peer was asked to speak.
    probed_for: Option<Instant>,
    /// Set when the standbys are to be asked about a silence that began then.
    pub doubted_since: Option<Instant>,
}

impl Carrier {
    /// Gives a session that has no link this one, and sends its hello. After an error it must be ended.
    pub fn start(
        session: Arc<Session>,
        spare: Spare,
        context: &mut Context,
    ) -> (Self, Result<(), LinkError>) {
        let Spare { id, key, mut link, frames: Frames(early), outbox } = spare;
        session.link_up(key.capabilities(&*link), context.now);
        let watched = link.watch(context.id, Task::Link(session.slot));
        let mut carrier = Self {
            session,
            id,
            key,
            link,
            outbox,
            started_at: context.now,
            busy_at: None,
            polled: false,
            check_at: context.now,
            closing: None,
            contender: None,
            recall: None,
            has_standbys: false,
            probed_for: None,
            doubted_since: None,
        };
        let replay = |_: &mut dyn Link, sink: &mut dyn FrameSink, _: &Counters| {
            for (header, payload) in &early {
                if sink.frame(header, payload)?.is_break() {
                    return Err(Decision::Resend.into());
                }
            }
            Ok(false)
        };
        let started = watched
            .and_then(|()| carrier.receive_by(context, replay))
            .and_then(|_| carrier.transmit(context).map(drop));
        (carrier, started)
    }

    /// Says whether that is a change.
    pub fn set_has_standbys(&mut self, has_standbys: bool) -> bool {
        let has_changed = std::mem::replace(&mut self.has_standbys, has_standbys) != has_standbys;
        if has_changed {
            self.session.set_has_standbys(has_standbys);
        }
        has_changed
    }

    pub fn as_present(&self) -> Present {
        let has_transfer_under_way = self.link.has_transfer_under_way();
        Present { id: self.id, started_at: self.started_at, has_transfer_under_way }
    }

    fn transmit(&mut self, context: &mut Context) -> Result<bool, LinkError> {
        if self.session.take_recall() {
            self.outbox.return_recalled_loans();
        }
        if self.closing.is_some() {
            return Ok(false);
        }
        let Context { router, journal, now, .. } = context;
        let host = SessionHost::new(router, &self.session);
        if self.outbox.is_empty() {
            if self.session.fill(&host, journal, &mut self.outbox, *now) {
                self.busy_at = Some(*now);
            }
            if let Some(tap) = Tap::on_link(router, &self.key) {
                tap.sent(&self.outbox);
            }
        }
        let waiting_bytes = self.outbox.len();
        let moved = self.link.transmit(&mut self.outbox, &self.session.counters);
        context.carried_bytes += (waiting_bytes - self.outbox.len()) as u64;
        self.collect_transfers(context);
        moved
    }

    #[inline]
    fn collect_transfers(&mut self, context: &mut Context) {
        let count = self.link.take_transferred();
        if count > 0 {
            let host = SessionHost::new(&context.router, &self.session);
            self.session.transfers_succeeded(count, &host, &mut context.journal);
            self.busy_at = Some(context.now);
        }
    }

    fn receive(&mut self, context: &mut Context) -> Result<bool, LinkError> {
        let now = context.now;
        self.receive_by(context, |link, sink, counters| link.receive(sink, counters, now))
    }

    /// Gives the session the frames that `read` finds.
    #[inline]
    fn receive_by(
        &mut self,
        context: &mut Context,
        read: impl FnOnce(&mut dyn Link, &mut dyn FrameSink, &Counters) -> Result<bool, LinkError>,
    ) -> Result<bool, LinkError> {
        let Context { router, journal, now, carried_bytes, .. } = context;
        let host = SessionHost::new(router, &self.session);
        let mut inbound = self.session.inbound(&host, journal, *now);
        let mut tapped;
        let sink: &mut dyn FrameSink = match Tap::on_link(router, &self.key) {
            Some(tap) => {
                tapped = tap.before(&mut inbound);
                &mut tapped
            }
            None => &mut inbound,
        };
        let arrived = read(&mut *self.link, sink, &self.session.counters);
        let outcome = inbound.finish(matches!(arrived, Ok(true)));
        if outcome.traffic {
            self.busy_at = Some(*now);
        }
        *carried_bytes += outcome.received.real_bytes();
        if let Some(peer) = outcome.greeted_by {
            // The conductor may hear of it only after a program has had an answer and turned to
            // its next peer. Until then the limit on sessions would take this peer for dead.
            router.sessions.set_linked(&self.session, true);
            let greeted = ReportKind::Greeted { key: self.session.key, id: self.id, peer };
            router.runtime.report(Report(greeted));
        }
        if outcome.has_new_paths {
            router.runtime.report(Report(ReportKind::PathsTold(self.session.key)));
        }
        arrived
    }

    /// Sends and receives once.
    #[inline]
    pub fn serve(&mut self, context: &mut Context) -> Result<Next, LinkError> {
        if !std::mem::replace(&mut self.polled, true) {
            self.session.waker.set_polled(true);
        }
        let did_work = if self.busy_at.is_some() {
            self.transmit(context)? | self.receive(context)?
        } else {
            // The peer's heartbeat may make ours needless, and sending one is no reason to look again.
            let has_received = self.receive(context)?;
            let has_sent = self.transmit(context)?;
            has_received || has_sent && (self.busy_at.is_some() || !self.outbox.is_empty())
        };
        if did_work || self.busy_at.is_some_and(|at| context.now - at < context.poll_for) {
            if context.now >= self.check_at {
                self.check_at = context.now + CHECK_INTERVAL;
                self.read_greeting(context)?;
                self.check(context)?;
            }
            return Ok(Next::Poll);
        }
        if self.busy_at.take_if(|busy_at| context.now - *busy_at >= SHRINK_AFTER).is_some() {
            self.outbox.shrink();
            if self.link.shrink() || self.session.round_trip().is_none() {
                self.session.draw_frame_from_kernel(&mut context.journal);
            }
        }
        self.polled = false;
        self.session.waker.set_polled(false);
        let backlogged = !self.outbox.is_empty();
        let may_miss_frame = self.link.arm(backlogged)?;
        // Whatever came just before the link was armed will wake nobody, so look once more.
        if self.transmit(context)? | (may_miss_frame && self.receive(context)?)
            || backlogged == self.outbox.is_empty()
        {
            return Ok(Next::Poll);
        }
        let due = self.check(context)?;
        Ok(Next::Rest(match self.busy_at {
            Some(busy_at) => due.into_iter().chain([busy_at + SHRINK_AFTER]).min(),
            None => due.map(|at| context.coalesce(at, context.router.network.policy().timeouts)),
        }))
    }

    /// A greeting can take several reads. It is not late if it came while the daemon was stopped.
    fn read_greeting(&mut self, context: &mut Context) -> Result<(), LinkError> {
        for _ in 0..LAST_READS {
            if self.session.peer().is_some() || !self.receive(context)? {
                break;
            }
        }
        Ok(())
    }

    /// Fails if the link's time is up, and otherwise says when to look again.
    fn check(&mut self, context: &Context) -> Result<Option<Instant>, LinkError> {
        match self.closing {
            Some((deadline, _)) if context.now < deadline => Ok(Some(deadline)),
            Some(_) => Err(Silence::NoClose.into()),
            None => {
                let host = SessionHost::new(&context.router, &self.session);
                let due = self.session.check_link(&host, !self.outbox.is_empty(), context.now)?;
                let (contender, recall) =
                    (self.check_contender(context)?, self.check_recall(context.now)?);
                Ok([due, contender, recall, self.check_path(context)].into_iter().flatten().min())
            }
        }
    }

    fn check_recall(&mut self, now: Instant) -> Result<Option<Instant>, Silence> {
        self.recall = self.link.progress_on_recalled_loan().map(|progress| {
            self.recall.filter(|&(known, _)| known == progress).unwrap_or((progress, now))
        });
        match self.recall.map(|(_, since)| since + RECALL_TIMEOUT) {
            Some(deadline) if now >= deadline => Err(Silence::NoCompletion),
            deadline => Ok(deadline),
        }
    }

    fn check_contender(&mut self, context: &Context) -> Result<Option<Instant>, Decision> {
        let present = (&*self.session, &self.key);
        match self.contender.as_mut().map(|contender| contender.serve(present, context)) {
            Some(Ok(Standing::Waits(until))) => return Ok(Some(until)),
            Some(Ok(Standing::Wins(reason))) => return Err(reason),
            Some(Err(reason)) => self.dismiss_contender(reason, context),
            None => {}
        }
        Ok(None)
    }

    /// Watches for the silence of the path, and says when to look again. The peer is asked to speak
    /// once an ack is overdue, and the standbys are asked if that brings nothing.
    fn check_path(&mut self, context: &Context) -> Option<Instant> {
        let since = self.has_standbys.then(|| self.session.silent_since(context.now)).flatten()?;
        let step = context.router.network.policy().timeouts.path / DOUBTS_PER_TIMEOUT;
        let (probe_at, doubt_at) = (since + step * 2 / 3, since + step);
        if context.now < probe_at {
            return Some(probe_at);
        }
        if self.probed_for.replace(since) != Some(since) {
            self.session.probe();
        }
        if context.now < doubt_at {
            return Some(doubt_at);
        }
        self.doubted_since = Some(since);
        Some(context.now + step)
    }

    pub fn dismiss_contender(&mut self, reason: LinkError, context: &Context) {
        if let Some(contender) = self.contender.take() {
            contender.dismiss(&self.session, reason, context);
        }
    }

    /// Stops sending if the link must still be read for a while, and says whether it must.
    pub fn half_close(&mut self, reason: &LinkError, now: Instant) -> bool {
        let must_be_drained = self.session.peer_may_never_resend() && self.key.call.is_none();
        let patience = if must_be_drained && self.link.half_close() {
            CLOSING_TIME
        } else if reason.may_be_peers_close() && self.link.has_transfer_under_way() {
            REFUSAL_TIME
        } else {
            return false;
        };
        self.closing.get_or_insert((now + patience, reason.clone()));
        true
    }

    /// Takes the link from its session, and says why it has really ended. It must have no contender.
    pub fn end(mut self, reason: LinkError, context: &mut Context) -> (Spare, LinkError) {
        if !matches!(reason, LinkError::Violation(_)) && self.session.peer_may_never_resend() {
            let _ = (0..LAST_READS).all(|_| matches!(self.receive(context), Ok(true)));
        }
        if matches!(reason, LinkError::Silence(_)) && !self.session.peer_may_never_resend() {
            self.link.discard_unsent();
        }
        let refused = self.link.stop_transfers();
        self.collect_transfers(context);
        let Self { session, id, key, link, closing, outbox, .. } = self;
        drop(outbox);
        session.waker.set_polled(true);
        let host = SessionHost::new(&context.router, &session);
        let refusal = session.link_down(refused, &host, context.now).map(LinkError::from);
        // That the peer has moved explains its close.
        let has_moved = matches!(reason, LinkError::Decision(Decision::PeerMoved));
        let first_reason = closing.filter(|_| !has_moved).map(|(_, reason)| reason);
        (Spare::new(id, key, link), refusal.or(first_reason).unwrap_or(reason))
    }
}
