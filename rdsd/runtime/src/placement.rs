//! Which CPU a worker runs on.
//!
//! The kernel's scheduler cannot see which threads hand each other messages through shared memory,
//! and it leaves threads that poll wherever they happen to be. If a worker has to share its CPU, it
//! does best to share it with its client. The two take turns anyway, and the rings stay in one cache.

use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::sys::resource::{UsageWho, getrusage};
use nix::unistd::Pid;

/// Longer than the scheduler takes to even out the load after a move.
const REVIEW_INTERVAL: Duration = Duration::from_millis(10);
/// Losing the CPU this often between two reviews means that it is shared.
const SHARED_SWITCHES: libc::c_long = 8;

const THIS_THREAD: Pid = Pid::from_raw(0);

/// Keeps this thread on one CPU.
pub fn pin_to(cpu: usize) -> nix::Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(cpu)?;
    sched_setaffinity(THIS_THREAD, &cpus)
}

/// Moves this thread to a CPU that it may use, and leaves the scheduler free to move it on.
fn move_to(cpu: usize) -> nix::Result<()> {
    let allowed = sched_getaffinity(THIS_THREAD)?;
    if sched_getcpu()? != cpu && allowed.is_set(cpu)? {
        pin_to(cpu)?;
        sched_setaffinity(THIS_THREAD, &allowed)?;
    }
    Ok(())
}

pub struct Placement {
    review_at: Instant,
    switches: libc::c_long,
}

impl Placement {
    pub fn new(now: Instant) -> Self {
        Self { review_at: now, switches: 0 }
    }

    /// While polling: now and then, joins the CPU of the worker's one busy client, if it has one.
    #[inline]
    pub fn review(&mut self, now: Instant, client_cpu: impl FnOnce() -> Option<usize>) {
        if now < self.review_at {
            return;
        }
        let was_polling = now < self.review_at + REVIEW_INTERVAL;
        self.review_at = now + REVIEW_INTERVAL;
        let Ok(usage) = getrusage(UsageWho::RUSAGE_THREAD) else { return };
        let before = std::mem::replace(&mut self.switches, usage.involuntary_context_switches());
        if was_polling
            && self.switches - before >= SHARED_SWITCHES
            && let Some(cpu) = client_cpu()
        {
            // The number comes from the client and may be nonsense. Staying put does no harm.
            let _ = move_to(cpu);
        }
    }
}
