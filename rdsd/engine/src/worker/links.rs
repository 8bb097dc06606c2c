//! The links that a worker drives, and which of its links each session is given.

use std::sync::Arc;
use std::time::Instant;

use rdsd_base::{Decision, LinkError, LinkId, Outbox, Silence};
use rdsd_session::Session;
use rdsd_store::SessionSlot;

use super::Context;
use super::carrier::Carrier;
use super::contender::Contender;
use super::roster::{Next, Roster};
use super::spare::Spare;
use super::standbys::Standbys;
use crate::Report;
use crate::runtime::{Plan, ReportKind, RoundTrip};

#[derive(Default)]
pub(super) struct Links {
    carriers: Roster<SessionSlot, Carrier>,
    standbys: Roster<SessionSlot, Standbys>,
    failed: Vec<(SessionSlot, LinkError)>,
    /// The sessions whose link has been silent for a while, and since when.
    doubted: Vec<(SessionSlot, Instant)>,
}

impl Links {
    pub fn is_empty(&self) -> bool {
        self.carriers.slots().chain(self.standbys.slots()).next().is_none()
    }

    #[inline]
    pub fn any_active(&self) -> bool {
        self.carriers.any_active() || self.standbys.any_active()
    }

    pub fn active_count(&self) -> usize {
        self.carriers.active_count() + self.standbys.active_count()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        [self.carriers.next_deadline(), self.standbys.next_deadline()].into_iter().flatten().min()
    }

    pub fn outboxes(&self) -> impl Iterator<Item = &Outbox> {
        self.carriers.values().map(|carrier| &carrier.outbox)
    }

    pub fn activate(&mut self, slot: SessionSlot) {
        self.carriers.activate(slot);
    }

    pub fn activate_standbys(&mut self, slot: SessionSlot) {
        self.standbys.activate(slot);
    }

    /// Takes a direct link.
    pub fn attach(&mut self, session: Arc<Session>, spare: Spare, context: &mut Context) {
        let slot = session.slot;
        let Some(present) = self.carriers.get_mut(slot) else {
            return self.start(session, spare, context);
        };
        present.dismiss_contender(Decision::Replaced.into(), context);
        match Contender::beside((&session, &present.key), spare, context.now) {
            Ok(contender) => {
                present.contender = Some(contender);
                self.carriers.activate(slot);
            }
            Err(spare) => self.replace(session, *spare, Decision::Replaced.into(), context),
        }
    }

    pub fn add_standby(
        &mut self,
        session: Arc<Session>,
        (spare, round_trip): (Spare, Arc<RoundTrip>),
        context: &Context,
    ) {
        let slot = session.slot;
        if self.standbys.get_mut(slot).is_none() {
            self.standbys.insert(slot, Standbys::new(session, context.now));
        }
        self.change_standbys(slot, |standbys| standbys.add(spare, round_trip, context));
    }

    pub fn set_plan(&mut self, slot: SessionSlot, plan: Plan, now: Instant) {
        self.change_standbys(slot, |standbys| standbys.set_plan(plan, now));
    }

    /// Changes a session's standbys if it has any, and has those that are left served.
    fn change_standbys<T>(
        &mut self,
        slot: SessionSlot,
        change: impl FnOnce(&mut Standbys) -> T,
    ) -> Option<T> {
        let outcome = change(self.standbys.get_mut(slot)?);
        self.standbys.activate(slot);
        self.count_standbys(slot);
        Some(outcome)
    }

    /// Tells a session's link whether it has standbys.
    fn count_standbys(&mut self, slot: SessionSlot) {
        let has_standbys = self.standbys.get_mut(slot).is_some_and(|it| !it.is_empty());
        if !has_standbys {
            self.standbys.remove(slot);
        }
        if let Some(carrier) = self.carriers.get_mut(slot)
            && carrier.set_has_standbys(has_standbys)
        {
            self.carriers.activate(slot);
        }
    }

    /// Gives a session that has no link this one.
    fn start(&mut self, session: Arc<Session>, spare: Spare, context: &mut Context) {
        let slot = session.slot;
        let (carrier, started) = Carrier::start(session, spare, context);
        self.carriers.insert(slot, carrier);
        self.count_standbys(slot);
        if let Err(reason) = started {
            self.end(slot, reason, context);
        }
    }

    /// Gives a session this link, and ends any that it has for `reason`.
    fn replace(
        &mut self,
        session: Arc<Session>,
        spare: Spare,
        reason: LinkError,
        context: &mut Context,
    ) {
        let mut ended = self.carriers.remove(session.slot).map(|it| it.end(reason, context));
        if spare.key.call.is_some() {
            let promoted = ReportKind::Promoted { key: session.key, id: spare.id };
            context.router.runtime.report(Report(promoted));
        } else if let Some((old, reason)) = ended.take() {
            old.hand_back(reason, context);
        }
        // The peer should find the hello on a standby before it finds the old link closed, or it
        // would choose one too.
        self.start(session, spare, context);
        if let Some((old, reason)) = ended {
            old.hand_back(reason, context);
        }
    }

