//! Defines functions that stand in front of libc's, and finds the ones behind them.

use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// The next definition of a function: libc's, or another preloaded library's.
pub struct Original {
    /// Ends in a NUL.
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Original {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(null_mut()) }
    }

    /// None if this libc is too old to have the function. It is looked for here only when another
    /// library's constructor calls it before ours has run.
    #[inline]
    pub fn address(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.address.load(Relaxed)).or_else(|| self.find())
    }

    #[cold]
    fn find(&self) -> Option<NonNull<c_void>> {
        // SAFETY: the name ends in a NUL.
        let address = unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr().cast()) };
        if address.is_null() {
            // SAFETY: no arguments. It clears a message that the program would take for its own.
            unsafe { libc::dlerror() };
        }
        self.address.store(address, Relaxed);
        NonNull::new(address)
    }
}

/// What a function returns when libc lacks it.
pub trait Missing {
    const FAILURE: Self;

    fn missing() -> Self
    where
        Self: Sized,
    {
        // SAFETY: the location is this thread's errno.
        unsafe { *libc::__errno_location() = libc::ENOSYS };
        Self::FAILURE
    }
}

impl Missing for i32 {
    const FAILURE: Self = -1;
}

impl Missing for isize {
    const FAILURE: Self = -1;
}

impl Missing for () {
    const FAILURE: Self = ();
}

macro_rules! original_type {
    (($($kind:ty),*) -> $result:ty) => { unsafe extern "C-unwind" fn($($kind),*) -> $result };
    (($($kind:ty),*; $variadic:ty) -> $result:ty) => {
        unsafe extern "C-unwind" fn($($kind),*, ...) -> $result
    };
}

/// Exports each function. In its body, `next()` calls the original with the same arguments. An
/// argument after a semicolon is variadic in C.
///
/// The functions may unwind only because `pthread_cancel` does: panics stop inside [`rds_c`].
macro_rules! interpose {
    ($(
        fn $name:ident($($argument:ident: $kind:ty),* $(; $extra:ident: $extra_kind:ty)?)
            -> $result:ty = |$next:ident| $body:expr;
    )*) => {
        #[allow(non_upper_case_globals, reason = "each is named as its function")]
        mod originals {
            use crate::interpose::Original;
            $(pub static $name: Original = Original::new(concat!(stringify!($name), "\0"));)*
        }

        fn find_originals() {
            $(originals::$name.address();)*
        }

        $(
            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name($($argument: $kind),* $(, $extra: $extra_kind)?)
                -> $result
            {
                type Function = original_type!(($($kind),* $(; $extra_kind)?) -> $result);
                let $next = move || match originals::$name.address() {
                    // SAFETY: this is the function's type, and the arguments are the caller's.
                    Some(address) => unsafe {
                        let original = std::mem::transmute::<*mut c_void, Function>(address.as_ptr());
                        original($($argument),* $(, $extra)?)
                    },
                    None => <$result as interpose::Missing>::missing(),
                };
                #[allow(unused_unsafe, reason = "some calls take no pointers")]
                // SAFETY: the caller keeps the contract of the libc function of this name.
                unsafe { $body }
            }
        )*
    };
}
