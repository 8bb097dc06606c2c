//! The threads of a simulated daemon: when each would be awake, and what it does in one step.

use std::sync::atomic::Ordering::Relaxed;

use rdsd_base::Task;
use rdsd_engine::{Dial, Worker};
use rdsd_store::{SocketSlot, WorkerId};

use super::{Daemon, Node, Stopping};
use crate::CableEnd;
use crate::clock::{Micros, SECOND};
use crate::post::Mail;

/// Something that epoll reports.
enum Event {
    Readable(SocketSlot),
    Closed(SocketSlot),
    Link(Task),
}

/// The parts of a worker's round, between which other threads may run.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Sockets,
    Links,
    Connections,
}

pub(super) struct WorkerThread {
    pub engine: Worker,
    phase: Phase,
    /// If it is being woken: when it runs, and what epoll will tell it then.
    waking: Option<(Micros, Vec<Event>)>,
}

impl WorkerThread {
    pub fn new(engine: Worker) -> Self {
        Self { engine, phase: Phase::Sockets, waking: None }
    }
}

impl Node {
    /// How many threads the daemon has. Number 0 is the conductor, and also runs the errands.
    pub fn threads(&self) -> usize {
        1 + self.daemon.as_ref().map_or(0, |daemon| daemon.workers.len())
    }

    /// Whether a worker has been given a link.
    pub fn has_links(&self) -> bool {
        self.daemon.iter().flat_map(|it| &it.workers).any(|worker| worker.engine.has_links())
    }

    /// Lets a thread take a step if it would be awake, and says whether it was. The links that the
    /// conductor wants made are added to `dials`.
    pub fn step(&mut self, thread: usize, dials: &mut Vec<Dial>) -> bool {
        match (&self.daemon, thread) {
            _ if self.resumes_at > self.clock.now() => false,
            (None, _) => {
                self.start();
                true
            }
            (Some(_), 0) => {
                self.conductor_resumes_at <= self.clock.now() && self.step_conductor(dials)
            }
            (Some(daemon), _) => thread <= daemon.workers.len() && self.step_worker(thread - 1),
        }
    }

    fn step_conductor(&mut self, dials: &mut Vec<Dial>) -> bool {
        let (now, instant) = (self.clock.now(), self.clock.instant());
        let daemon = self.daemon.as_mut().expect("it is running");
        if daemon.errand_ends_at().is_some_and(|at| at <= now) {
            let (_, errand) = daemon.post.errands.lock().pop_front().expect("one is due");
            self.call(|_, _| errand());
            return true;
        }
        match daemon.stopping {
            Some(Stopping::Flushing { until }) if now >= until || daemon.engine.is_flushed() => {
                self.call(|daemon, _| {
                    daemon.engine.peers.close_gate(instant);
                    daemon.post.mail.iter().for_each(|mail| mail.lock().push(Mail::Stop));
                    daemon.stopping = Some(Stopping::ClosingLinks);
                });
                return true;
            }
            Some(Stopping::ClosingLinks) => {
                let is_busy = daemon.post.mail.iter().any(|mail| !mail.lock().is_empty())
                    || daemon.workers.iter().any(|worker| worker.engine.has_links());
                if !is_busy {
                    self.exit();
                }
                return !is_busy;
            }
            _ => {}
        }
        if daemon.wants_frames.swap(false, Relaxed) {
            daemon.refill_at.get_or_insert(now + daemon.pace.registration);
        }
        if daemon.refill_at.take_if(|at| *at <= now).is_some() {
            daemon.pools.refill();
            return true;
        }
        let reports = std::mem::take(&mut *daemon.post.reports.lock());
        let is_dial_due = daemon.engine.peers.next_dial(instant).is_some_and(|at| at <= instant);
        if reports.is_empty() && now < daemon.next_tick && !is_dial_due {
            return false;
        }
        self.call(|Daemon { engine, next_tick, pools, .. }, stored| {
            for slot in reports.into_iter().filter_map(|report| engine.handle(report, instant)) {
                stored.sockets.remove(&slot);
            }
            if now >= *next_tick {
                *next_tick = now + SECOND;
                engine.tick(instant);
                pools.scan();
            }
            dials.extend(std::iter::from_fn(|| engine.peers.take_dial(instant)));
        });
        self.ends.retain(|end| !end.own().closed);
        true
    }