    pub fn detach(
        &mut self,
        slot: SessionSlot,
        id: LinkId,
        reason: LinkError,
        context: &mut Context,
    ) {
        match self.carriers.get_mut(slot) {
            Some(carrier) if carrier.id == id => self.close(slot, reason, context),
            Some(carrier) if carrier.contender.as_ref().is_some_and(|it| it.spare.id == id) => {
                carrier.dismiss_contender(reason, context);
            }
            _ => _ = self.change_standbys(slot, |all| all.end(|it| it == id, &reason, context)),
        }
    }

    pub fn detach_all(&mut self, context: &mut Context) {
        let reason = LinkError::from(Decision::Stopping);
        for slot in self.standbys.slots().collect::<Vec<_>>() {
            self.change_standbys(slot, |all| all.end(|_| true, &reason, context));
        }
        for slot in self.carriers.slots().collect::<Vec<_>>() {
            if let Some(carrier) = self.carriers.get_mut(slot) {
                carrier.dismiss_contender(reason.clone(), context);
            }
            self.close(slot, reason.clone(), context);
        }
    }

    /// Ends a link that has not failed by itself. If the peer never resends, the link is first read to
    /// its end, because the peer has already forgotten whatever that still holds.
    fn close(&mut self, slot: SessionSlot, reason: LinkError, context: &mut Context) {
        if self.carriers.get_mut(slot).is_some_and(|it| it.half_close(&reason, context.now)) {
            self.carriers.activate(slot);
        } else {
            self.end(slot, reason, context);
        }
    }

    /// Ends a session's link, and gives it the next in line.
    fn end(&mut self, slot: SessionSlot, mut reason: LinkError, context: &mut Context) {
        let Some(carrier) = self.carriers.get_mut(slot) else { return };
        let session = Arc::clone(&carrier.session);
        if carrier.contender.as_ref().is_some_and(Contender::is_refused) {
            carrier.dismiss_contender(Decision::Rival.into(), context);
        }
        let mut next = carrier.contender.take().map(|contender| contender.spare);
        if matches!(reason, LinkError::Decision(Decision::PeerChanged)) {
            self.change_standbys(slot, |all| all.end(|_| true, &reason, context));
        }
        // A contender on which the peer has spoken is the link that the peer is using.
        if !next.as_ref().is_some_and(Spare::has_spoken)
            && let Some(Some(standby)) = self.change_standbys(slot, |it| it.take_successor(context))
        {
            // The peer's close may be read before the hello that it sent first.
            if standby.has_spoken() && reason.may_be_peers_close() {
                reason = Decision::PeerMoved.into();
            }
            if let Some(silent) = next.replace(standby) {
                silent.hand_back(Decision::Redundant.into(), context);
            }
        }
        match next {
            Some(spare) => self.replace(session, spare, reason, context),
            None => {
                let carrier = self.carriers.remove(slot).expect("it was just found");
                let (old, reason) = carrier.end(reason, context);
                old.hand_back(reason, context);
            }
        }
    }

    /// Serves the active links.
    #[inline]
    pub fn serve(&mut self, context: &mut Context) {
        self.carriers.serve(context.now, |slot, carrier| {
            let served = carrier.serve(context);
            if let Some(since) = carrier.doubted_since.take() {
                self.doubted.push((slot, since));
            }
            served.unwrap_or_else(|reason| {
                self.failed.push((slot, reason));
                Next::Poll
            })
        });
        while let Some((slot, reason)) = self.failed.pop() {
            match reason {
                LinkError::Decision(Decision::RdmaPreferred) => self.close(slot, reason, context),
                _ => self.end(slot, reason, context),
            }
            self.doubted.retain(|&(doubted, _)| doubted != slot);
        }
        while let Some((slot, since)) = self.doubted.pop() {
            self.judge(slot, since, context);
        }
        if self.standbys.any_due(context.now) {
            self.serve_standbys(context);
        }
    }

    #[cold]
    fn judge(&mut self, slot: SessionSlot, since: Instant, context: &mut Context) {
        let network = &context.router.network;
        network.lookout().inspect(|lookout| lookout.check_carriers());
        let timeout = network.policy().timeouts.path;
        if self.change_standbys(slot, |all| all.blames_path(since, timeout, context)) == Some(true)
        {
            self.end(slot, Silence::NoAnswer.into(), context);
        }
    }

    #[cold]
    fn serve_standbys(&mut self, context: &mut Context) {
        let mut served = Vec::new();
        self.standbys.serve(context.now, |slot, standbys| {
            let present = self.carriers.get_mut(slot).map(|carrier| carrier.as_present());
            let (next, chosen) = standbys.serve(present, context);
            served.push((Arc::clone(&standbys.session), chosen));
            next
        });
        for (session, chosen) in served {
            self.count_standbys(session.slot);
            if let Some((spare, reason)) = chosen {
                if let Some(carrier) = self.carriers.get_mut(session.slot) {
                    carrier.dismiss_contender(Decision::Redundant.into(), context);
                }
                self.replace(session, spare, reason.into(), context);
            }
        }
    }
}
