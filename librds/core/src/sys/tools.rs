//! What the library must do differently under valgrind and ThreadSanitizer.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

type Annotation = unsafe extern "C" fn(*const c_void);

#[derive(Clone, Copy, Default)]
struct Tools {
    has_valgrind: bool,
    /// `__tsan_acquire` and `__tsan_release`.
    thread_sanitizer: Option<(Annotation, Annotation)>,
}

static TOOLS: OnceLock<Tools> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

/// None of this would be safe later, in a signal handler.
extern "C" fn on_load() {
    // SAFETY: the names end in a NUL, and each function has this type if it exists. `dlerror` clears a
    // message that is not the program's.
    let find = |name: &CStr| unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        libc::dlerror();
        std::mem::transmute::<*mut c_void, Option<Annotation>>(address)
    };
    let preloaded = std::env::var("LD_PRELOAD").unwrap_or_default();
    let _ = TOOLS.set(Tools {
        has_valgrind: preloaded.contains("vgpreload_"),
        thread_sanitizer: find(c"__tsan_acquire")
            .and_then(|it| Some((it, find(c"__tsan_release")?))),
    });
}

#[inline(never)]
fn tools() -> Tools {
    TOOLS.get().copied().unwrap_or_default()
}

/// Valgrind prints a warning for each system call that it does not know.
pub(super) fn has_valgrind() -> bool {
    tools().has_valgrind
}

pub(super) fn has_thread_sanitizer() -> bool {
    tools().thread_sanitizer.is_some()
}

/// Tells ThreadSanitizer that a message may order this thread and others, as it assumes of the
/// kernel's sockets. It cannot see the daemon do that.
pub(super) fn note_ordering() {
    if let Some((acquire, release)) = tools().thread_sanitizer {
        let name = (&raw const TOOLS).cast();
        // SAFETY: they use the address only as a name.
        unsafe { (acquire(name), release(name)) };
    }
}
