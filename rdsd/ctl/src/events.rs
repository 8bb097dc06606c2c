//! `rdsctl events`.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use rds_proto::admin::{Event, Request};
use rds_text::terminal::escape_controls;

use crate::daemon::Daemon;
use crate::{print, words};

#[derive(Debug, clap::Args)]
pub struct Flags {
    /// Go on printing events as they happen, across restarts of the daemon
    #[arg(short, long)]
    follow: bool,

    /// Print each event as a line of JSON
    #[arg(long)]
    json: bool,
}

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);

pub fn run(daemon: &Daemon, flags: &Flags) -> Result<()> {
    let mut last = None;
    loop {
        let mut events = since(daemon, last.as_ref())?;
        for event in &events {
            print(if flags.json {
                words::escape_json(&serde_json::to_string(event)?)
            } else {
                line(event)
            })?;
        }
        if !flags.follow {
            return Ok(());
        }
        last = events.pop().or(last);
        std::thread::sleep(FOLLOW_INTERVAL);
    }
}

/// The events after `last`. A restarted daemon numbers its events from the start again, so this
/// asks for `last` too. If the daemon no longer has it, every event that it has is new.
fn since(daemon: &Daemon, last: Option<&Event>) -> rds::Result<Vec<Event>> {
    let after =
        |after| rds_client::admin::query::<Vec<Event>>(&daemon.path, &Request::Events { after });
    let Some(last) = last else { return after(0) };
    let mut events = after(last.number.saturating_sub(1))?;
    match events.first() {
        Some(first) if (first.number, first.unix_millis) == (last.number, last.unix_millis) => {
            Ok(events.split_off(1))
        }
        _ => after(0),
    }
}

fn line(event: &Event) -> String {
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(event.unix_millis);
    let text = format!("{:6}  {}: {}", event.kind, event.subject, event.text);
    format!("{}  {}\n", humantime::format_rfc3339_millis(time), escape_controls(&text))
}
