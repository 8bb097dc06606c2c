//! libibverbs and its providers print to C's `stderr`, from any thread. This sends that elsewhere.
//!
//! Descriptor 2 stays as it is, so that the last words of a crash, which are written straight to
//! it, need no other thread to outlive them.

use std::ffi::{c_char, c_void};
use std::{ptr, slice};

/// glibc's `cookie_io_functions_t`.
#[repr(C)]
struct StreamFunctions {
    read: *const c_void,
    write: unsafe extern "C" fn(*mut c_void, *const c_char, usize) -> isize,
    seek: *const c_void,
    close: *const c_void,
}

unsafe extern "C" {
    static mut stderr: *mut libc::FILE;
    fn fopencookie(
        cookie: *mut c_void,
        mode: *const c_char,
        with: StreamFunctions,
    ) -> *mut libc::FILE;
}

unsafe extern "C" fn write(cookie: *mut c_void, text: *const c_char, length: usize) -> isize {
    if length > 0 {
        // SAFETY: the cookie is the box that `divert_c_stderr` leaked, and stdio passes `length` bytes.
        let (sink, text) =
            unsafe { (*cookie.cast::<fn(&str)>(), slice::from_raw_parts(text.cast(), length)) };
        sink(&String::from_utf8_lossy(text));
    }
    length as isize
}

/// Gives `sink` each line that C code prints to `stderr`. Call it before any such code runs.
pub fn divert_c_stderr(sink: fn(&str)) {
    // Other C libraries do not let a program set `stderr`.
    if cfg!(not(target_env = "gnu")) {
        return;
    }
    let none = ptr::null();
    let functions = StreamFunctions { read: none, write, seek: none, close: none };
    // SAFETY: the cookie lives for ever, and glibc allows the functions that are null. Its manual
    // allows `stderr` to be assigned, and no other thread uses stdio yet.
    unsafe {
        let stream = fopencookie(Box::into_raw(Box::new(sink)).cast(), c"w".as_ptr(), functions);
        if !stream.is_null() {
            libc::setvbuf(stream, ptr::null_mut(), libc::_IOLBF, 0);
            stderr = stream;
        }
    }
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn what_c_prints_arrives_in_whole_lines() {
        static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
        divert_c_stderr(|text| LINES.lock().unwrap().push(text.into()));
        // SAFETY: the formats match their arguments, and no other test uses stdio.
        unsafe {
            libc::fprintf(stderr, c"%s: ".as_ptr(), c"mlx5".as_ptr());
            libc::fprintf(stderr, c"error %d\n".as_ptr(), 12);
        }
        assert_eq!(*LINES.lock().unwrap(), ["mlx5: error 12\n"]);
    }
}
