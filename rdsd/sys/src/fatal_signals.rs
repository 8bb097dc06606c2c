//! Counts the daemon's crashes in the stored state. If that state makes every new process crash
//! too, the count lets the daemon give it up. SIGKILL cannot be caught, and so never counts.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU64};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::SharedFile;

static COUNT: AtomicPtr<AtomicU64> = AtomicPtr::new(std::ptr::null_mut());

extern "C" fn count_and_die(signal: libc::c_int) {
    // SAFETY: the pointer is null, or names a word of a mapping that is never unmapped.
    if let Some(count) = unsafe { COUNT.swap(std::ptr::null_mut(), SeqCst).as_ref() } {
        count.fetch_add(1, SeqCst);
    }
    // SAFETY: `raise` is async-signal-safe. The handler has been reset, so this ends the process.
    unsafe { libc::raise(signal) };
}

/// From now on, an abort or a memory fault adds 1 to the word at `offset` of `file`.
pub fn count_fatal_signals(file: &Arc<SharedFile>, offset: usize) -> nix::Result<()> {
    // A handler may be running on another thread at any time, so the mapping must stay for good.
    std::mem::forget(Arc::clone(file));
    COUNT.store(std::ptr::from_ref(file.bytes().overlay::<AtomicU64>(offset)).cast_mut(), SeqCst);
    let flags = SaFlags::SA_RESETHAND | SaFlags::SA_ONSTACK;
    let action = SigAction::new(SigHandler::Handler(count_and_die), flags, SigSet::empty());
    for signal in [Signal::SIGABRT, Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL] {
        // SAFETY: the handler uses only atomics and `raise`.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}

/// Undoes [`count_fatal_signals`]. The signals still end the process.
pub fn stop_counting_fatal_signals() {
    COUNT.store(std::ptr::null_mut(), SeqCst);
}

/// Has a file that reaches `ulimit -f` give `EFBIG`, where SIGXFSZ would end the process.
pub fn ignore_file_size_signal() {
    let action = SigAction::new(SigHandler::SigIgn, SaFlags::empty(), SigSet::empty());
    // SAFETY: no handler runs.
    let _ = unsafe { sigaction(Signal::SIGXFSZ, &action) };
}
