//! Waits that carry on after a signal.

use std::io;

/// Makes `call` again whenever it gives `EINTR`.
///
/// `epoll_wait` and calls on a socket with a time-out give that even in a process without handlers.
/// A thread blocks all signals while it starts a child, so the kernel keeps a `SIGCHLD` that comes
/// just then, and wakes another test's thread with it.
pub fn uninterrupted<T, E: Into<io::Error>>(
    mut call: impl FnMut() -> Result<T, E>,
) -> io::Result<T> {
    loop {
        match call().map_err(Into::into) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::thread;

    use nix::sys::pthread::{pthread_kill, pthread_self};
    use nix::sys::signal::{SigHandler, Signal, signal};
    use rds_proto::client::Answer;
    use rustix::event::PollFlags;
    use socket2::{Domain, Socket, Type};

    use crate::{PATIENCE, Readiness, admin, raw_client, wait_until};

    static SIGNALS: AtomicUsize = AtomicUsize::new(0);

    extern "C" fn count(_: libc::c_int) {
        SIGNALS.fetch_add(1, Relaxed);
    }

    /// Runs `wait` on a connection that brings signals first, then an answer, then its end.
    fn under_signals(wait: impl FnOnce(&Socket)) {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None).unwrap();
        ours.set_read_timeout(Some(PATIENCE)).unwrap();
        let (waiter, enough) = (pthread_self(), SIGNALS.load(Relaxed) + 10);
        thread::scope(|scope| {
            scope.spawn(move || {
                wait_until("the signals to be handled", || {
                    pthread_kill(waiter, Signal::SIGUSR1).unwrap();
                    SIGNALS.load(Relaxed) >= enough
                });
                admin::send(&theirs, &Answer(Ok(())).encode(), &[]).unwrap();
            });
            wait(&ours);
        });
    }

    #[test]
    fn waits_for_a_daemon_outlast_signals() {
        // SAFETY: the handler only adds to an atomic.
        unsafe { signal(Signal::SIGUSR1, SigHandler::Handler(count)) }.unwrap();
        under_signals(|socket| assert!(admin::answer(socket).unwrap().is_empty()));
        under_signals(|socket| raw_client::wait_for_end(socket));
        under_signals(|socket| Readiness::of(socket).wait_for(PollFlags::IN));
    }
}
