//! The tokens in a worker's epoll set.

use mio::Token;
use rdsd_store::{SessionSlot, Slot, SocketSlot};

/// What a token in a worker's epoll set stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The connection of the socket in this slot.
    Socket(SocketSlot),
    /// The link of the session in this slot.
    Link(SessionSlot),
    /// The worker's [`Notifier`](crate::Notifier) at this index.
    Notifier(usize),
}

impl Source {
    /// Its token.
    pub fn token(self) -> Token {
        Token(match self {
            Self::Socket(slot) => slot.index() << 2,
            Self::Link(slot) => slot.index() << 2 | 1,
            Self::Notifier(index) => index << 2 | 2,
        })
    }

    /// What `token` stands for, if [`Source::token`] made it.
    pub fn of(Token(token): Token) -> Option<Self> {
        match token & 3 {
            0 => SocketSlot::new(token >> 2).map(Self::Socket),
            1 => SessionSlot::new(token >> 2).map(Self::Link),
            2 => Some(Self::Notifier(token >> 2)),
            _ => None,
        }
    }
}
