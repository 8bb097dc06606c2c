//! Why a stored state cannot be recovered.

use std::io;

use crate::layout::VERSION;

/// Why a stored state cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Unusable {
    #[error("its layout is version {0}, and this rdsd knows only version {VERSION}")]
    Version(u64),
    #[error("{0} recoveries in a row have failed")]
    KeepsFailing(u64),
    #[error("it is damaged: {0}")]
    Damaged(#[from] Damage),
    #[error("it cannot be opened: {0}")]
    Io(#[from] io::Error),
}

/// Something in a stored state that no daemon would have written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Damage {
    #[error("its magic number is wrong")]
    Magic,
    #[error("a redo record is impossible")]
    RedoRecord,
    #[error("a log is broken")]
    Log,
    #[error("a socket is in the wrong slot")]
    SocketSlot,
    #[error("two sockets have one port")]
    SharedPort,
    #[error("the congestion board is missing")]
    NoBoard,
    #[error("the congestion board has another layout")]
    BoardLayout,
}
