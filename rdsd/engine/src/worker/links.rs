//! The links that a worker drives.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rds_proto::counters::Counters;
use rdsd_base::{Decision, FrameSink, Frames, Link, LinkError, LinkId, Outbox, Peer, Silence};
use rdsd_session::Session;
use rdsd_store::SessionSlot;

use super::Context;
use super::contender::{Contender, Standing};
use super::roster::{Next, Roster};
use crate::Report;
use crate::router::SessionHost;
use crate::runtime::ReportKind;

/// How long a link is quiet before it gives back its buffers.
const SHRINK_AFTER: Duration = Duration::from_secs(1);
/// How often a link that never rests looks at its deadlines.
const CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// How long a kernel gets to close its side of a link that we have half closed.
const CLOSING_TIME: Duration = Duration::from_millis(500);
/// What has been posted to a queue pair cannot be taken back. If it holds up a client's ring and
/// makes no progress for this long, the link is reset.
const RECALL_TIMEOUT: Duration = Duration::from_millis(200);
/// Bounds the reading of what a dead link still holds.
const LAST_READS: usize = 1024;

/// A link, with the session that it carries.
struct Entry {
    session: Arc<Session>,
    id: LinkId,
    link: Box<dyn Link>,
    outbox: Outbox,
    /// When it last carried or acknowledged a message, unless it has shrunk since.
    busy_at: Option<Instant>,
    /// Whether other threads have been told that it is being polled.
    polled: bool,
    check_at: Instant,
    /// Once it is half closed: when to stop reading, and why the link is ending.
    closing: Option<(Instant, LinkError)>,
    contender: Option<Contender>,
    /// While it holds a recalled loan: how far it has got, and since when.
    recall: Option<(u64, Instant)>,
}

/// Passes a link that is out of use to the conductor.
fn hand_back(
    session: &Session,
    (id, link): (LinkId, Box<dyn Link>),
    reason: LinkError,
    context: &Context,
) {
    let ended = ReportKind::LinkEnded { key: session.key, id, link, reason };
    context.router.runtime.report(Report(ended));
}

