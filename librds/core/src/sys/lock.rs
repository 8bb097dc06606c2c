//! Robust, process-shared mutexes in a socket's mapping.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{c_int, pthread_mutex_t};
use rds_proto::client::LockRoom;

use super::{Thread, WakeReason, now, sleep_on, tools, wake};
use crate::error::{self, Result};

const _: () = assert!(size_of::<pthread_mutex_t>() <= LockRoom::MUTEX_BYTES);

/// A mutex whose holder may die. Every change that it guards is committed by one store, so a dead
/// holder leaves nothing to repair.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lock<'a>(pub &'a LockRoom);

/// A held [`Lock`]. Only the thread that took it can release it.
#[derive(Debug)]
pub(crate) struct Locked<'a>(Lock<'a>, PhantomData<*const ()>);

/// A [`Lock`] that is held without libc's help, while nothing runs but a copy.
#[derive(Debug)]
pub(crate) struct BrieflyLocked<'a>(&'a LockRoom, Thread);

/// Calls libc on a mutex.
#[inline]
fn through_libc(call: impl FnOnce() -> c_int) -> c_int {
    match Thread::current() {
        Some(thread) => thread.keeping_watch(call),
        None => {
            let code = call();
            tools::note_ordering();
            code
        }
    }
}

impl<'a> Lock<'a> {
    #[inline]
    fn mutex(self) -> *mut pthread_mutex_t {
        std::ptr::from_ref(self.0).cast_mut().cast()
    }

    /// Prepares the mutex of a new mapping, which nobody else can reach yet.
    pub fn initialise(self) -> Result<()> {
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the attributes are initialised first and destroyed last, and the room is large
        // enough, aligned and mutable. Error checking turns a second lock by one thread into
        // EDEADLK.
        let code = unsafe {
            libc::pthread_mutexattr_init(attributes);
            libc::pthread_mutexattr_settype(attributes, libc::PTHREAD_MUTEX_ERRORCHECK);
            libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST);
            let code = libc::pthread_mutex_init(self.mutex(), attributes);
            libc::pthread_mutexattr_destroy(attributes);
            code
        };
        if code == 0 { Ok(()) } else { Err(error::system_call("pthread_mutex_init", code)) }
    }

    /// Takes the lock if it is free. That costs a quarter of what libc's way does, and both taking and
    /// releasing it are full memory fences.
    #[inline(always)]
    pub fn take_briefly(self, thread: Thread) -> Option<BrieflyLocked<'a>> {
        if !thread.watch_over(&self.0.futex) {
            return None;
        }
        if !self.0.take_briefly(thread.id()) {
            thread.stop_watching();
            return None;
        }
        let locked = BrieflyLocked(self.0, thread);
        if self.0.is_sound() { Some(locked) } else { None }
    }

    /// Takes the lock unless another thread has it. If its holder has died, `is_lost` says whether to
    /// give it up for good.
    #[inline]
    pub fn try_take(self, is_lost: impl FnOnce() -> bool) -> Result<Option<Locked<'a>>> {
        // SAFETY: the mutex was initialised at attach and stays mapped for 'a.
        match through_libc(|| unsafe { libc::pthread_mutex_trylock(self.mutex()) }) {
            0 => Ok(Some(Locked(self, PhantomData))),
            libc::EBUSY => Ok(None),
            libc::EDEADLK if self.is_held_by_namesake() => Ok(None),
            code => self.recover(code, is_lost).map(Some),
        }
    }

    /// Waits for the lock until `deadline`, or until a signal interrupts. libc's own wait would end
    /// for no signal, and its deadline is on a clock that can be set.
    pub fn take_until(
        self,
        deadline: Duration,
        is_lost: impl Fn() -> bool,
    ) -> Result<std::result::Result<Locked<'a>, WakeReason>> {
        let (mut has_slept, mut reason) = (false, WakeReason::Woken);
        let outcome = loop {
            match self.try_take(&is_lost).transpose() {
                Some(taken) => break taken.map(Ok),
                None if reason == WakeReason::Interrupted => break Ok(Err(reason)),
                None if now() >= deadline => break Ok(Err(WakeReason::TimedOut)),
                None => {}
            }
            if let Some(value) = self.0.mark_contended() {
                (has_slept, reason) = (true, sleep_on(&self.0.futex, value, deadline));
            }
        };
        // A release wakes one sleeper, and leaves it to that one to see to the next.
        if has_slept && self.0.mark_contended().is_none() {
            wake(&self.0.futex, 1);
        }
        outcome
    }

    /// For a mutex that libc takes for this thread's own.
    #[cold]
    fn is_held_by_namesake(self) -> bool {
        Thread::current().is_some_and(|thread| !thread.holds(&self.0.futex))
    }

    #[cold]
    fn recover(self, code: c_int, is_lost: impl FnOnce() -> bool) -> Result<Locked<'a>> {
        match code {
            libc::EOWNERDEAD => {
                let locked = Locked(self, PhantomData);
                if is_lost() {
                    return Err(error::LOCK_LOST);
                }
                // SAFETY: this thread holds the mutex.
                unsafe { libc::pthread_mutex_consistent(self.mutex()) };
                Ok(locked)
            }
            libc::EDEADLK => Err(error::LOCK_HELD),
            libc::ENOTRECOVERABLE => {
                // glibc's `trylock` leaves the futex taken when it reports this.
                self.0.futex.store(0, Relaxed);
                wake(&self.0.futex, c_int::MAX);
                Err(error::LOCK_LOST)
            }
            _ => Err(error::DAMAGED),
        }
    }
}

impl Drop for Locked<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this thread holds the mutex, since a `Locked` cannot move to another.
        through_libc(|| unsafe { libc::pthread_mutex_unlock(self.0.mutex()) });
    }
}

impl Drop for BrieflyLocked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.release_briefly() {
            wake(&self.0.futex, 1);
        }
        self.1.stop_watching();
    }
}
