//! Lines on their way to a log that may stop taking them.
//!
//! Only one thread writes, so only it can hang. No flag could do that job: `O_NONBLOCK` does nothing
//! for a file, and would reach every process that shares the stream.

use std::collections::VecDeque;
use std::io;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const MAX_BYTES: usize = 256 << 10;
/// Threads wait for their lines, so that a kill loses none, but for at most this in each `PERIOD`.
const WAIT_PER_PERIOD: Duration = Duration::from_millis(250);
const PERIOD: Duration = Duration::from_secs(10);
/// A flush gives up when one write has taken this long, or after `LONGEST_FLUSH` in all.
const STUCK_AFTER: Duration = Duration::from_secs(1);
const LONGEST_FLUSH: Duration = Duration::from_secs(3);

/// A bounded queue. When it is full the oldest lines make way, since the last say why a process ended.
#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    pushed: Condvar,
    written: Condvar,
}

#[derive(Default)]
struct State {
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
    /// When the write that is under way began.
    writing_since: Option<Instant>,
    dropped: u64,
    /// The dropped lines that the log has yet to be told of.
    unreported: u64,
    /// A wait has run out. Nobody waits again until the log has caught up.
    is_behind: bool,
    period_start: Option<Instant>,
    waited: Duration,
}

impl State {
    fn is_idle(&self) -> bool {
        self.lines.is_empty() && self.writing_since.is_none()
    }

    fn pop(&mut self) -> Option<Vec<u8>> {
        self.lines.pop_front().inspect(|line| self.bytes -= line.len())
    }

    fn count_drop(&mut self) {
        self.dropped += 1;
        self.unreported += 1;
    }

    /// How long a thread may wait for its line.
    fn patience(&mut self, now: Instant) -> Duration {
        if self.period_start.is_none_or(|start| now - start >= PERIOD) {
            (self.period_start, self.waited) = (Some(now), Duration::ZERO);
        }
        if self.is_behind { Duration::ZERO } else { WAIT_PER_PERIOD.saturating_sub(self.waited) }
    }
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_until_idle<'a>(
        &self,
        state: MutexGuard<'a, State>,
        limit: Duration,
    ) -> MutexGuard<'a, State> {
        let waited = self.written.wait_timeout_while(state, limit, |state| !state.is_idle());
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Adds a line. While the log keeps up, the line is written before this returns.
    pub fn push(&self, line: Vec<u8>) {
        let mut state = self.lock();
        if state.bytes + line.len() > MAX_BYTES {
            // Half goes at once, so that a slow log has a few gaps and not one after each line.
            while state.bytes > MAX_BYTES / 2 {
                state.pop();
                state.count_drop();
            }
        }
        state.bytes += line.len();
        state.lines.push_back(line);
        self.pushed.notify_one();
        let start = Instant::now();
        let patience = state.patience(start);
        if !patience.is_zero() {
            state = self.wait_until_idle(state, patience);
            state.waited += start.elapsed();
            state.is_behind = !state.is_idle();
        }
    }

    /// Waits until all is written, unless the log is stuck or very slow.
    pub fn flush(&self) {
        let (mut state, end) = (self.lock(), Instant::now() + LONGEST_FLUSH);
        while !state.is_idle() {
            let now = Instant::now();
            let limit = end.min(state.writing_since.unwrap_or(now) + STUCK_AFTER);
            if limit <= now {
                return;
            }
            state = self.wait_until_idle(state, limit - now);
        }
    }

    /// How many lines were never written.
    pub fn dropped(&self) -> u64 {
        self.lock().dropped
    }

    /// The writer's work. `notice` makes the line that stands for a number of dropped ones.
    pub fn write_for_ever(
        &self,
        mut write: impl FnMut(&[u8]) -> io::Result<()>,
        notice: impl Fn(u64) -> Vec<u8>,
    ) -> ! {
        let mut state = self.lock();
        loop {
            let Some(line) = state.pop() else {
                state.is_behind = false;
                self.written.notify_all();
                state = self.pushed.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let gap = state.unreported;
            state.writing_since = Some(Instant::now());
            drop(state);
            let is_gap_reported = gap == 0 || write(&notice(gap)).is_ok();
            let is_written = is_gap_reported && write(&line).is_ok();
            state = self.lock();
            state.writing_since = None;
            if is_gap_reported {
                state.unreported -= gap;
            }
            if !is_written {
                state.count_drop();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    fn start(write: impl FnMut(&[u8]) -> io::Result<()> + Send + 'static) -> &'static Queue {
        let queue: &Queue = Box::leak(Box::default());
        thread::spawn(|| queue.write_for_ever(write, |count| format!("dropped {count}").into()));
        queue
    }

    #[test]
    fn a_stuck_log_keeps_the_last_lines_and_is_told_once_of_the_rest() {
        const LINES: u64 = 10_000;
        let (log, reader) = mpsc::sync_channel(0);
        let (begun, has_begun) = mpsc::channel();
        let queue = start(move |line| {
            begun.send(()).unwrap();
            log.send(String::from_utf8_lossy(line).into_owned()).map_err(io::Error::other)
        });
        queue.push(b"first".into());
        has_begun.recv().unwrap();
        for number in 0..LINES {
            queue.push(format!("{number:100}").into());
            assert!(queue.lock().bytes <= MAX_BYTES);
        }
        queue.flush();

        let dropped = queue.dropped();
        assert_eq!(reader.recv().unwrap(), "first");
        assert_eq!(reader.recv().unwrap(), format!("dropped {dropped}"));
        for number in dropped..LINES {
            assert_eq!(reader.recv().unwrap(), format!("{number:100}"));
        }
        queue.push(b"last".into());
        assert_eq!(reader.recv().unwrap(), "last");
    }

    #[test]
    fn lines_that_a_full_disk_refused_are_counted() {
        let ((log, reader), mut refusals) = (mpsc::channel(), 0..2);
        let queue = start(move |line| match refusals.next() {
            Some(_) => Err(io::ErrorKind::StorageFull.into()),
            None => log.send(line.to_vec()).map_err(io::Error::other),
        });
        ["a", "b", "c"].into_iter().for_each(|line| queue.push(line.into()));
        assert_eq!(Vec::from_iter(reader.iter().take(2)), [&b"dropped 2"[..], b"c"]);
        assert_eq!(queue.dropped(), 2);
    }

    #[test]
    fn a_slow_log_is_waited_for_only_a_little_in_each_period() {
        let (mut state, start) = (State::default(), Instant::now());
        assert_eq!(state.patience(start), WAIT_PER_PERIOD);
        state.waited = WAIT_PER_PERIOD;
        assert_eq!(state.patience(start + PERIOD / 2), Duration::ZERO);
        assert_eq!(state.patience(start + PERIOD), WAIT_PER_PERIOD);
    }
}
