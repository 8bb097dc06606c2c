//! The old supervisor's last child, which hands the descriptor store's contents to a successor.
//!
//! It may be killed anywhere, and the next child then does the same. The successor's `All` is never
//! taken from the queue, so each of them knows whether a successor may be using the state.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::Context;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::getppid;

use super::wire::{BATCH_DESCRIPTORS, Message, Wire};
use crate::service::Manager;

/// Clients wait meanwhile, and a new one gives up after 10 s.
const PATIENCE: Duration = Duration::from_secs(5);

/// Says whether the successor serves. If so, the supervisor is stopping. If not, the state is free.
pub fn hand_over(
    successor: &Wire,
    descriptors: &[(String, OwnedFd)],
    manager: &Manager,
) -> anyhow::Result<bool> {
    let supervisor = getppid();
    if let Err(error) = send_all(successor, descriptors, manager) {
        successor.hang_up();
        tracing::warn!("the new supervisor did not take the state, so this one goes on: {error}");
        return Ok(false);
    }
    // From here on only the successor's end frees the state. This fails only if that has come, or
    // if the queue is full of the same message.
    let _ = successor.send(&Message::Go, &[]);
    tracing::info!("the new supervisor has the state; waiting for its daemon to start");
    if !successor.wait_for_verdict(manager) {
        tracing::warn!("the new supervisor ended before it served, so this one goes on");
        return Ok(false);
    }
    tracing::info!("the new supervisor serves; stopping this one");
    kill(supervisor, Signal::SIGTERM).context("cannot stop the supervisor")?;
    // Its answer shows that it will start no other child.
    let answer = SigSet::from(Signal::SIGTERM);
    answer.thread_block()?;
    answer.wait()?;
    Ok(true)
}

fn send_all(
    successor: &Wire,
    descriptors: &[(String, OwnedFd)],
    manager: &Manager,
) -> io::Result<()> {
    if successor.peek() == Some(Message::All) {
        return Ok(());
    }
    successor.send(&Message::Total(descriptors.len()), &[])?;
    let mut batches = descriptors.chunks(BATCH_DESCRIPTORS);
    loop {
        successor.wait(PATIENCE, manager)?;
        if successor.peek() == Some(Message::All) {
            return Ok(());
        }
        let ((Message::More, _), Some(batch)) = (successor.receive()?, batches.next()) else {
            return Err(ErrorKind::InvalidData.into());
        };
        let (names, fds): (_, Vec<_>) =
            batch.iter().map(|(name, fd)| (name.clone(), fd.as_fd())).unzip();
        successor.send(&Message::Batch(names), &fds)?;
    }
}
