//! Keeps workers on their CPUs, except where one cannot run.
//!
//! A real-time program that polls on a worker's CPU would stop that worker, and with it every thread
//! that wants a lock which it holds. The scheduler moves any other thread away by itself.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::limits;
use crate::post::Post;

const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// A worker is starved if this many looks in a row find it ready to run, and it has not run.
const STARVED_LOOKS: u32 = 3;
/// How long it is then kept off its CPU.
const EXILE: Duration = Duration::from_secs(60);

/// A worker's thread, and its CPU.
pub struct Pinned {
    index: usize,
    thread: Pid,
    cpu: usize,
    /// The thread's `stat` and `schedstat`, if the kernel has them.
    files: Option<(File, File)>,
    ran_nanos: u64,
    starved_looks: u32,
    exiled_until: Option<Instant>,
}

fn pin(thread: Pid, cpu: usize) -> nix::Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(cpu)?;
    sched_setaffinity(thread, &cpus)
}

fn read(file: &File) -> Option<String> {
    let mut text = [0; 128];
    let length = file.read_at(&mut text, 0).ok()?;
    Some(String::from_utf8_lossy(&text[..length]).into())
}

impl Pinned {
    /// The calling thread, which [`pin_all`] is to pin. It does not move itself, since it might never
    /// run again to say so.
    pub fn this_thread(index: usize, cpu: usize) -> Self {
        let open = |name| File::open(format!("/proc/thread-self/{name}")).ok();
        let (thread, files) = (nix::unistd::gettid(), open("stat").zip(open("schedstat")));
        Self { index, thread, cpu, files, ran_nanos: 0, starved_looks: 0, exiled_until: None }
    }

    /// Whether it is ready to run, and has not run since the last look.
    fn is_kept_waiting(&mut self) -> Option<bool> {
        let (stat, schedstat) = self.files.as_ref()?;
        let is_ready = read(stat)?.rsplit_once(") ")?.1.starts_with('R');
        let ran_nanos = read(schedstat)?.split(' ').next()?.parse().ok()?;
        Some(std::mem::replace(&mut self.ran_nanos, ran_nanos) == ran_nanos && is_ready)
    }

    fn look(&mut self, post: &Post) {
        let (index, thread, cpu, now) = (self.index, self.thread, self.cpu, Instant::now());
        if let Some(until) = self.exiled_until {
            if until <= now && pin(thread, cpu).is_ok() {
                self.exiled_until = None;
                post.note(format_args!("worker {index} is back on CPU {cpu}"));
            }
            return;
        }
        let is_kept_waiting = self.is_kept_waiting() == Some(true);
        self.starved_looks = if is_kept_waiting { self.starved_looks + 1 } else { 0 };
        if self.starved_looks < STARVED_LOOKS {
            return;
        }
        (self.starved_looks, self.exiled_until) = (0, Some(now + EXILE));
        // It is moved before anything is logged, since it may hold the log's lock.
        let moved = sched_getaffinity(Pid::from_raw(0)).and_then(|mut others| {
            others.unset(cpu)?;
            sched_setaffinity(thread, &others)
        });
        let outcome = if moved.is_ok() { "runs elsewhere for a minute" } else { "has no other" };
        post.warn(format_args!(
            "worker {index} gets no time on CPU {cpu}, and {outcome}; keep real-time programs off \
             workers.cpus"
        ));
    }
}

/// Pins these workers, and starts a thread that watches them. The conductor cannot, because it may be
/// waiting for one's lock.
pub fn pin_all(mut workers: Vec<Pinned>, post: Arc<Post>) -> anyhow::Result<()> {
    for Pinned { index, thread, cpu, .. } in &workers {
        pin(*thread, *cpu).with_context(|| format!("cannot pin worker {index} to CPU {cpu}"))?;
    }
    if workers.is_empty() {
        return Ok(());
    }
    let watch = move || {
        loop {
            std::thread::sleep(LOOK_INTERVAL);
            workers.iter_mut().for_each(|worker| worker.look(&post));
        }
    };
    let started = std::thread::Builder::new().name("rdsd-pins".into()).spawn(watch);
    started.map(drop).map_err(limits::explain_thread).context("cannot watch the pinned workers")
}
