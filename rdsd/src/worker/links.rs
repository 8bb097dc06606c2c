//! The links that a worker drives.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::roster::{Next, Roster};
use super::{Context, Report, Source};
use crate::link::{Link, LinkError, LinkId};
use crate::outbox::Outbox;
use crate::session::{Inbound, Session};

/// How long a link is quiet before it gives back its buffers.
const SHRINK_AFTER: Duration = Duration::from_secs(1);
/// How often a busy link looks at its deadlines, and a blocked one whether there is room.
const CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// How long a kernel gets to close its side of a link that we have half closed.
const CLOSING_TIME: Duration = Duration::from_millis(500);
/// Bounds the reading of what a dead connection still holds.
const LAST_READS: usize = 1024;

struct Driven {
    session: Arc<Session>,
    id: LinkId,
    link: Box<dyn Link>,
    outbox: Outbox,
    /// When it last carried or acknowledged a message, unless it has shrunk since.
    busy_at: Option<Instant>,
    attended: bool,
    check_at: Instant,
    /// Once half closed: when to stop reading, and why the link is ending.
    closing: Option<(Instant, LinkError)>,
}

impl Driven {
    fn transmit(&mut self, context: &mut Context) -> Result<bool, LinkError> {
        if self.closing.is_some() {
            return Ok(false);
        }
        let Context { shared, journal, now, .. } = context;
        if self.outbox.is_empty() && self.session.fill(shared, journal, &mut self.outbox, *now) {
            self.busy_at = Some(*now);
        }
        let moved = self.link.transmit(&mut self.outbox, &self.session.counters);
        self.collect_transfers(context);
        moved
    }

    #[inline]
    fn collect_transfers(&mut self, context: &mut Context) {
        let count = self.link.take_transferred();
        if count > 0 {
            self.session.transfers_succeeded(count, &context.shared, &mut context.journal);
            self.busy_at = Some(context.now);
        }
    }

    fn receive(&mut self, context: &mut Context) -> Result<bool, LinkError> {
        let Context { shared, journal, now, .. } = context;
        let mut inbound = Inbound::new(&self.session, shared, journal, *now);
        let arrived = self.link.receive(&mut inbound, &self.session.counters);
        let outcome = inbound.finish(matches!(arrived, Ok(true)));
        if outcome.traffic {
            self.busy_at = Some(*now);
        }
        if let Some(peer) = outcome.greeted_by {
            shared.conductor.post(Report::Greeted { key: self.session.key, id: self.id, peer });
        }
        arrived
    }

    /// Sends and receives once. Sets `moved` if anything did.
    fn serve(&mut self, context: &mut Context, moved: &mut bool) -> Result<Next, LinkError> {
        if !std::mem::replace(&mut self.attended, true) {
            self.session.set_attended(true);
        }
        let did_work = self.transmit(context)? | self.receive(context)?;
        *moved |= did_work;
        if did_work || self.busy_at.is_some_and(|at| context.now - at < context.poll_for) {
            // A link that never rests still has its deadlines.
            if context.now >= self.check_at {
                self.check_at = context.now + CHECK_INTERVAL;
                self.check(context)?;
            }
            return Ok(Next::Poll);
        }
        if self.busy_at.take_if(|busy_at| context.now - *busy_at >= SHRINK_AFTER).is_some() {
            self.outbox.shrink();
            self.link.shrink();
        }
        // Drain, arm, drain: what came in between would otherwise wake nobody.
        self.attended = false;
        self.session.set_attended(false);
        let backlogged = !self.outbox.is_empty();
        self.link.arm(backlogged)?;
        if self.transmit(context)? | self.receive(context)? || backlogged == self.outbox.is_empty()
        {
            *moved = true;
            return Ok(Next::Poll);
        }
        let shrink_at = self.busy_at.map(|busy_at| busy_at + SHRINK_AFTER);
        Ok(Next::Rest([self.check(context)?, shrink_at].into_iter().flatten().min()))
    }

