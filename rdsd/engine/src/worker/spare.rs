//! A link that its session has not been given.

use rdsd_base::{Frames, Link, LinkError, LinkId, LinkKey, Outbox};

use super::Context;
use crate::Report;
use crate::runtime::ReportKind;

/// A standby, a contender, or a link that has just been made or has just ended.
pub(crate) struct Spare {
    pub id: LinkId,
    pub key: LinkKey,
    pub link: Box<dyn Link>,
    /// What it has brought for the session. It is hardly read any further once that is anything.
    pub frames: Frames,
    /// What it has begun to send.
    pub outbox: Outbox,
}

impl Spare {
    pub fn new(id: LinkId, key: LinkKey, link: Box<dyn Link>) -> Self {
        Self { id, key, link, frames: Frames::default(), outbox: Outbox::default() }
    }

    pub(super) fn has_spoken(&self) -> bool {
        !self.frames.0.is_empty()
    }

    /// Passes it to the conductor, to be dropped.
    pub(super) fn hand_back(self, reason: LinkError, context: &Context) {
        let Self { id, key, mut link, .. } = self;
        link.unwatch(context.id);
        let ended = ReportKind::LinkEnded { key: key.session, id, link, reason };
        context.router.runtime.report(Report(ended));
    }
}
