//! `rdsctl top`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::Result;
use rds_proto::admin::{Session, SessionState, Status};
use rds_proto::counters::Counter;
use rds_text::terminal::escape_controls;
use rds_text::units::rounded_size;
use unicode_width::UnicodeWidthChar;

use crate::daemon::Daemon;
use crate::table::{Table, row};
use crate::{print, status, words};

#[derive(Debug, clap::Args)]
pub struct Flags {
    /// The time between updates
    #[arg(short, long, value_name = "TIME", default_value = "1s")]
    #[arg(value_parser = words::positive_duration)]
    interval: Duration,

    /// Stop after this many updates
    #[arg(short = 'n', short_alias = 'c', long, value_name = "N")]
    count: Option<u64>,
}

/// The lines of a frame that are not rows, and one for the cursor.
const FRAME_LINES: usize = 9;
const SESSION_FLOW: [Counter; 4] =
    [Counter::MessagesSent, Counter::BytesSent, Counter::MessagesReceived, Counter::BytesReceived];
const SOCKET_FLOW: [Counter; 4] = [
    Counter::SocketMessagesSent,
    Counter::SocketBytesSent,
    Counter::SocketMessagesReceived,
    Counter::SocketBytesReceived,
];

type Counts = BTreeMap<String, u64>;

pub fn run(daemon: &Daemon, flags: &Flags) -> Result<()> {
    let (mut before, mut then) = (daemon.status()?, Instant::now());
    for _ in 0..flags.count.unwrap_or(u64::MAX) {
        std::thread::sleep(flags.interval);
        let (current, now) = (daemon.status()?, Instant::now());
        if current.pid != before.pid {
            // A restarted daemon's counters begin at 0 again.
            before = Status::default();
        }
        match terminal_size::terminal_size_of(std::io::stdout()) {
            Some((columns, lines)) => {
                let rows = usize::from(lines.0).saturating_sub(FRAME_LINES);
                print(overwrite_screen(
                    &frame(&before, &current, now - then, rows),
                    columns.0.into(),
                ))
            }
            None => print(frame(&before, &current, now - then, usize::MAX) + "\n"),
        }?;
        (before, then) = (current, now);
    }
    Ok(())
}

/// Draws over the last frame, since clearing first would flicker.
fn overwrite_screen(frame: &str, columns: usize) -> String {
    let mut screen = String::from("\x1b[H");
    for line in frame.lines() {
        let mut width = 0;
        screen.extend(line.chars().take_while(|character| {
            width += character.width().unwrap_or(0);
            width < columns
        }));
        screen += "\x1b[K\n";
    }
    screen + "\x1b[J"
}

/// Rates per second: messages sent, bytes sent, messages received and bytes received.
fn flow(counters: [Counter; 4], old: Option<&Counts>, new: &Counts, time: Duration) -> [u64; 4] {
    counters.map(|counter| {
        let read = |counts: &Counts| counts.get(counter.name()).copied().unwrap_or(0);
        words::per_second(read(new).saturating_sub(old.map_or(0, read)), time)
    })
}

fn cells([sent, sent_bytes, got, got_bytes]: [u64; 4]) -> Vec<String> {
    row![
        words::grouped(sent),
        rounded_size(sent_bytes),
        words::grouped(got),
        rounded_size(got_bytes)
    ]
}

/// Sorts rows that are congested or down first, and then the busiest.
fn rank(in_trouble: bool, flow: [u64; 4]) -> impl Ord {
    Reverse((in_trouble, flow[1] + flow[3], flow[0] + flow[2]))
}

