//! What the library needs to know of the calling thread and its process.

use std::cell::Cell;
use std::ptr::{self, NonNull, null_mut};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize, compiler_fence};

use libc::syscall;

/// The kernel's limit on the length of a robust list.
const MAX_ROBUST_LOCKS: usize = 2048;

static WITHOUT_PAGE: AtomicU32 = AtomicU32::new(0);
/// Holds the [`fork_generation`], or 0 in a process that has yet to ask for it.
static GENERATION: AtomicPtr<AtomicU32> = AtomicPtr::new((&raw const WITHOUT_PAGE).cast_mut());

#[inline(always)]
fn generation_word() -> &'static AtomicU32 {
    // SAFETY: it points at a static, or at a page that is never unmapped.
    unsafe { &*GENERATION.load(Acquire) }
}

/// A number, never 0, that differs between a process and those that it was forked from. Unlike a
/// process id it costs no system call.
#[inline]
pub fn fork_generation() -> u32 {
    match generation_word().load(Relaxed) {
        0 => next_generation(),
        known => known,
    }
}

#[cold]
fn next_generation() -> u32 {
    static LATEST: AtomicU32 = AtomicU32::new(0);
    extern "C" fn in_child() {
        generation_word().store(0, Relaxed);
    }
    let unset = (&raw const WITHOUT_PAGE).cast_mut();
    if GENERATION.load(Acquire) == unset {
        let page = word_wiped_on_fork().map_or(unset, |word| ptr::from_ref(word).cast_mut());
        if GENERATION.compare_exchange(unset, page, AcqRel, Acquire).is_ok() {
            // SAFETY: the handler is a function of this library, and libc drops it on `dlclose`.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
    }
    let next = LATEST.fetch_add(1, Relaxed) + 1;
    generation_word().compare_exchange(0, next, Relaxed, Relaxed).err().unwrap_or(next)
}

/// A new word that the kernel zeroes in every child with memory of its own. That also catches `_Fork`
/// and `clone`, which run no fork handlers. Old kernels do not, so a handler is needed as well.
pub fn word_wiped_on_fork() -> Option<&'static AtomicU32> {
    let bytes = size_of::<AtomicU32>();
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: a new anonymous mapping disturbs no other memory.
    let page = unsafe { libc::mmap(null_mut(), bytes, access, kind, -1, 0) };
    // SAFETY: the page is this function's own, holds zeros and is never unmapped.
    (page != libc::MAP_FAILED).then(|| unsafe {
        libc::madvise(page, bytes, libc::MADV_WIPEONFORK);
        &*page.cast()
    })
}

/// The kernel's `struct robust_list_head`, which libc has registered for each thread. When a thread
/// dies, the kernel marks the futexes that it holds, of those that this names.
#[repr(C)]
struct RobustList {
    first: AtomicUsize,
    /// How far an entry's futex is from the entry.
    futex_offset: isize,
    /// An entry that is not in the list. libc uses it only while it takes or releases a mutex.
    pending: AtomicUsize,
}

/// What has been learnt of a thread, in the process whose [`fork_generation`] it names.
struct Known {
    generation: Cell<u32>,
    id: Cell<u32>,
    robust_list: Cell<Option<NonNull<RobustList>>>,
}

thread_local! {
    static KNOWN: Known = const {
        Known { generation: Cell::new(u32::MAX), id: Cell::new(0), robust_list: Cell::new(None) }
    };
}

/// The calling thread. It cannot move to another.
#[derive(Clone, Copy, Debug)]
pub struct Thread {
    id: u32,
    robust_list: NonNull<RobustList>,
}

impl Thread {
    /// None if libc is not glibc, if a sandbox hides the thread's robust list, or if ThreadSanitizer
    /// must see every lock.
    #[inline(always)]
    pub fn current() -> Option<Self> {
        KNOWN.with(
            #[inline(always)]
            |known| {
                if known.generation.get() != generation_word().load(Relaxed) {
                    known.learn();
                }
                Some(Self { id: known.id.get(), robust_list: known.robust_list.get()? })
            },
        )
    }

    /// A number that no other live thread of this process has. It is never 0.
    #[inline(always)]
    pub fn token(self) -> u64 {
        self.robust_list.addr().get() as u64
    }

    /// Its id, as a robust futex holds it. A thread in another pid namespace may have the same.
    #[inline(always)]
    pub(super) fn id(self) -> u32 {
        self.id
    }