impl Entry {
    fn transmit(&mut self, context: &mut Context) -> Result<bool, LinkError> {
        if self.session.take_recall() {
            self.outbox.return_recalled_loans();
        }
        if self.closing.is_some() {
            return Ok(false);
        }
        let Context { router, journal, now, .. } = context;
        let host = SessionHost::new(router, &self.session);
        if self.outbox.is_empty() && self.session.fill(&host, journal, &mut self.outbox, *now) {
            self.busy_at = Some(*now);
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
        let arrived = read(&mut *self.link, &mut inbound, &self.session.counters);
        let outcome = inbound.finish(matches!(arrived, Ok(true)));
        if outcome.traffic {
            self.busy_at = Some(*now);
        }
        *carried_bytes += outcome.received.real_bytes();
        if let Some(peer) = outcome.greeted_by {
            let greeted = ReportKind::Greeted { key: self.session.key, id: self.id, peer };
            router.runtime.report(Report(greeted));
        }
        arrived
    }

    /// Sends and receives once.
    fn serve(&mut self, context: &mut Context) -> Result<Next, LinkError> {
        if !std::mem::replace(&mut self.polled, true) {
            self.session.waker.set_polled(true);
        }
        let did_work = self.transmit(context)? | self.receive(context)?;
        if did_work || self.busy_at.is_some_and(|at| context.now - at < context.poll_for) {
            if context.now >= self.check_at {
                self.check_at = context.now + CHECK_INTERVAL;
                self.check(context)?;
            }
            return Ok(Next::Poll);
        }
        if self.busy_at.take_if(|busy_at| context.now - *busy_at >= SHRINK_AFTER).is_some() {
            self.outbox.shrink();
            if self.link.shrink() {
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
        let shrink_at = self.busy_at.map(|busy_at| busy_at + SHRINK_AFTER);
        Ok(Next::Rest([self.check(context)?, shrink_at].into_iter().flatten().min()))
    }

    /// Fails if the link's time is up, and otherwise says when to look again.
    fn check(&mut self, context: &Context) -> Result<Option<Instant>, LinkError> {
        match self.closing {
            Some((deadline, _)) if context.now < deadline => Ok(Some(deadline)),
            Some(_) => Err(Silence::NoClose.into()),
            None => {
                let host = SessionHost::new(&context.router, &self.session);
                let due = self.session.check_link(&host, !self.outbox.is_empty(), context.now)?;
                Ok([due, self.check_contender(context)?, self.check_recall(context.now)?]
                    .into_iter()
                    .flatten()
                    .min())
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
        match self.contender.as_mut().map(|contender| contender.serve(&self.session, context)) {
            Some(Ok(Standing::Waits(until))) => return Ok(Some(until)),
            Some(Ok(Standing::Wins)) => return Err(Decision::Replaced),
            Some(Err(reason)) => self.dismiss_contender(reason, context),
            None => {}
        }
        Ok(None)
    }

    fn dismiss_contender(&mut self, reason: LinkError, context: &Context) {
        if let Some(contender) = self.contender.take() {
            let reason = if contender.is_refused() { Decision::Rival.into() } else { reason };
            hand_back(&self.session, (contender.id, contender.link), reason, context);
        }
    }

    /// Takes the link from its session, and passes it to the conductor. Returns the next in line.
    fn end(mut self, reason: LinkError, context: &mut Context) -> Option<Contender> {
        if self.contender.as_ref().is_some_and(Contender::is_refused) {
            self.dismiss_contender(Decision::Rival.into(), context);
        }
        if !matches!(reason, LinkError::Violation(_)) && self.session.peer_may_never_resend() {
            let _ = (0..LAST_READS).all(|_| matches!(self.receive(context), Ok(true)));
        }
        let refused = self.link.stop_transfers();
        self.collect_transfers(context);
        let Self { session, id, mut link, closing, contender, outbox, .. } = self;
        drop(outbox);
        link.unwatch(context.id);
        session.waker.set_polled(true);
        let host = SessionHost::new(&context.router, &session);
        let refusal = session.link_down(refused, &host, context.now).map(LinkError::from);
        let reason = refusal.or(closing.map(|(_, chosen)| chosen)).unwrap_or(reason);
        hand_back(&session, (id, link), reason, context);
        contender
    }
}

#[derive(Default)]
pub(super) struct Links {
    roster: Roster<SessionSlot, Entry>,
    failed: Vec<(SessionSlot, LinkError)>,
}

impl Links {
    pub fn is_empty(&self) -> bool {
        self.roster.slots().next().is_none()
    }

    #[inline]
    pub fn any_active(&self) -> bool {
        self.roster.any_active()
    }

    pub fn active_count(&self) -> usize {
        self.roster.active_count()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.roster.next_deadline()
    }

    pub fn activate(&mut self, slot: SessionSlot) {
        self.roster.activate(slot);
    }

    pub fn attach(
        &mut self,
        session: Arc<Session>,
        id: LinkId,
        link: Box<dyn Link>,
        context: &mut Context,
    ) {
        let (slot, contender) = (session.slot, Contender::new(id, link, context.now));
        let Some(present) = self.roster.get_mut(slot) else {
            return self.start(session, contender, context);
        };
        present.dismiss_contender(Decision::Replaced.into(), context);
        present.contender = Some(contender);
        match session.peer() {
            Some(Peer::Rdsd { .. }) => self.roster.activate(slot),
            _ => self.end(slot, Decision::Replaced.into(), context),
        }
    }

    /// Gives a session that has no link this one.
    fn start(&mut self, session: Arc<Session>, contender: Contender, context: &mut Context) {
        let (slot, Contender { id, mut link, frames: Frames(early), .. }) =
            (session.slot, contender);
        session.link_up(link.capabilities(), context.now);
        let watched = link.watch(context.id, slot);
        let mut entry = Entry {
            session,
            id,
            link,
            outbox: Outbox::default(),
            busy_at: None,
            polled: false,
            check_at: context.now,
            closing: None,
            contender: None,
            recall: None,
        };
        let replay = |_: &mut dyn Link, sink: &mut dyn FrameSink, _: &Counters| {
            for (header, payload) in &early {
                if sink.frame(header, payload)?.is_break() {
                    return Err(Decision::Resend.into());
                }
            }
            Ok(false)
        };
        match watched.and_then(|()| entry.receive_by(context, replay)) {
            Ok(_) => self.roster.insert(slot, entry),
            Err(reason) => _ = entry.end(reason, context),
        }
    }

    pub fn detach(
        &mut self,
        slot: SessionSlot,
        id: LinkId,
        reason: LinkError,
        context: &mut Context,
    ) {
        match self.roster.get_mut(slot) {
            Some(entry) if entry.id == id => self.close(slot, reason, context),
            Some(entry) if entry.contender.as_ref().is_some_and(|it| it.id == id) => {
                entry.dismiss_contender(reason, context);
            }
            _ => {}
        }
    }

    pub fn detach_all(&mut self, context: &mut Context) {
        for slot in self.roster.slots().collect::<Vec<_>>() {
            if let Some(entry) = self.roster.get_mut(slot) {
                entry.dismiss_contender(Decision::Stopping.into(), context);
            }
            self.close(slot, Decision::Stopping.into(), context);
        }
    }

    /// Ends a link by our own choice. If the peer never resends, the link is first read to its end,
    /// because the peer has already forgotten whatever that still holds.
    fn close(&mut self, slot: SessionSlot, reason: LinkError, context: &mut Context) {
        let Some(entry) = self.roster.get_mut(slot) else { return };
        if entry.session.peer_may_never_resend() && entry.link.half_close() {
            entry.closing.get_or_insert((context.now + CLOSING_TIME, reason));
            self.roster.activate(slot);
        } else {
            self.end(slot, reason, context);
        }
    }

    fn end(&mut self, slot: SessionSlot, reason: LinkError, context: &mut Context) {
        let Some(entry) = self.roster.remove(slot) else { return };
        let session = Arc::clone(&entry.session);
        if let Some(contender) = entry.end(reason, context) {
            self.start(session, contender, context);
        }
    }

    /// Serves the active links.
    pub fn serve(&mut self, context: &mut Context) {
        self.roster.serve(context.now, |slot, entry| {
            entry.serve(context).unwrap_or_else(|reason| {
                self.failed.push((slot, reason));
                Next::Poll
            })
        });
        while let Some((slot, reason)) = self.failed.pop() {
            self.end(slot, reason, context);
        }
    }
}