fn frame(before: &Status, now: &Status, time: Duration, most_rows: usize) -> String {
    let key = |session: &Session| (session.local, session.remote, session.tos);
    let old: HashMap<_, _> = before.sessions.iter().map(|s| (key(s), &s.counters)).collect();
    let rate = |s: &Session| flow(SESSION_FLOW, old.get(&key(s)).copied(), &s.counters, time);
    let mut sessions: Vec<_> =
        now.sessions.iter().map(|session| (session, rate(session))).collect();
    sessions.sort_by_key(|&(s, flow)| {
        (rank(s.state != SessionState::Up || s.congested_ports > 0, flow), key(s))
    });

    let old: HashMap<_, _> = before.sockets.iter().map(|s| (s.inode, &s.counters)).collect();
    let mut sockets: Vec<_> = (now.sockets.iter())
        .map(|s| (s, flow(SOCKET_FLOW, old.get(&s.inode).copied(), &s.counters, time)))
        .collect();
    sockets.sort_by_key(|&(s, flow)| (rank(s.congested, flow), s.address, s.port));

    let session_rows = sessions.len().min(most_rows - sockets.len().min(most_rows / 2));
    // A narrow screen cuts lines short, so the state is in a column near the left.
    let session_table = Table::new(
        &[
            "REMOTE",
            "STATE",
            ">TX MSG/S",
            ">TX/S",
            ">RX MSG/S",
            ">RX/S",
            ">QUEUED",
            ">UNACKED",
            "LOCAL",
        ],
        sessions.iter().take(session_rows).map(|&(session, flow)| {
            let state = match session.congested_ports {
                1.. if session.state == SessionState::Up => "congested",
                _ => words::state(session.state),
            };
            let [queued, unacknowledged] =
                [session.queued_bytes, session.unacknowledged_bytes].map(rounded_size);
            let names = row![status::remote(session), state];
            [names, cells(flow), row![queued, unacknowledged, session.local]].concat()
        }),
    );
    let socket_table = Table::new(
        &[
            "SOCKET",
            "STATE",
            "PROCESS",
            ">TX MSG/S",
            ">TX/S",
            ">RX MSG/S",
            ">RX/S",
            ">SEND Q",
            ">RECV Q",
        ],
        sockets.iter().take(most_rows - session_rows).map(|&(socket, flow)| {
            let state = if socket.congested { "congested" } else { "ok" };
            let names = row![words::binding(socket), state, words::owner(socket)];
            let queues = [socket.send_queue_bytes, socket.receive_queue_bytes].map(rounded_size);
            [names, cells(flow), queues.into()].concat()
        }),
    );
    let total = cells(flow(SOCKET_FLOW, Some(&before.counters), &now.counters, time));
    let problem = now.problems.first().map(|text| format!("PROBLEM: {}", escape_controls(text)));
    format!(
        "{}\nSockets send {} messages and {} a second, and receive {} and {}.\n{}\n\
         Sessions: {}\n{session_table}\nSockets: {}\n{socket_table}",
        status::headline(now),
        total[0],
        total[1],
        total[2],
        total[3],
        problem.unwrap_or_default(),
        sessions.len(),
        sockets.len(),
    )
}

#[cfg(test)]
mod tests {
    use rds_proto::admin::Socket;

    use super::*;

    fn status(sent: [u64; 3]) -> Status {
        let socket = |(port, sent): (u16, u64)| Socket {
            address: Some([192, 0, 2, 1].into()),
            port,
            inode: port.into(),
            congested: port == 3,
            counters: [(Counter::SocketMessagesSent.name().into(), sent)].into(),
            ..Socket::default()
        };
        Status { sockets: (1..).zip(sent).map(socket).collect(), ..Status::default() }
    }

    #[test]
    fn rates_are_differences_and_a_small_screen_keeps_the_congested_and_the_busiest() {
        let text =
            frame(&status([900, 100, 0]), &status([910, 4100, 0]), Duration::from_secs(2), 2);
        let rows: Vec<Vec<_>> = (text.lines().filter(|line| line.contains("192.0.2.1")))
            .map(|line| line.split_whitespace().take(4).collect())
            .collect();
        assert_eq!(
            rows,
            [["192.0.2.1:3", "congested", "[0]", "0"], ["192.0.2.1:2", "ok", "[0]", "2,000"]]
        );
        assert_eq!(text.lines().count(), FRAME_LINES - 1 + 2);
    }
}