    #[inline(always)]
    fn list(&self) -> &RobustList {
        // SAFETY: libc keeps it for as long as this thread lives, and only this thread writes it.
        unsafe { self.robust_list.as_ref() }
    }

    #[inline(always)]
    fn entry_of(self, futex: &AtomicU32) -> usize {
        futex.as_ptr().addr().wrapping_sub(self.list().futex_offset as usize)
    }

    /// Has the kernel mark `futex` if this thread dies while it holds it. It fails in a signal
    /// handler that has interrupted the same, or libc's work on a mutex.
    #[inline(always)]
    pub(super) fn watch_over(self, futex: &AtomicU32) -> bool {
        let is_free = self.list().pending.load(Relaxed) == 0;
        if is_free {
            self.list().pending.store(self.entry_of(futex), Relaxed);
            compiler_fence(SeqCst);
        }
        is_free
    }

    /// Undoes [`Thread::watch_over`].
    #[inline(always)]
    pub(super) fn stop_watching(self) {
        compiler_fence(SeqCst);
        self.list().pending.store(0, Relaxed);
    }

    /// Runs `call`, which takes or releases a mutex through libc, without ending the watch of a call
    /// that a signal has interrupted.
    #[inline]
    pub(super) fn keeping_watch<T>(self, call: impl FnOnce() -> T) -> T {
        let pending = self.list().pending.load(Relaxed);
        let result = call();
        self.list().pending.store(pending, Relaxed);
        result
    }

    /// For a futex that has this thread's id: whether it is really this thread that holds it.
    pub(super) fn holds(self, futex: &AtomicU32) -> bool {
        let (list, entry) = (self.list(), self.entry_of(futex));
        // The lowest bit of a link marks a mutex with priority inheritance.
        let follow = |link: &AtomicUsize| {
            Some(link.load(Relaxed) & !1).filter(|&next| next != ptr::from_ref(list).addr())
        };
        let entries = std::iter::successors(follow(&list.first), |&held| {
            // SAFETY: an entry starts with its link, and lies in a mutex that this thread holds.
            follow(unsafe { &*ptr::with_exposed_provenance(held) })
        });
        list.pending.load(Relaxed) == entry || entries.take(MAX_ROBUST_LOCKS).any(|it| it == entry)
    }
}

impl Known {
    #[cold]
    fn learn(&self) {
        let (mut list, mut bytes) = (null_mut::<RobustList>(), 0usize);
        // SAFETY: the first call writes a pointer and a length, and the second takes nothing.
        let id = unsafe {
            syscall(libc::SYS_get_robust_list, 0, &raw mut list, &raw mut bytes);
            syscall(libc::SYS_gettid) as u32
        };
        let is_usable = cfg!(target_env = "gnu")
            && bytes == size_of::<RobustList>()
            && !super::tools::has_thread_sanitizer();
        self.robust_list.set(NonNull::new(list).filter(|_| is_usable));
        self.id.set(id);
        // The child of `vfork` has no list, and shares these cells with a thread that has one.
        if is_usable && list.is_null() {
            return;
        }
        // A signal handler must not find the generation without the rest.
        compiler_fence(SeqCst);
        self.generation.set(fork_generation());
    }
}

/// How often this thread has had to give its core to another. If that cannot be told, the count
/// differs each time.
pub(crate) fn involuntary_switches() -> u64 {
    // SAFETY: the structure is only integers.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: `usage` is writable.
    match unsafe { libc::getrusage(libc::RUSAGE_THREAD, &mut usage) } {
        0 => usage.ru_nivcsw as u64,
        _ => super::now().as_nanos() as u64,
    }
}

fn membarrier(command: libc::c_int) -> libc::c_long {
    // SAFETY: the call takes no pointer.
    unsafe { syscall(libc::SYS_membarrier, command, 0, 0) }
}

/// Whether [`fence_all_threads`] can be expected to work.
pub fn can_fence_all_threads() -> bool {
    let commands = membarrier(libc::MEMBARRIER_CMD_QUERY);
    commands > 0 && commands as libc::c_int & libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED != 0
}

/// Makes every thread of this process run a full memory fence, and says whether it could. The first
/// call can take some milliseconds.
pub fn fence_all_threads() -> bool {
    let fence = || membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0;
    fence() || membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) == 0 && fence()
}
