//! When a session sends a frame only to acknowledge or to ask for a sign of life, and when it has
//! waited too long for one.

use std::time::{Duration, Instant};

use rds_proto::wire::{Extension, Extensions, Header, flag};
use rdsd_base::{Peer, Silence};

use super::{ACK_DELAY, Link, Machine};

impl Machine {
    /// Says whether the session has paths, so that its link's is worth probing.
    pub fn set_watches_path(&mut self, watches_path: bool) {
        self.watches_path = watches_path;
    }

    /// Whether the peer reads lists of paths, and answers probes.
    pub fn peer_knows_paths(&self) -> bool {
        self.link.as_ref().is_some_and(Link::knows_paths)
    }

    /// Asks an rdsd peer for a sign of life.
    pub fn probe(&mut self) {
        if let Some(link) = &mut self.link {
            link.probes = true;
        }
    }

    /// When the link last brought anything.
    pub fn heard_at(&self) -> Option<Instant> {
        self.link.as_ref().map(|link| link.heard)
    }

    /// A frame has been sent that no ack covers, and that the peer may be waiting for. If the path
    /// has lost it, only an unanswered probe would show that.
    pub fn confirm_path(&mut self) {
        if let Some(link) = &mut self.link {
            link.probing.request();
        }
    }

    /// Bytes have arrived.
    #[inline]
    pub(super) fn handle_activity(&mut self, now: Instant) {
        if let Some(link) = self.link.as_mut().filter(|link| link.peer.is_some()) {
            link.heard = now;
        }
    }

    /// Bytes have arrived that end no frame. The sender of a long one must not take its path for dead.
    pub fn handle_partial_frame(&mut self, now: Instant) {
        self.handle_activity(now);
        let reassures = self.watches_path && self.peer_knows_paths();
        if let Some(link) = self.link.as_mut().filter(|_| reassures) {
            link.owe_ack_by(now + ACK_DELAY);
        }
    }

    /// See [`Session::silent_since`](crate::Session::silent_since).
    pub fn silent_since(&mut self, awaits_ack: bool, now: Instant) -> Option<Instant> {
        let link = self.link.as_mut()?;
        let awaits = awaits_ack || link.peer.is_none() || link.probing.open_since().is_some();
        link.awaits_since = awaits.then(|| link.awaits_since.unwrap_or(now));
        Some(link.awaits_since?.max(link.heard))
    }

    pub fn round_trip(&self) -> Option<Duration> {
        self.link.as_ref()?.probing.round_trip()
    }

    /// An ack frame or heartbeat, if one is due. `floor` gives the lowest number still logged.
    #[inline]
    pub fn poll_ack(
        &mut self,
        now: Instant,
        floor: impl FnOnce() -> Option<u64>,
    ) -> Option<Header> {
        let interval = self.timeouts.peer / 3;
        let may_probe = self.watches_path && self.peer_knows_paths();
        let link = self.link.as_mut()?;
        let is_sent = |awaited: &mut u64| link.sent.is_some_and(|(_, last)| *awaited <= last);
        let hastens = self.ask_after.take_if(is_sent).is_some();
        let is_silent = now >= link.heard.max(link.asked) + interval;
        let doubts = std::mem::take(&mut link.probes) || is_silent;
        if may_probe {
            link.probing.finish_timing(now);
            if doubts || now >= link.probing.probed_at() + self.timeouts.peer {
                link.probing.request_unless_open();
            }
        }
        let asks = link.has_heartbeats() && (doubts || hastens);
        // A peer in the middle of a long message cannot ask for a heartbeat, so it gets one unasked.
        let reassures = link.has_heartbeats() && now >= link.spoke + interval;
        let is_due = link.ack_due.is_some_and(|due| now >= due) || link.probing.is_due(may_probe);
        if !(asks || reassures || is_due) {
            return None;
        }
        let mut header = Header { ack: link.take_ack(now), ..Header::default() };
        if asks {
            header.flags = flag::ACK_REQUIRED;
            link.asked = now;
        }
        if link.has_heartbeats() {
            let floor = Extension::Floor(floor().unwrap_or(self.numbering.next_sequence));
            let probing = link.probing.poll(may_probe, now);
            header.extensions = Extensions::of([floor].into_iter().chain(probing));
        }
        Some(header)
    }

    fn give_up_at(&self) -> Option<(Instant, Silence)> {
        let link = self.link.as_ref()?;
        match link.peer {
            None => Some((link.heard + self.timeouts.connect, Silence::NoGreeting)),
            Some(Peer::Kernel) => None,
            Some(Peer::Rdsd { .. }) => {
                Some((link.heard + self.timeouts.peer * 9 / 10, Silence::NoHeartbeat))
            }
        }
    }

    /// Whether the link has been silent for too long. Call it after reading what has arrived.
    pub fn check_silence(&self, now: Instant) -> Result<(), Silence> {
        self.give_up_at().filter(|(at, _)| now >= *at).map_or(Ok(()), |(_, silence)| Err(silence))
    }

    /// When to poll again. A link that cannot send just now waits only for the peer's silence.
    pub fn next_deadline(&self, can_send: bool) -> Option<Instant> {
        let link = self.link.as_ref()?;
        let quiet_since = link.heard.max(link.asked).min(link.spoke);
        let heartbeat = link.has_heartbeats().then(|| quiet_since + self.timeouts.peer / 3);
        let sends = [heartbeat, link.ack_due, link.ack_ping_due].into_iter().filter(|_| can_send);
        sends.chain([self.give_up_at().map(|(at, _)| at)]).flatten().min()
    }
}
