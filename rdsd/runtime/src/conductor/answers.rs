//! Bounds the answers that clients have yet to finish with.
//!
//! The descriptors in an unread answer count against the daemon's limit on descriptors in flight, and
//! cannot be taken back. So each answer counts against its user until it has been read.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use rdsd_store::Principal;

use super::ANSWERS;
use super::reply::Reply;
use crate::channel::Channel;
use crate::shares;

const REPLY_BYTES_PER_USER: usize = 32 << 20;
/// All users together may have what this many may have each.
const FULL_SHARES: usize = 4;

struct Outstanding {
    connection: Arc<Channel>,
    /// It is kept until the connection ends, since the client reads it after the answer.
    reply: Option<Reply>,
}

impl Outstanding {
    /// Says whether the client has finished with it, and if so frees its memory.
    fn settle(&self) -> bool {
        let is_finished = self.connection.is_answer_read()
            && (self.reply.is_none() || self.connection.has_ended());
        if let (true, Some(reply)) = (is_finished, &self.reply) {
            reply.empty();
        }
        is_finished
    }
}

/// The outstanding answers of each user.
#[derive(Default)]
pub(super) struct Answers(BTreeMap<Principal, Vec<Outstanding>>);

fn fits<'a>(answers: impl Iterator<Item = &'a Outstanding>, user_shares: usize) -> bool {
    let (count, bytes) = answers.fold((0, 0), |(count, bytes), answer| {
        (count + 1, bytes + answer.reply.as_ref().map_or(0, Reply::bytes))
    });
    count < user_shares * shares::answers_per_user() && bytes < user_shares * REPLY_BYTES_PER_USER
}

impl Answers {
    /// Whether `user` may be given another answer. One who has none outstanding always may.
    pub fn has_room_for(&mut self, user: Principal) -> bool {
        let Some(own) = self.0.get_mut(&user) else { return true };
        own.retain(|answer| !answer.settle());
        own.is_empty() || fits(own.iter(), 1) && fits(self.0.values().flatten(), FULL_SHARES)
    }

    /// Counts the answer that has made a socket of `connection`.
    pub fn add_attached(&mut self, user: Principal, connection: Arc<Channel>) {
        self.0.entry(user).or_default().push(Outstanding { connection, reply: None });
    }

    /// Counts an answer on a connection that has no further use, and keeps that open meanwhile.
    pub fn add_final(
        &mut self,
        user: Principal,
        connection: Arc<Channel>,
        reply: Option<Reply>,
        registry: &Registry,
    ) {
        match reply {
            Some(_) => connection.end_input(),
            None => connection.hang_up(),
        }
        // Without the event, the next tick settles it.
        let source = &mut SourceFd(&connection.as_fd().as_raw_fd());
        let _ = registry.register(source, ANSWERS, Interest::WRITABLE);
        self.0.entry(user).or_default().push(Outstanding { connection, reply });
    }

    /// Forgets the answers that clients have finished with.
    pub fn settle(&mut self) {
        self.0.retain(|_, answers| {
            answers.retain(|answer| !answer.settle());
            !answers.is_empty()
        });
    }
}
