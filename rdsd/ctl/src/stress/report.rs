//! Rates and latency percentiles, each second and in all.

use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;
use parking_lot::Mutex;
use rds_text::units::rounded_size;

use crate::{print, words};

/// Checked round trips.
#[derive(Debug)]
pub struct Stats {
    bytes: u64,
    nanos: Histogram<u64>,
}

impl Default for Stats {
    fn default() -> Self {
        Self { bytes: 0, nanos: Histogram::new(2).expect("two figures are within its range") }
    }
}

impl Stats {
    pub fn record(&mut self, bytes: usize, round_trip: Duration) {
        self.bytes += bytes as u64;
        self.nanos += round_trip.as_nanos() as u64;
    }

    fn merge(&mut self, other: &Self) {
        self.bytes += other.bytes;
        self.nanos += &other.nanos;
    }

    fn take_all(socket_stats: &[Mutex<Self>]) -> Self {
        let mut sum = Self::default();
        socket_stats.iter().for_each(|stats| sum.merge(&std::mem::take(&mut stats.lock())));
        sum
    }

    fn line(&self, label: &str, time: Duration) -> String {
        let [p50, p99, p999, most] =
            [0.5, 0.99, 0.999, 1.0].map(|quantile| match self.nanos.len() {
                0 => "-".into(),
                _ => words::latency(Duration::from_nanos(self.nanos.value_at_quantile(quantile))),
            });
        let trips = words::grouped(words::per_second(self.nanos.len(), time));
        let bytes = rounded_size(words::per_second(self.bytes, time));
        columns([label, &trips, &bytes, &p50, &p99, &p999, &most])
    }
}

fn columns([time, trips, bytes, p50, p99, p999, most]: [&str; 7]) -> String {
    format!("{time:>6} {trips:>14} {bytes:>11} {p50:>10} {p99:>10} {p999:>10} {most:>10}\n")
}

#[derive(Debug)]
pub struct Report {
    started: Instant,
    last_line: Instant,
    total: Stats,
}

impl Report {
    pub fn start() -> Result<Self> {
        print(columns(["TIME", "ROUND TRIPS/S", "EACH WAY/S", "P50", "P99", "P99.9", "MAX"]))?;
        Ok(Self { started: Instant::now(), last_line: Instant::now(), total: Stats::default() })
    }

    pub fn line(&mut self, socket_stats: &[Mutex<Stats>]) -> Result<()> {
        let (recent, now) = (Stats::take_all(socket_stats), Instant::now());
        self.total.merge(&recent);
        let time = now - std::mem::replace(&mut self.last_line, now);
        print(recent.line(&format!("{:.1}s", (now - self.started).as_secs_f64()), time))
    }

    pub fn finish(mut self, socket_stats: &[Mutex<Stats>]) -> Result<()> {
        self.total.merge(&Stats::take_all(socket_stats));
        print(self.total.line("all", self.started.elapsed()))?;
        print(format!(
            "Checked every byte of {} ({} each way): none lost, repeated, reordered or damaged.\n",
            words::counted(self.total.nanos.len(), "round trip"),
            rounded_size(self.total.bytes),
        ))
    }
}
