//! Probes and their echoes, which show that a path works in both directions, and how quickly.

use std::time::{Duration, Instant};

use rds_proto::wire::{Extension, Extensions};

/// The probes of one link. Each end has at most one that is unanswered.
#[derive(Debug)]
pub struct Probing {
    is_wanted: bool,
    owes_echo: bool,
    /// When the unanswered probe was sent.
    open_since: Option<Instant>,
    /// When the last probe to be answered was sent, and when its echo came.
    answered: Option<(Instant, Instant)>,
    /// When either end last probed, or the link began.
    probed_at: Instant,
    /// When the last answered probe was sent, until its round trip is known.
    timed_from: Option<Instant>,
    /// As either end last measured it, or 0.
    round_trip_micros: u32,
}

impl Probing {
    /// Starts with a probe wanted.
    pub fn new(now: Instant) -> Self {
        let (owes_echo, open_since, answered, timed_from, round_trip_micros) = Default::default();
        Self {
            is_wanted: true,
            owes_echo,
            open_since,
            answered,
            probed_at: now,
            timed_from,
            round_trip_micros,
        }
    }

    /// Has a probe follow all that has been sent so far.
    pub fn request(&mut self) {
        self.is_wanted = true;
    }

    /// The same, unless one is on its way.
    pub fn request_unless_open(&mut self) {
        self.is_wanted |= self.open_since.is_none();
    }

    /// The same, unless one has been sent since `time`.
    pub fn request_unless_sent_since(&mut self, time: Instant) {
        self.is_wanted |= self.open_since.or(self.answered.map(|(sent, _)| sent)) < Some(time);
    }

    /// Takes the extensions of an ack frame, and says whether they hold a probe or an echo.
    pub fn take(&mut self, extensions: &Extensions, now: Instant) -> bool {
        let mut is_probing = false;
        for extension in extensions.iter() {
            match extension {
                Extension::Probe { round_trip_micros } => {
                    (self.owes_echo, self.probed_at) = (true, now);
                    if round_trip_micros != 0 {
                        self.round_trip_micros = round_trip_micros;
                    }
                }
                Extension::Echo => self.take_echo(now),
                _ => continue,
            }
            is_probing = true;
        }
        is_probing
    }

    fn take_echo(&mut self, now: Instant) {
        if let Some(sent) = self.open_since.take() {
            (self.answered, self.timed_from) = (Some((sent, now)), Some(sent));
            self.finish_timing(now);
        }
    }

    /// The time is read once a round, and an echo can come within the round that sent its probe.
    /// Its round trip is then taken in the next.
    #[inline]
    pub fn finish_timing(&mut self, now: Instant) {
        if let Some(sent) = self.timed_from.take_if(|sent| *sent < now) {
            self.round_trip_micros = (now - sent).as_micros().clamp(1, u32::MAX.into()) as u32;
        }
    }

    /// Whether [`Probing::poll`] has anything to give.
    #[inline]
    pub fn is_due(&self, may_probe: bool) -> bool {
        self.owes_echo || may_probe && self.is_wanted && self.open_since.is_none()
    }

    /// What the next ack frame is to carry.
    pub fn poll(
        &mut self,
        may_probe: bool,
        now: Instant,
    ) -> impl Iterator<Item = Extension> + use<> {
        let probes = may_probe && self.open_since.is_none() && std::mem::take(&mut self.is_wanted);
        if probes {
            (self.open_since, self.probed_at) = (Some(now), now);
        }
        let probe =
            probes.then_some(Extension::Probe { round_trip_micros: self.round_trip_micros });
        probe.into_iter().chain(std::mem::take(&mut self.owes_echo).then_some(Extension::Echo))
    }

    /// When the unanswered probe was sent.
    pub fn open_since(&self) -> Option<Instant> {
        self.open_since
    }

    /// When either end last probed.
    #[inline]
    pub fn probed_at(&self) -> Instant {
        self.probed_at
    }

    /// Whether any probe has been answered.
    pub fn has_answer(&self) -> bool {
        self.answered.is_some()
    }

    /// When the last echo came, if its probe was sent no earlier than `time`.
    pub fn answered_since(&self, time: Instant) -> Option<Instant> {
        self.answered.filter(|&(sent, _)| sent >= time).map(|(_, at)| at)
    }

    /// As either end last measured it.
    pub fn round_trip(&self) -> Option<Duration> {
        (self.round_trip_micros != 0).then(|| Duration::from_micros(self.round_trip_micros.into()))
    }
}