    /// Ends the link if its time is up, and otherwise says when to look again.
    fn check(&mut self, context: &Context) -> Result<Option<Instant>, LinkError> {
        if let Some((deadline, _)) = self.closing {
            let timed_out = || LinkError::lost("the peer did not close its side");
            return if context.now < deadline { Ok(Some(deadline)) } else { Err(timed_out()) };
        }
        let core = self.session.lock();
        core.machine.check_silence(context.now).map_err(LinkError::lost)?;
        let retry_at = match core.blockage_cleared(&context.shared) {
            Some(true) if !core.machine.peer_never_resends() => {
                return Err(LinkError::lost("reset, so that the peer resends what had no room"));
            }
            blocked => blocked.map(|_| context.now + CHECK_INTERVAL),
        };
        Ok([core.machine.next_deadline(self.outbox.is_empty()), retry_at]
            .into_iter()
            .flatten()
            .min())
    }

    fn peer_never_resends(&self) -> bool {
        self.session.lock().machine.peer_never_resends()
    }
}

#[derive(Default)]
pub(super) struct Links {
    roster: Roster<Driven>,
    failed: Vec<(usize, LinkError)>,
}

impl Links {
    pub fn is_empty(&self) -> bool {
        self.roster.is_empty()
    }

    pub fn any_active(&self) -> bool {
        self.roster.any_active()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.roster.next_deadline()
    }

    pub fn activate(&mut self, index: usize) {
        self.roster.activate(index);
    }

    pub fn kick(&mut self, slot: usize) {
        if let Some(index) = self.roster.index_of(slot) {
            self.roster.activate(index);
        }
    }

    pub fn attach(
        &mut self,
        session: Arc<Session>,
        id: LinkId,
        link: Box<dyn Link>,
        context: &mut Context,
    ) {
        if let Some(old) = self.roster.index_of(session.slot) {
            self.end(old, LinkError::lost("replaced by a new link"), context);
        }
        session.lock().link_up(&*link, context.now);
        let driven = Driven {
            session,
            id,
            link,
            outbox: Outbox::default(),
            busy_at: None,
            attended: false,
            check_at: context.now,
            closing: None,
        };
        let index = self.roster.insert(driven.session.slot, driven);
        let link = &mut self.roster.get_mut(index).expect("just inserted").link;
        if let Err(error) = link.register(&context.registry, Source::Link.token(index)) {
            self.end(
                index,
                LinkError::lost(format_args!("cannot watch the link: {error}")),
                context,
            );
        }
    }

    pub fn detach(&mut self, slot: usize, id: LinkId, reason: LinkError, context: &mut Context) {
        let Some(index) = self.roster.index_of(slot) else { return };
        if self.roster.get_mut(index).is_some_and(|driven| driven.id == id) {
            self.close(index, reason, context);
        }
    }

    pub fn detach_all(&mut self, context: &mut Context) {
        for index in self.roster.indices() {
            self.close(index, LinkError::lost("rdsd is stopping"), context);
        }
    }

    /// Ends a link by our own choice. A kernel's TCP connection is first read to its end, because
    /// the kernel has already forgotten whatever it holds.
    fn close(&mut self, index: usize, reason: LinkError, context: &mut Context) {
        let Some(driven) = self.roster.get_mut(index) else { return };
        if driven.peer_never_resends() && driven.link.half_close() {
            driven.closing.get_or_insert((context.now + CLOSING_TIME, reason));
            self.roster.activate(index);
        } else {
            self.end(index, reason, context);
        }
    }

    fn end(&mut self, index: usize, reason: LinkError, context: &mut Context) {
        let mut driven = self.roster.remove(index);
        if matches!(reason, LinkError::Lost(_)) && driven.peer_never_resends() {
            let _ = (0..LAST_READS).all(|_| matches!(driven.receive(context), Ok(true)));
        }
        let refused = driven.link.stop_transfers();
        driven.collect_transfers(context);
        let Driven { session, id, mut link, closing, .. } = driven;
        link.deregister(&context.registry);
        session.set_attended(true);
        session.link_down(refused, &context.shared);
        let reason = closing.map_or(reason, |(_, chosen)| chosen);
        context.shared.conductor.post(Report::LinkEnded { key: session.key, id, link, reason });
    }

    /// Serves the active links, and says whether anything moved.
    pub fn serve(&mut self, context: &mut Context) -> bool {
        let mut moved = false;
        self.roster.serve(context.now, |index, driven| {
            driven.serve(context, &mut moved).unwrap_or_else(|reason| {
                self.failed.push((index, reason));
                Next::Poll
            })
        });
        while let Some((index, reason)) = self.failed.pop() {
            self.end(index, reason, context);
        }
        moved
    }
}
