//! Crash points, at which tests stop the daemon instead of leaving the moment to chance.
//!
//! Without the `crash-points` feature they compile to nothing.

#[cfg(feature = "crash-points")]
static HOOK: std::sync::OnceLock<fn()> = std::sync::OnceLock::new();

/// Has `hook` called at every crash point from now on. Only the first call in a process counts.
#[cfg(feature = "crash-points")]
pub fn set_hook(hook: fn()) {
    HOOK.get_or_init(|| hook);
}

/// Marks a point between two effects that outlive the process.
#[inline(always)]
pub fn step() {
    #[cfg(feature = "crash-points")]
    if let Some(hook) = HOOK.get() {
        hook();
    }
}
