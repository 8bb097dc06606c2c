//! A worker's thread: it runs rounds of the engine's [`Worker`], and sleeps when that is idle.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Context;
use mio::{Events, Poll};
use rds_proto::counters::Counter;
use rdsd_base::Task;
use rdsd_engine::Worker;
use rdsd_store::WorkerId;
use rdsd_transport::{Notifier, NotifierId, Source};
use slab::Slab;

use crate::inbox::INBOX_TOKEN;
use crate::limits;
use crate::pacing::{Pacing, Round};
use crate::pinning::Pinned;
use crate::post::{Mail, Post};
use crate::settings::Workers;

/// A round in which the links carry this much is part of a stream, and the next will find more.
const BULK_BYTES: u64 = 32 << 10;
/// Even with `always_poll`, a socket or link that stays quiet for this long is armed and left alone.
/// Thousands of idle ones would otherwise slow every round.
const ALWAYS_POLL_FOR: Duration = Duration::from_secs(1);

struct Thread {
    id: WorkerId,
    engine: Worker,
    poll: Poll,
    post: Arc<Post>,
    mail: Vec<Mail>,
    notifiers: Slab<(NotifierId, Box<dyn Notifier>)>,
    poll_for: Duration,
    always_poll: bool,
    stopping: bool,
}

/// Starts the thread of a worker whose inbox wakes `poll`, and says where it is to be pinned.
pub fn spawn(
    id: WorkerId,
    engine: Worker,
    poll: Poll,
    post: Arc<Post>,
    settings: &Workers,
) -> anyhow::Result<(JoinHandle<()>, Option<Pinned>)> {
    let thread = Thread {
        id,
        engine,
        poll,
        post,
        mail: Vec::new(),
        notifiers: Slab::new(),
        poll_for: if settings.always_poll { ALWAYS_POLL_FOR } else { settings.poll_for },
        always_poll: settings.always_poll,
        stopping: false,
    };
    let ((pinned, outcome), WorkerId(index)) = (std::sync::mpsc::channel(), id);
    let cpu = settings.cpus.iter().cycle().nth(index).copied();
    let run = move || {
        let _ = pinned.send(cpu.map(|cpu| Pinned::this_thread(index, cpu)));
        thread.run();
    };
    let handle = std::thread::Builder::new().name(format!("rdsd-worker-{index}")).spawn(run);
    let handle = handle.map_err(limits::explain_thread).context("cannot start a worker")?;
    Ok((handle, outcome.recv()?))
}

impl Thread {
    fn run(mut self) {
        let mut events = Events::with_capacity(256);
        let mut pacing = Pacing::new(Instant::now(), self.poll_for, self.always_poll);
        loop {
            let now = Instant::now();
            self.engine.begin_round(now, pacing.poll_for(now));
            let round = self.round();
            if self.stopping && !self.engine.has_links() {
                return;
            }
            let timeout = if self.always_poll || self.engine.is_polling() {
                pacing.after_round(round, &self.engine);
                if !pacing.are_events_due(now) {
                    continue;
                }
                Some(Duration::ZERO)
            } else {
                self.post.counters.add(Counter::WorkerSleeps, 1);
                self.engine.next_deadline().map(|at| at.saturating_duration_since(now))
            };
            pacing.note_events(now);
            self.post.workers[self.id.0].wait(&mut self.poll, &mut events, timeout);
            self.dispatch(&events);
        }
    }

    /// Serves everything that is active once.
    ///
    /// A ring that was emptied is no reason to hurry. Looking at it again straight away would only
    /// take its cache lines from the client that is filling it.
    fn round(&mut self) -> Round {
        self.read_mail();
        let behind = self.engine.serve_sockets();
        // This wakes the links of what was just logged, so that it leaves in the same round.
        self.read_mail();
        let carried_bytes = self.engine.serve_links();
        self.engine.read_connections();
        match carried_bytes {
            _ if behind => Round::Streaming,
            0 => Round::Quiet,
            1..BULK_BYTES => Round::Light,
            _ => Round::Streaming,
        }
    }

    fn dispatch(&mut self, events: &Events) {
        for event in events.iter().filter(|event| event.token() != INBOX_TOKEN) {
            match Source::of(event.token()) {
                Some(Source::Task(Task::Socket(slot)))
                    if event.is_read_closed() || event.is_error() =>
                {
                    self.engine.connection_closed(slot);
                }
                Some(Source::Task(Task::Socket(slot))) => self.engine.connection_readable(slot),
                Some(Source::Task(task)) => self.engine.wake(task),
                Some(Source::Notifier(index)) => {
                    if let Some((_, notifier)) = self.notifiers.get_mut(index) {
                        notifier.drain(&mut |task| self.engine.wake(task));
                    }
                }
                None => {}
            }
        }
    }

    fn read_mail(&mut self) {
        self.post.workers[self.id.0].collect(&mut self.mail);
        let registry = self.poll.registry();
        for mail in self.mail.drain(..) {
            match mail {
                Mail::Command(command) => self.engine.handle(command),
                Mail::Wake(task) => self.engine.wake(task),
                Mail::AddNotifier(id, mut notifier) => {
                    let entry = self.notifiers.vacant_entry();
                    match notifier.register(registry, Source::Notifier(entry.key()).token()) {
                        Ok(()) => _ = entry.insert((id, notifier)),
                        Err(error) => tracing::error!("cannot watch a completion channel: {error}"),
                    }
                }
                Mail::RemoveNotifier(id) => self.notifiers.retain(|_, (known, notifier)| {
                    if *known == id {
                        notifier.deregister(registry);
                    }
                    *known != id
                }),
                Mail::ShowLife(alive) => alive.store(true, Relaxed),
                Mail::Stop => {
                    self.stopping = true;
                    self.engine.stop();
                }
            }
        }
    }
}
