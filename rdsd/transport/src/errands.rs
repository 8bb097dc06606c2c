//! A thread for calls that may take long, so that no thread with other work has to wait for them.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rdsd_base::Errand;

#[derive(Default)]
struct Backlog {
    /// In the order in which they are due.
    errands: Mutex<VecDeque<(Instant, Errand)>>,
    has_changed: Condvar,
    /// When the errand that is being run began.
    began: Mutex<Option<Instant>>,
}

/// Runs errands one at a time. The thread lasts as long as the process, since nothing could end a
/// call that hangs.
#[derive(Clone)]
pub struct Errands(Arc<Backlog>);

impl Errands {
    /// Starts the thread.
    pub fn start(name: &str) -> io::Result<Self> {
        let errands = Self(Arc::default());
        let backlog = Arc::clone(&errands.0);
        std::thread::Builder::new().name(name.into()).spawn(move || backlog.work())?;
        Ok(errands)
    }

    /// Has `errand` run once `delay` has passed, and after all that are due before then.
    pub fn add(&self, delay: Duration, errand: Errand) {
        let (mut errands, due) = (self.0.errands.lock(), Instant::now() + delay);
        let index = errands.partition_point(|&(other, _)| other <= due);
        errands.insert(index, (due, errand));
        drop(errands);
        self.0.has_changed.notify_one();
    }

    /// How many errands have yet to begin.
    pub fn waiting(&self) -> usize {
        self.0.errands.lock().len()
    }

    /// How long the present errand has taken so far, if there is one.
    pub fn busy_for(&self) -> Option<Duration> {
        self.0.began.lock().map(|began| began.elapsed())
    }
}

impl Backlog {
    fn work(&self) {
        let mut errands = self.errands.lock();
        loop {
            match errands.front() {
                None => self.has_changed.wait(&mut errands),
                Some(&(due, _)) if due > Instant::now() => {
                    self.has_changed.wait_until(&mut errands, due);
                }
                Some(_) => {
                    let (_, errand) = errands.pop_front().expect("it was just seen");
                    *self.began.lock() = Some(Instant::now());
                    MutexGuard::unlocked(&mut errands, errand);
                    *self.began.lock() = None;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn errands_run_in_the_order_in_which_they_are_due() {
        let (errands, (done, order)) = (Errands::start("test").unwrap(), mpsc::channel());
        let (start, delay) = (Instant::now(), Duration::from_millis(20));
        for (number, delay) in
            [(0, Duration::MAX / 4), (1, Duration::ZERO), (2, Duration::ZERO), (3, delay)]
        {
            let done = done.clone();
            errands.add(delay, Box::new(move || done.send(number).unwrap()));
        }
        assert_eq!(order.iter().take(3).collect::<Vec<_>>(), [1, 2, 3]);
        assert!(start.elapsed() >= delay);
        assert_eq!(errands.waiting(), 1);
    }

    #[test]
    fn only_an_errand_that_is_running_counts_as_busy() {
        let (errands, (release, released)) = (Errands::start("test").unwrap(), mpsc::channel());
        let wait_until = |holds: fn(Option<Duration>) -> bool| {
            let pause = |_| std::thread::sleep(Duration::from_millis(1));
            assert!((0..60_000).map(pause).any(|()| holds(errands.busy_for())));
        };
        errands.add(Duration::ZERO, Box::new(move || released.recv().unwrap()));
        wait_until(|time| time > Some(Duration::from_millis(5)));
        release.send(()).unwrap();
        wait_until(|time| time.is_none());
    }
}
