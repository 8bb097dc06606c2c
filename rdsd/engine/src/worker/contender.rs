//! A new direct link for a session that has a link already.
//!
//! A connection proves nothing: it may be a stray, or another daemon behind the same address. So the
//! session does not see it for as long as the present link answers.

use std::time::{Duration, Instant};

use rds_proto::Transport;
use rdsd_base::{Decision, Frames, LinkError, LinkKey, Peer, Silence};
use rdsd_session::{Caller, Session};

use super::Context;
use super::spare::Spare;

/// How long the present link has to answer before a daemon's new link replaces its own old one.
const PROBE_TIME: Duration = Duration::from_millis(100);
/// How long a caller that has been refused has to read why.
const TELLING_TIME: Duration = Duration::from_millis(500);
/// It wakes no worker, so it is looked at after as long as it has waited, within these bounds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

enum Stage {
    Silent,
    /// It has said who it is, and the present link has been probed.
    Calling(Caller),
    /// Its outbox tells it why.
    Refused,
    /// It is on RDMA, and waits until a kernel has acknowledged all that went by TCP.
    Relieving,
}

/// How a contender stands, unless it must end.
pub(super) enum Standing {
    /// Look again at this time.
    Waits(Instant),
    /// It is to replace the present link, for this reason.
    Wins(Decision),
}

pub(super) struct Contender {
    pub spare: Spare,
    stage: Stage,
    /// When that stage began.
    since: Instant,
}

impl Contender {
    /// Has a new link wait beside the `present` one. It is given back if it is to take over at once.
    pub fn beside(
        (session, present): (&Session, &LinkKey),
        spare: Spare,
        now: Instant,
    ) -> Result<Self, Box<Spare>> {
        let stage = match (session.peer(), present.path.transport, spare.key.path.transport) {
            (Some(Peer::Kernel), Transport::Tcp, Transport::Rdma) => Stage::Relieving,
            (Some(Peer::Rdsd { .. }), ..) => Stage::Silent,
            _ if present.call.is_some() => Stage::Silent,
            _ => return Err(Box::new(spare)),
        };
        Ok(Self { spare, stage, since: now })
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.stage, Stage::Refused)
    }

    /// Call it after reading what the `present` link has brought.
    pub fn serve(
        &mut self,
        (session, present): (&Session, &LinkKey),
        context: &Context,
    ) -> Result<Standing, LinkError> {
        let (now, counters) = (context.now, &session.counters);
        let waited = now - self.since;
        let is_overdue = || waited >= context.router.network.policy().timeouts.connect;
        let Spare { link, key, frames, outbox, .. } = &mut self.spare;
        // A second way to the same daemon is no cause to tell it that its address is taken.
        let is_other_way = present.call.is_some() || present.path != key.path;
        match self.stage {
            Stage::Silent => {
                link.receive(frames, counters, now)?;
                if let Some((first, _)) = frames.0.first() {
                    let caller = Caller::of(first, true)?;
                    // Whoever answers at the address itself beats one that only a path leads to.
                    if !present.is_home()
                        && present.peer_incarnation() != Some(caller.incarnation())
                    {
                        session.forget_rival();
                        return Ok(Standing::Wins(Decision::PeerChanged));
                    }
                    (self.stage, self.since) = (Stage::Calling(caller), now);
                    session.probe();
                } else if is_overdue() {
                    return Err(Silence::NoGreeting.into());
                }
            }
            Stage::Calling(_) if waited < PROBE_TIME => {}
            Stage::Calling(caller) if session.has_heard_since(self.since) => {
                if is_other_way && session.is_linked_to(caller) {
                    return Err(Decision::Redundant.into());
                }
                *outbox = session.refuse(caller, &link.capabilities()).ok_or(Decision::Rival)?;
                (self.stage, self.since) = (Stage::Refused, now);
            }
            Stage::Calling(caller) if session.is_linked_to(caller) || session.peer().is_none() => {
                return Ok(Standing::Wins(Decision::Replaced));
            }
            // The peer may only be slow. If it is dead, its link ends soon enough.
            Stage::Calling(_) => {}
            Stage::Refused => {
                let is_open = link.transmit(outbox, counters).is_ok()
                    && link.receive(&mut Frames::default(), counters, now).is_ok();
                if !is_open || waited >= TELLING_TIME {
                    return Err(Decision::Rival.into());
                }
            }
            Stage::Relieving if session.wind_down(true) || is_overdue() => {
                return Ok(Standing::Wins(Decision::RdmaPreferred));
            }
            Stage::Relieving => {}
        }
        Ok(Standing::Waits(now + (now - self.since).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)))
    }

    /// Passes it to the conductor.
    pub fn dismiss(self, session: &Session, reason: LinkError, context: &Context) {
        if matches!(self.stage, Stage::Relieving) {
            session.wind_down(false);
            session.waker.wake();
        }
        let reason = if self.is_refused() { Decision::Rival.into() } else { reason };
        self.spare.hand_back(reason, context);
    }
}
