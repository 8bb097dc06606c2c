//! A new supervisor's child, which asks a running daemon for the descriptor store's contents.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use nix::unistd::geteuid;
use rdsd_runtime::{ServiceManager, socket_file};
use rdsd_sys::without_lingering;

use super::wire::{Message, Wire};
use super::{Named, PREDECESSOR, door};
use crate::config::MAX_SHUTDOWN;
use crate::service::{Manager, STATE_NAME};

/// The running daemon flushes before it answers, and may be busy with another successor.
const PATIENCE: Duration = MAX_SHUTDOWN.saturating_add(Duration::from_secs(30));
/// The other side starts afresh when one of its processes ends in mid-exchange.
const ATTEMPTS: usize = 3;

/// Gives what the daemon at `socket` had stored, which is now stored here too. Gives nothing if no
/// daemon is there.
pub fn take_over(socket: &Path, manager: &Manager) -> anyhow::Result<Named> {
    let context = || format!("cannot take over from the rdsd at {}", socket.display());
    let mut attempts = 1..ATTEMPTS;
    loop {
        let Some(predecessor) = call(socket).with_context(context)? else { return Ok(Vec::new()) };
        tracing::info!("asking the rdsd at {} to hand over", socket.display());
        let mut received = Vec::new();
        let Err(error) = receive_all(&predecessor, &mut received, manager) else {
            return lodge_all(predecessor, received, manager).with_context(context);
        };
        // Clients may have left descriptors in their connections, and these copies may be the last.
        without_lingering(|| drop(received));
        if !is_broken_off(&error) || attempts.next().is_none() {
            return Err(error.context(context()));
        }
    }
}

fn is_broken_off(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    matches!(kind, Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe))
}

/// Connects to the door of the daemon at `socket`, if there is a daemon.
fn call(socket: &Path) -> anyhow::Result<Option<Wire>> {
    let wire = match door::knock(socket)? {
        Some(wire) => wire,
        None if socket_file::connect(socket).is_err() => return Ok(None),
        None => {
            // If this fails, the start that follows finds out why.
            let Ok(status) = rds_client::admin::status(socket) else { return Ok(None) };
            ensure!(
                status.has_store,
                "it is running without --supervise, so its state cannot outlive it; \
                 stop it or choose another --socket"
            );
            // A daemon that was starting has opened its door by the time that it answers.
            door::knock(socket)?.context(
                "it is running, but has no socket for a successor. If systemd runs it directly, \
                 then systemd holds its state and would start it again: use `systemctl restart \
                 rdsd`. If it is the first release's, install this rdsd in its place and send \
                 it SIGTERM first",
            )?
        }
    };
    // In a directory such as /tmp, anyone could have made the door.
    let (user, owner) = (wire.peer_user()?, fs::metadata(socket).map(|file| file.uid()).ok());
    ensure!(
        [Some(0), Some(geteuid().as_raw()), owner].contains(&Some(user)),
        "{} is served by user {user}, who does not own the socket",
        door::path(socket).display()
    );
    Ok(Some(wire))
}

fn receive_all(predecessor: &Wire, received: &mut Named, manager: &Manager) -> anyhow::Result<()> {
    let ask = |question| -> anyhow::Result<(Message, Vec<OwnedFd>)> {
        // A refusal may have come first, with a hang-up. It is still there to be read.
        let sent = predecessor.send(&question, &[]);
        predecessor.wait(PATIENCE, manager).context("it does not answer")?;
        let answer = predecessor.receive().context("it broke off")?;
        match answer.0 {
            Message::Refused(reason) => bail!(reason),
            _ => Ok(sent.map(|()| answer)?),
        }
    };
    let out_of_turn = || io::Error::new(ErrorKind::ConnectionReset, "it answered out of turn");
    let (Message::Total(total), _) = ask(Message::Hello)? else { bail!(out_of_turn()) };
    let room = manager.whole_capacity().unwrap_or(usize::MAX);
    ensure!(
        total < room,
        "it has {total} descriptors, and there is room for {} here; raise `ulimit -Hn`",
        room.saturating_sub(1)
    );
    while received.len() < total {
        match ask(Message::More)? {
            (Message::Batch(names), fds) if names.len() == fds.len() => {
                received.extend(names.into_iter().zip(fds));
            }
            _ => bail!(out_of_turn()),
        }
    }
    ensure!(ask(Message::All)?.0 == Message::Go, out_of_turn());
    Ok(())
}

fn lodge_all(predecessor: Wire, mut received: Named, manager: &Manager) -> anyhow::Result<Named> {
    // The connection goes first: it tells the supervisor to give up if this process ends. The state
    // goes last, because a daemon that finds no state discards whatever else it finds.
    manager.lodge(PREDECESSOR, &[predecessor.as_fd()])?;
    received.sort_by(|(a, _), (b, _)| (a == STATE_NAME, a).cmp(&(b == STATE_NAME, b)));
    for group in received.chunk_by(|(a, _), (b, _)| a == b) {
        manager.lodge(&group[0].0, &Vec::from_iter(group.iter().map(|(_, fd)| fd.as_fd())))?;
    }
    manager.note_state_is_lent();
    received.push((PREDECESSOR.into(), predecessor.into()));
    Ok(received)
}
