//! Kills code at a chosen crash point by unwinding out of it, so that the test lives on.
//!
//! Nothing in the engine writes to shared memory when it is dropped, so this leaves what `kill -9`
//! would. A test turns it on with `rdsd_store::crash::set_hook(rdsd_fakes::crash::hook)`.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

thread_local!(static STEPS_LEFT: Cell<Option<u64>> = const { Cell::new(None) });

/// The code was killed.
#[derive(Debug, PartialEq, Eq)]
pub struct Killed;

/// What is to be called at each crash point.
pub fn hook() {
    match STEPS_LEFT.take() {
        Some(0) => resume_unwind(Box::new(Killed)),
        left => STEPS_LEFT.set(left.map(|left| left - 1)),
    }
}

/// Runs `code`, which may pass `steps_left` crash points and is killed at the next. With none, it
/// is never killed. What it did not use is left in `steps_left`.
pub fn kill_after<T>(steps_left: &mut Option<u64>, code: impl FnOnce() -> T) -> Result<T, Killed> {
    STEPS_LEFT.set(*steps_left);
    let outcome = catch_unwind(AssertUnwindSafe(code));
    *steps_left = STEPS_LEFT.take();
    outcome.map_err(|panic| *panic.downcast().unwrap_or_else(|real| resume_unwind(real)))
}
