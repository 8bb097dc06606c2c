//! The sockets that wait for room in a live session's log. Each user's sockets take turns, so that
//! neither many short messages nor lucky timing can starve another socket.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rdsd_store::{Exhausted, Principal, SocketId};

struct Line {
    sockets: VecDeque<SocketId>,
    /// What last refused one of them.
    limit: Exhausted,
    /// Whether the first has logged a message since it became first.
    first_was_served: bool,
}

#[derive(Default)]
pub struct Turns {
    lines: BTreeMap<Principal, Line>,
    waiting: BTreeSet<SocketId>,
}

impl Turns {
    /// Calls `append` if it is the socket's turn. If not, or if that fails, the socket waits in line.
    #[inline(always)]
    pub fn take(
        &mut self,
        (user, socket): (Principal, SocketId),
        append: impl FnOnce() -> Result<(), Exhausted>,
    ) -> Result<(), Exhausted> {
        let result = match self.lines.get_mut(&user) {
            Some(line) if line.sockets[0] != socket => Err(line.limit),
            line => append().map(|()| line.into_iter().for_each(|it| it.first_was_served = true)),
        };
        result.inspect_err(|&limit| self.wait((user, socket), limit))
    }

    /// Whether no socket waits.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.lines.is_empty()
    }

    #[cold]
    fn wait(&mut self, (user, socket): (Principal, SocketId), limit: Exhausted) {
        let empty = Line { sockets: VecDeque::new(), limit, first_was_served: false };
        let line = self.lines.entry(user).or_insert(empty);
        line.limit = limit;
        if self.waiting.insert(socket) {
            line.sockets.push_back(socket);
        } else if line.sockets[0] == socket && std::mem::take(&mut line.first_was_served) {
            line.sockets.rotate_left(1);
        }
    }

    /// Takes a socket out of its line. If it was the first, returns the next.
    pub fn leave(&mut self, (user, socket): (Principal, SocketId)) -> Option<SocketId> {
        let line = self.lines.get_mut(&user).filter(|_| self.waiting.remove(&socket))?;
        let place = line.sockets.iter().position(|&waiting| waiting == socket)?;
        line.sockets.remove(place);
        let Some(&first) = line.sockets.front() else {
            self.lines.remove(&user);
            return None;
        };
        line.first_was_served &= place != 0;
        (place == 0).then_some(first)
    }

    /// The sockets whose turn it is.
    #[inline]
    pub fn firsts(&self) -> impl Iterator<Item = SocketId> {
        self.lines.values().map(|line| line.sockets[0])
    }
}
