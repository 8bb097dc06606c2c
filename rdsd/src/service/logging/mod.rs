//! Log lines on standard error: with a time for people, or with a priority for journald.

mod queue;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt::{self, Write as _};
use std::io::{self, Write as _};
use std::os::fd::AsFd;
use std::panic::{self, PanicHookInfo};
use std::sync::{LazyLock, OnceLock};
use std::{env, thread};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, SigmaskHow};
use rds_text::terminal::escape_controls;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{EnvFilter, LevelFilter};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use self::queue::Queue;
use super::handover;

const WRITER_STACK_BYTES: usize = 128 << 10;

/// Set once a thread serves it.
static QUEUE: OnceLock<&Queue> = OnceLock::new();

/// Sends `tracing`'s events to standard error, filtered by `RUST_LOG`, along with panics and what C
/// libraries print. A log that is not read holds up none of them. Call it once.
pub fn start_logging() {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter.from_env_lossy())
        .with_writer(|| Log)
        // Otherwise a failed write to standard error is reported on standard error, which panics.
        .log_internal_errors(false)
        .event_format(Line)
        .init();
    if let Err(error) = start_writer() {
        tracing::warn!("cannot start a thread for the log, so it must always be read: {error}");
    }
    panic::set_hook(Box::new(log_panic));
    handover::divert_c_stderr(|text| log_lines(Level::WARN, text));
}

/// Waits for the last lines to be written, but not for a log that is stuck. Call it before exiting.
pub fn flush_log() {
    QUEUE.get().inspect(|queue| queue.flush());
}

/// How many lines this process has dropped because its log did not take them.
pub fn dropped_log_lines() -> u64 {
    QUEUE.get().map_or(0, |queue| queue.dropped())
}

fn start_writer() -> io::Result<()> {
    let queue: &Queue = Box::leak(Box::default());
    let notice = |count| {
        let text = format!("dropped {count} log lines, because the log did not take them");
        format_line(Level::WARN, &text).into_bytes()
    };
    // The writer is born with every signal blocked, so it takes none that another thread awaits.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let writer = thread::Builder::new().name("rdsd-log".into()).stack_size(WRITER_STACK_BYTES);
    let started = writer.spawn(move || queue.write_for_ever(write_to_stderr, notice));
    mask.thread_set_mask()?;
    started.map(|_| _ = QUEUE.set(queue))
}

/// Takes no lock, and waits even if another process has made the stream non-blocking.
fn write_to_stderr(mut bytes: &[u8]) -> io::Result<()> {
    let stderr = io::stderr();
    while !bytes.is_empty() {
        match nix::unistd::write(&stderr, bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::EAGAIN | Errno::EINTR) => {
                _ = poll(&mut [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE);
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

/// Takes one whole line in each write.
struct Log;

impl io::Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        match QUEUE.get() {
            Some(queue) => queue.push(line.to_vec()),
            None => write_to_stderr(line)?,
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Logs whatever the filter says.
fn log_lines(level: Level, text: &str) {
    for line in text.lines().filter(|line| !line.is_empty()) {
        let _ = Log.write_all(format_line(level, line).as_bytes());
    }
}

/// The standard hook would write to the log itself, and a stuck one would keep off the abort.
fn log_panic(panic: &PanicHookInfo) {
    let thread = thread::current();
    log_lines(Level::ERROR, &format!("thread '{}' {panic}", thread.name().unwrap_or("<unnamed>")));
    let backtrace = Backtrace::capture();
    if backtrace.status() == BacktraceStatus::Captured {
        log_lines(Level::ERROR, &backtrace.to_string());
    }
    flush_log();
}

/// Whether standard error is the stream that `JOURNAL_STREAM` names. That the variable is set
/// proves nothing, because programs whose output goes elsewhere inherit it too.
fn writes_to_journal() -> bool {
    env::var("JOURNAL_STREAM").is_ok_and(|named| {
        let stream = nix::sys::stat::fstat(io::stderr());
        stream.is_ok_and(|stream| named == format!("{}:{}", stream.st_dev, stream.st_ino))
    })
}

/// One line, whatever `text` holds.
fn format_line(level: Level, text: &str) -> String {
    static FOR_JOURNAL: LazyLock<bool> = LazyLock::new(writes_to_journal);
    let text = escape_controls(text.trim_end());
    if *FOR_JOURNAL {
        return format!("<{}>{text}\n", syslog_priority(level));
    }
    let mut time = String::new();
    let _ = SystemTime.format_time(&mut Writer::new(&mut time));
    format!("{time} {level:>5} {text}\n")
}

/// One line for each event.
struct Line;

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<S, N>, mut out: Writer, event: &Event) -> fmt::Result {
        let (mut text, mut result) = (String::new(), Ok(()));
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            result = result.and(match field.name() {
                "message" => write!(text, "{value:?} "),
                name => write!(text, "{name}={value:?} "),
            });
        });
        result.and(out.write_str(&format_line(*event.metadata().level(), &text)))
    }
}

fn syslog_priority(level: Level) -> i32 {
    match level {
        Level::ERROR => libc::LOG_ERR,
        Level::WARN => libc::LOG_WARNING,
        Level::INFO => libc::LOG_INFO,
        _ => libc::LOG_DEBUG,
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;
    use std::os::unix::process::ExitStatusExt;
    use std::process::{self, Command, Stdio};
    use std::time::Duration;

    use nix::sys::signal::{Signal, raise};

    use super::*;

    const VICTIM: &str = "RDSD_TEST_PANIC";

    /// Ends at once after the hook, as the daemon does, but leaves no core.
    fn panic_after_many_lines() {
        start_logging();
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            report(panic);
            raise(Signal::SIGKILL).unwrap();
        }));
        // A test of a hang must end too.
        thread::spawn(|| {
            thread::sleep(Duration::from_secs(60));
            process::exit(1)
        });
        (0..2000).for_each(|number| tracing::error!("{number:1000}"));
        panic!("last words");
    }

    #[test]
    fn a_panic_ends_the_process_and_is_logged_unless_the_log_is_stuck() {
        if env::var_os(VICTIM).is_some() {
            panic_after_many_lines();
        }
        for is_read in [true, false] {
            let (mut reader, log) = UnixStream::pair().unwrap();
            let mut victim = Command::new(env::current_exe().unwrap())
                .args(["--exact", thread::current().name().unwrap()])
                .envs([(VICTIM, "1"), ("RUST_LOG", "error")])
                .stdout(Stdio::null())
                .stderr(std::os::fd::OwnedFd::from(log))
                .spawn()
                .unwrap();
            let mut text = String::new();
            if is_read {
                reader.read_to_string(&mut text).unwrap();
                assert!(text.contains("panicked at") && text.contains("last words"));
            }
            assert_eq!(victim.wait().unwrap().signal(), Some(libc::SIGKILL));
        }
    }
}
