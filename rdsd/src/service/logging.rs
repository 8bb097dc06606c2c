//! Log lines on standard error: with a time for people, or with a priority for journald.

use std::fmt::{self, Write};
use std::{env, io};

use rds_text::terminal::escape_controls;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{EnvFilter, LevelFilter};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// Sends `tracing`'s events to standard error, filtered by `RUST_LOG`. Call it once.
pub fn start_logging() {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter.from_env_lossy())
        .with_writer(io::stderr)
        // Otherwise a failed write to standard error is reported on standard error, which panics.
        .log_internal_errors(false)
        .event_format(Line { for_journal: writes_to_journal() })
        .init();
}

/// Whether standard error is the stream that `JOURNAL_STREAM` names. That the variable is set
/// proves nothing, because programs whose output goes elsewhere inherit it too.
fn writes_to_journal() -> bool {
    let stream =
        nix::sys::stat::fstat(io::stderr()).map(|to| format!("{}:{}", to.st_dev, to.st_ino));
    stream.is_ok_and(|stream| env::var("JOURNAL_STREAM") == Ok(stream))
}

/// One line for each event, whatever text the event holds.
struct Line {
    for_journal: bool,
}

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<S, N>, mut out: Writer, event: &Event) -> fmt::Result {
        let level = *event.metadata().level();
        if self.for_journal {
            write!(out, "<{}>", syslog_priority(level))?;
        } else {
            SystemTime.format_time(&mut out)?;
            write!(out, " {level:>5} ")?;
        }
        let (mut text, mut result) = (String::new(), Ok(()));
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            result = result.and(match field.name() {
                "message" => write!(text, "{value:?} "),
                name => write!(text, "{name}={value:?} "),
            });
        });
        result.and(writeln!(out, "{}", escape_controls(text.trim_end())))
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
