//! A new link for a session that has one to an rdsd.
//!
//! A connection proves nothing: it may be a stray, or another daemon behind the same address. So the
//! session does not see it for as long as the present link answers.

use std::time::{Duration, Instant};

use rdsd_base::{Decision, Frames, Link, LinkError, LinkId, Outbox, Silence};
use rdsd_session::{Caller, Session};

use super::Context;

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
    /// These frames tell it why.
    Refused(Outbox),
}

/// How a contender stands, unless it must end.
pub(super) enum Standing {
    /// Look again at this time.
    Waits(Instant),
    /// It is to replace the present link.
    Wins,
}

pub(super) struct Contender {
    pub id: LinkId,
    pub link: Box<dyn Link>,
    /// What it has brought. It is read no further once it has brought anything.
    pub frames: Frames,
    stage: Stage,
    /// When that stage began.
    since: Instant,
}

impl Contender {
    pub fn new(id: LinkId, link: Box<dyn Link>, now: Instant) -> Self {
        Self { id, link, frames: Frames::default(), stage: Stage::Silent, since: now }
    }

    pub fn is_refused(&self) -> bool {
        matches!(self.stage, Stage::Refused(_))
    }

    /// Call it after reading what the present link has brought.
    pub fn serve(&mut self, session: &Session, context: &Context) -> Result<Standing, LinkError> {
        let (now, counters) = (context.now, &session.counters);
        let waited = now - self.since;
        match &mut self.stage {
            Stage::Silent => {
                self.link.receive(&mut self.frames, counters, context.now)?;
                if let Some((first, _)) = self.frames.0.first() {
                    (self.stage, self.since) = (Stage::Calling(Caller::of(first, true)?), now);
                    session.probe();
                } else if waited >= context.router.network.policy().timeouts.connect {
                    return Err(Silence::NoGreeting.into());
                }
            }
            Stage::Calling(_) if waited < PROBE_TIME => {}
            Stage::Calling(caller) if session.has_heard_since(self.since) => {
                let outbox = session.refuse(*caller, &self.link.capabilities());
                (self.stage, self.since) = (Stage::Refused(outbox.ok_or(Decision::Rival)?), now);
            }
            Stage::Calling(caller) if session.is_linked_to(*caller) => return Ok(Standing::Wins),
            // The peer may only be slow. If it is dead, its link ends soon enough.
            Stage::Calling(_) => {}
            Stage::Refused(outbox) => {
                let is_open = self.link.transmit(outbox, counters).is_ok()
                    && self.link.receive(&mut Frames::default(), counters, context.now).is_ok();
                if !is_open || waited >= TELLING_TIME {
                    return Err(Decision::Rival.into());
                }
            }
        }
        Ok(Standing::Waits(now + (now - self.since).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)))
    }
}
