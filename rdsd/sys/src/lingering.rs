//! Cuts short the waits that the last close of a file can make.
//!
//! Whoever passes a descriptor chooses how long that is, with `SO_LINGER` or a terminal that does not
//! drain. It may be nested in the queue of another socket, out of reach. But a signal ends the wait.
#![allow(unsafe_code)]

use std::time::Duration;

use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

/// Nothing else uses it, and it is ignored by default.
const INTERRUPTION: Signal = Signal::SIGURG;
const LONGEST_WAIT: Duration = Duration::from_micros(500);

extern "C" fn do_nothing(_: libc::c_int) {}

/// Runs `close`, and interrupts each of its waits that a signal can end.
pub fn without_lingering<T>(close: impl FnOnce() -> T) -> T {
    let _timer = interrupt_this_thread()
        .inspect_err(|errno| tracing::debug!("cannot limit the time of a close: {errno}"));
    close()
}

fn interrupt_this_thread() -> nix::Result<Timer> {
    let action =
        SigAction::new(SigHandler::Handler(do_nothing), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler does nothing.
    unsafe { sigaction(INTERRUPTION, &action) }?;
    SigSet::from(INTERRUPTION).thread_unblock()?;
    let thread_id = nix::unistd::gettid().as_raw();
    let notify = SigevNotify::SigevThreadId { signal: INTERRUPTION, thread_id, si_value: 0 };
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(notify))?;
    timer.set(Expiration::Interval(LONGEST_WAIT.into()), TimerSetTimeFlags::empty())?;
    Ok(timer)
}
