//! Calls that may take long, and are therefore made by a thread that has no other work.

use std::sync::Arc;

use parking_lot::Mutex;

/// Work for that thread.
pub type Errand = Box<dyn FnOnce() + Send>;

/// The result of an errand, once it has one.
pub struct Awaited<T>(Arc<Mutex<Option<T>>>);

impl<T: Send + 'static> Awaited<T> {
    /// The result of `call`, and the errand that makes it. All that `call` holds is dropped before
    /// the result appears.
    pub fn of(call: impl FnOnce() -> T + Send + 'static) -> (Self, Errand) {
        let result = Arc::new(Mutex::new(None));
        let place = Arc::clone(&result);
        let errand = move || {
            let value = call();
            *place.lock() = Some(value);
        };
        (Self(result), Box::new(errand))
    }

    /// Whether there is a result to take.
    pub fn is_ready(&self) -> bool {
        self.0.lock().is_some()
    }

    /// Takes the result, if the errand has been run.
    pub fn take(&self) -> Option<T> {
        self.0.lock().take()
    }
}