    /// What epoll would tell a worker now.
    fn take_events(&self, id: WorkerId) -> Vec<Event> {
        let mut events = Vec::new();
        for socket in self.stored.sockets.values() {
            let mut wire = socket.wire();
            if let Some((_, slot)) = wire.watcher.filter(|(worker, _)| *worker == id)
                && std::mem::take(&mut wire.has_event)
            {
                events.push(if wire.hung_up { Event::Closed(slot) } else { Event::Readable(slot) });
            }
        }
        for mut side in self.ends.iter().map(CableEnd::own) {
            if let Some((_, task)) = side.watcher.filter(|(worker, _)| *worker == id)
                && std::mem::take(&mut side.has_event)
            {
                events.push(Event::Link(task));
            }
        }
        events
    }

    fn step_worker(&mut self, index: usize) -> bool {
        let (now, daemon) = (self.clock.instant(), self.daemon.as_ref().expect("it is running"));
        let WorkerThread { engine: worker, phase, waking } = &daemon.workers[index];
        let mut events =
            if *phase == Phase::Sockets { self.take_events(WorkerId(index)) } else { vec![] };
        let is_running = *phase != Phase::Sockets || worker.is_polling();
        let is_woken = !events.is_empty()
            || waking.is_some()
            || !daemon.post.mail[index].lock().is_empty()
            || worker.next_deadline().is_some_and(|at| at <= now);
        if !is_running && !is_woken {
            return false;
        }
        let Daemon { workers, pace, .. } = self.daemon.as_mut().expect("it is running");
        if !is_running {
            let waking = &mut workers[index].waking;
            waking.get_or_insert((self.clock.now() + pace.wake_up, vec![])).1.append(&mut events);
            let Some((_, all)) = waking.take_if(|(at, _)| *at <= self.clock.now()) else {
                return false;
            };
            events = all;
        }
        let parts = if pace.splits_rounds { self.rng.usize(1..=3) } else { 3 };
        self.call(|Daemon { workers, post, pace, hca, .. }, _| {
            let _run = hca.run_worker();
            let WorkerThread { engine: worker, phase, .. } = &mut workers[index];
            for event in events {
                match event {
                    Event::Readable(slot) => worker.connection_readable(slot),
                    Event::Closed(slot) => worker.connection_closed(slot),
                    Event::Link(task) => worker.wake(task),
                }
            }
            let read_mail = |worker: &mut Worker| {
                let mail = std::mem::take(&mut *post.mail[index].lock());
                mail.into_iter().for_each(|mail| match mail {
                    Mail::Command(command) => worker.handle(command),
                    Mail::Wake(task) => worker.wake(task),
                    Mail::Stop => worker.stop(),
                });
            };
            for _ in 0..parts {
                match *phase {
                    Phase::Sockets => {
                        worker.begin_round(now, pace.poll_for);
                        read_mail(worker);
                        worker.serve_sockets();
                        *phase = Phase::Links;
                    }
                    Phase::Links => {
                        read_mail(worker);
                        worker.serve_links();
                        *phase = Phase::Connections;
                    }
                    Phase::Connections => {
                        worker.read_connections();
                        return *phase = Phase::Sockets;
                    }
                }
            }
        });
        true
    }

    /// When something next happens here without anybody's doing.
    pub fn next_deadline(&self) -> Option<Micros> {
        let changes = self.ends.iter().filter_map(CableEnd::next_change);
        let Some(daemon) = self.daemon.as_ref().filter(|_| self.is_running()) else {
            return changes.chain([self.resumes_at]).min();
        };
        let workers = daemon.workers.iter().filter_map(|worker| match worker.waking {
            Some((at, _)) => Some(at),
            None => worker.engine.next_deadline().map(|at| self.clock.micros_of(at)),
        });
        let conductor = match daemon.stopping {
            Some(Stopping::ClosingLinks) => [None; 3],
            stopping => [
                Some(daemon.next_tick),
                daemon
                    .engine
                    .peers
                    .next_dial(self.clock.instant())
                    .map(|at| self.clock.micros_of(at)),
                stopping.and_then(|it| {
                    if let Stopping::Flushing { until } = it { Some(until) } else { None }
                }),
            ],
        };
        let others = conductor.into_iter().chain([daemon.refill_at, daemon.errand_ends_at()]);
        // A conductor that is held up reads its reports as soon as it goes on.
        let resumes_at = Some(self.conductor_resumes_at).filter(|&at| at > self.clock.now());
        workers.chain(changes).chain(resumes_at.or(others.flatten().min())).min()
    }
}
