//! `rdsctl send` and `rdsctl recv`: a pipe between hosts, or a message for each line.

use std::io::{self, BufRead, ErrorKind, IsTerminal, Read};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rds::MAX_MESSAGE_BYTES;
use rds_text::terminal::escape_controls;

use crate::daemon::{Daemon, Peer};
use crate::{print, words};

#[derive(Debug, clap::Args)]
pub struct SendFlags {
    /// Where to send
    #[arg(value_name = "PEER:PORT", value_parser = Peer::with_port)]
    to: Peer,

    /// The local address [default: the one that the route to the peer has]
    #[arg(short = 'I', long, value_name = "ADDRESS[:PORT]")]
    from: Option<Peer>,

    /// Send each line as a message. Otherwise the input goes as it comes, and an empty message
    /// marks its end
    #[arg(short, long)]
    lines: bool,

    /// Make every message but the last this long
    #[arg(short, long, value_name = "BYTES", conflicts_with = "lines")]
    #[arg(value_parser = words::message_size)]
    size: Option<usize>,

    /// Fail if the peer takes nothing for this long [default: wait for ever]
    #[arg(short = 'W', long, value_name = "TIME", value_parser = words::positive_duration)]
    timeout: Option<Duration>,
}

#[derive(Debug, clap::Args)]
pub struct ReceiveFlags {
    /// Where to receive
    #[arg(value_name = "ADDRESS:PORT", value_parser = Peer::with_port)]
    at: Peer,

    /// Print each message as a line. Otherwise messages are joined, and an empty one is the end
    #[arg(short, long)]
    lines: bool,

    /// Stop after this many messages
    #[arg(short, short_alias = 'n', long, value_name = "N")]
    count: Option<u64>,

    /// Fail if nothing comes for this long [default: wait for ever]
    #[arg(short = 'W', long, value_name = "TIME", value_parser = words::positive_duration)]
    timeout: Option<Duration>,
}

/// Repeats a call that was interrupted, as happens when the process is stopped and continued.
pub fn retry_interrupted<T>(mut call: impl FnMut() -> rds::Result<T>) -> rds::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

pub fn send(daemon: &Daemon, flags: &SendFlags) -> Result<()> {
    ensure!(flags.size != Some(0), "--size must be at least 1");
    let route = daemon.route(&flags.to, flags.from.as_ref())?;
    let socket = daemon.bind(route.local)?;
    socket.set_write_timeout(flags.timeout)?;
    let context = || format!("cannot send to {}{}", flags.to, daemon.last_error_suffix(route));
    let mut input = io::BufReader::with_capacity(MAX_MESSAGE_BYTES, io::stdin().lock());
    let mut message = Vec::new();
    loop {
        let more = read_message(&mut input, flags, &mut message).context("standard input")?;
        if more || !flags.lines {
            retry_interrupted(|| socket.send_to(&message, route.remote)).with_context(context)?;
        }
        if !more {
            return retry_interrupted(|| socket.flush()).with_context(context);
        }
    }
}

/// Reads the next message. At the end of the input it returns false, with `message` empty.
fn read_message(
    input: &mut impl BufRead,
    flags: &SendFlags,
    message: &mut Vec<u8>,
) -> Result<bool> {
    message.clear();
    let length = if flags.lines {
        let length = input.take(MAX_MESSAGE_BYTES as u64 + 1).read_until(b'\n', message)?;
        message.pop_if(|last| *last == b'\n');
        ensure!(message.len() <= MAX_MESSAGE_BYTES, "a line is longer than a message's 1 MiB");
        length
    } else if let Some(size) = flags.size {
        input.take(size as u64).read_to_end(message)?
    } else {
        message.extend(input.fill_buf()?);
        input.consume(message.len());
        message.len()
    };
    Ok(length > 0)
}

pub fn receive(daemon: &Daemon, flags: &ReceiveFlags) -> Result<()> {
    let socket = daemon.bind(&flags.at.candidates()[..])?;
    socket.set_read_timeout(flags.timeout)?;
    let to_terminal = io::stdout().is_terminal();
    let mut buffer = vec![0; rds::MAX_RECEIVED_BYTES + 1];
    for _ in 0..flags.count.unwrap_or(u64::MAX) {
        let mut length = retry_interrupted(|| socket.recv(&mut buffer))?;
        if flags.lines {
            buffer[length] = b'\n';
            length += 1;
        }
        match &buffer[..length] {
            [] => break,
            bytes if to_terminal => print(escape_for_terminal(bytes))?,
            bytes => print(bytes)?,
        }
    }
    Ok(())
}

/// Escapes every control character but newlines and tabs.
fn escape_for_terminal(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    let line = |line: &str| line.split('\t').map(escape_controls).collect::<Vec<_>>().join("\t");
    text.split('\n').map(line).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_terminal_gets_lines_and_tabs_but_no_escapes() {
        assert_eq!(super::escape_for_terminal(b"a\tb\n\x1b[2J\r\n"), "a\tb\n\\u{1b}[2J\\r\n");
    }
}
