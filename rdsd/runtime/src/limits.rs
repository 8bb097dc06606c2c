//! What the daemon needs of `ulimit -f` and `ulimit -v`, at its start and afterwards.

use std::io;

use anyhow::Context;
use rds_proto::client::{Board, FILE_BYTES, MAPPING_BYTES};
use rdsd_store::layout::STATE_BYTES;
use rdsd_sys::{Heap, Limit, RESERVE_BYTES, check_room_to_map};
use rustix::fs::FileType;

use crate::post::Post;

#[global_allocator]
static HEAP: Heap = Heap;

/// A thread's stack, and what goes with it.
const THREAD_BYTES: u64 = 3 << 20;
/// The threads beside the workers.
const OTHER_THREADS: usize = 6;
/// A first start wants room for a few sockets, and for the first pools of an HCA.
const FIRST_USE_BYTES: u64 = 64 << 20;
/// No two starts use quite the same, and the amount that is named must do for the next.
const MARGIN_BYTES: u64 = 4 << 20;
/// The log is told that it is full while it still has this much room.
const LAST_LOG_BYTES: u64 = 64 << 10;

/// Raises the soft limits on file size and memory, and makes a file that reaches its limit an error
/// and not a signal. Call it first, in the supervisor too.
pub fn prepare_for_limits() {
    rdsd_sys::ignore_file_size_signal();
    Limit::ALL.into_iter().for_each(Limit::raise);
    if Limit::AddressSpace.bytes().is_some() {
        rdsd_sys::share_one_heap();
    }
}

/// Checks that the daemon can start, before it touches a stored state with that many sockets.
pub(crate) fn check_start(workers: usize, stored_sockets: Option<usize>) -> anyhow::Result<()> {
    let threads_bytes = (workers + OTHER_THREADS) as u64 * THREAD_BYTES;
    let own_bytes = (STATE_BYTES + size_of::<Board>()) as u64;
    let (file_bytes, more_bytes) = match stored_sockets {
        None => (STATE_BYTES as u64, threads_bytes + FIRST_USE_BYTES + RESERVE_BYTES),
        // A daemon that had filled its limit must be able to come back under it.
        Some(count) => (0, (count * MAPPING_BYTES) as u64 + threads_bytes.max(RESERVE_BYTES / 2)),
    };
    let in_memory =
        |limit: Limit, bytes| limit.check(bytes).map_err(|it| it.with_margin(MARGIN_BYTES));
    let checks = [
        Limit::FileSize.check(file_bytes),
        in_memory(Limit::AddressSpace, own_bytes + more_bytes),
        in_memory(Limit::Data, threads_bytes),
    ];
    let shortfalls: Vec<_> = checks.iter().filter_map(|it| Some(it.err()?.to_string())).collect();
    if shortfalls.is_empty() {
        return Ok(());
    }
    let what =
        if stored_sockets.is_some() { "recover the stored state, which is kept" } else { "start" };
    Err(anyhow::Error::msg(shortfalls.join("; "))).context(format!("cannot {what}"))
}

/// Names the limit that has kept a thread from starting.
pub(crate) fn explain_thread(error: io::Error) -> io::Error {
    match Limit::AddressSpace.check(THREAD_BYTES).and(Limit::Data.check(THREAD_BYTES)) {
        Err(shortfall) => shortfall.into(),
        Ok(()) if error.kind() == io::ErrorKind::WouldBlock => {
            io::Error::other(format!("{error}; see the limit on threads (ulimit -u, TasksMax=)"))
        }
        Ok(()) => error,
    }
}

/// The limits that have been reached.
#[derive(Default)]
pub(crate) struct Reached([Option<String>; 3]);

impl Reached {
    /// Looks again, and warns of each that is new.
    pub fn review(&mut self, post: &Post) {
        let for_sockets = |shortfall| format!("there is no room for more sockets: {shortfall}");
        let found = [
            Limit::FileSize.check(FILE_BYTES as u64).err().map(for_sockets),
            check_room_to_map(MAPPING_BYTES).err().map(for_sockets),
            full_log(),
        ];
        for (known, found) in self.0.iter_mut().zip(found) {
            if let (None, Some(problem)) = (&known, &found) {
                post.warn(problem);
            }
            *known = found;
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.0.iter().flatten().cloned()
    }
}

fn full_log() -> Option<String> {
    Limit::FileSize.bytes()?;
    let log = rustix::fs::fstat(io::stderr()).ok();
    let log = log.filter(|it| FileType::from_raw_mode(it.st_mode) == FileType::RegularFile)?;
    let shortfall = Limit::FileSize.check(log.st_size as u64 + LAST_LOG_BYTES).err()?;
    Some(format!("the log is full or nearly so, and lines that do not fit are lost: {shortfall}"))
}
