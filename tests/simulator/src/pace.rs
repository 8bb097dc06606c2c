//! How a daemon is set up, and how quickly its threads react.

use std::time::Duration;

use fastrand::Rng;
use rdsd_queues::Rdma;

use crate::clock::Micros;
use crate::scenario::pick;

#[derive(Clone)]
pub(crate) struct Pace {
    pub workers: usize,
    pub poll_for: Duration,
    pub rdma: Rdma,
    /// How long a sleeping worker takes to wake.
    pub wake_up: Micros,
    /// How long the conductor takes to register the frames that a worker has asked for.
    pub registration: Micros,
    /// Whether other threads may run in the middle of a worker's round.
    pub splits_rounds: bool,
    /// Whether its memlock limit lets it register its clients' rings.
    pub has_memlock_to_spare: bool,
}

impl Pace {
    /// Small queues and pools are full more often, and so go deeper.
    pub fn any(rng: &mut Rng) -> Self {
        let default = Rdma::default();
        Self {
            workers: rng.usize(1..=3),
            poll_for: Duration::from_micros(pick(rng, &[0, 0, 10, 40])),
            rdma: Rdma {
                send_queue_depth: pick(rng, &[16, default.send_queue_depth]),
                receive_queue_depth: pick(rng, &[16, default.receive_queue_depth]),
                wide_pool_bytes: pick(rng, &[0, 1 << 20, default.wide_pool_bytes]),
                registered_log_bytes: rng.u64(..2) << 20,
                ..default
            },
            wake_up: 0,
            registration: 0,
            splits_rounds: true,
            has_memlock_to_spare: true,
        }
    }
}
