//! The tokens in a worker's epoll set.

use mio::Token;
use rdsd_base::{LinkId, Task};
use rdsd_store::{SessionSlot, Slot, SocketSlot};

/// What a token in a worker's epoll set stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A socket's connection, or a link.
    Task(Task),
    /// The worker's [`Notifier`](crate::Notifier) at this index.
    Notifier(usize),
}

impl Source {
    /// Its token.
    pub fn token(self) -> Token {
        Token(match self {
            Self::Task(Task::Socket(slot)) => slot.index() << 3,
            Self::Task(Task::Link(slot)) => slot.index() << 3 | 1,
            Self::Notifier(index) => index << 3 | 2,
            Self::Task(Task::Standbys(slot)) => slot.index() << 3 | 3,
            Self::Task(Task::Vetting(LinkId(id))) => (id as usize) << 3 | 4,
        })
    }

    /// What `token` stands for, if [`Source::token`] made it.
    pub fn of(Token(token): Token) -> Option<Self> {
        match token & 7 {
            0 => SocketSlot::new(token >> 3).map(Task::Socket).map(Self::Task),
            1 => SessionSlot::new(token >> 3).map(Task::Link).map(Self::Task),
            2 => Some(Self::Notifier(token >> 3)),
            3 => SessionSlot::new(token >> 3).map(Task::Standbys).map(Self::Task),
            4 => Some(Self::Task(Task::Vetting(LinkId(token as u64 >> 3)))),
            _ => None,
        }
    }
}
