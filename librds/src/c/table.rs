//! Which descriptors of this process are RDS sockets.
//!
//! Looking up any other descriptor takes no lock, allocates nothing and makes no system call, so it
//! is safe in a signal handler. Pages and entries are never freed, which lets a look-up race with
//! anything.

use std::alloc::{Layout, alloc_zeroed, dealloc, handle_alloc_error};
use std::cell::UnsafeCell;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32};
use std::time::{Duration, Instant};

use super::errno::Result;
use super::owner;
use super::socket::Socket;
use crate::raw::Handle;

const PAGE_SLOTS: usize = 1 << 16;
const PAGE_COUNT: usize = (1 << 31) / PAGE_SLOTS;
/// How long a close waits for other threads' calls to leave the descriptor. One that a `longjmp`
/// abandoned never does.
const LEAVING_TIME: Duration = Duration::from_millis(500);

/// The entry holds a socket, and calls may enter.
const OPEN: u32 = 1 << 31;
/// One thread is filling or emptying the entry.
const CHANGING: u32 = 1 << 30;

type Slot = AtomicPtr<Entry>;
type Page = [Slot; PAGE_SLOTS];

static PAGES: [AtomicPtr<Page>; PAGE_COUNT] = [const { AtomicPtr::new(null_mut()) }; PAGE_COUNT];
static HIGHEST: AtomicI32 = AtomicI32::new(-1);

/// Has a cache line to itself, because every call on the descriptor writes `state`.
#[repr(align(64))]
struct Entry {
    /// [`OPEN`] or [`CHANGING`] or neither, plus the number of calls inside.
    state: AtomicU32,
    /// Tells blocked calls to leave.
    closing: AtomicBool,
    /// Written only by the thread that set [`CHANGING`], while no call is inside.
    socket: UnsafeCell<Option<Arc<Socket>>>,
}

/// A call's hold on a descriptor: the socket stays mapped, and `close` waits for it.
pub struct Held {
    entry: &'static Entry,
    fd: RawFd,
}

impl Held {
    #[inline]
    pub fn socket(&self) -> &Arc<Socket> {
        // SAFETY: this call entered while the entry was open and is still inside, so the cell is
        // full and nobody writes it.
        unsafe { (*self.entry.socket.get()).as_ref().unwrap_unchecked() }
    }

    /// The socket, mapped and ready for calls.
    #[inline]
    pub fn handle(&self) -> Result<Handle<'_>> {
        // SAFETY: a listed descriptor is open, and `close` waits for this hold to end.
        let fd = unsafe { BorrowedFd::borrow_raw(self.fd) };
        Ok(self.socket().endpoint(fd)?.on(fd))
    }

    /// Set once another thread wants to close the descriptor.
    #[inline]
    pub fn closing(&self) -> &'static AtomicBool {
        &self.entry.closing
    }
}

impl Drop for Held {
    #[inline]
    fn drop(&mut self) {
        self.entry.state.fetch_sub(1, Release);
    }
}

#[inline]
fn slot(fd: RawFd) -> Option<&'static Slot> {
    let index = usize::try_from(fd).ok()?;
    // SAFETY: a published page is never freed.
    let page = unsafe { PAGES[index / PAGE_SLOTS].load(Acquire).as_ref() }?;
    Some(&page[index % PAGE_SLOTS])
}

#[inline]
fn open_entry(fd: RawFd) -> Option<&'static Entry> {
    // SAFETY: an entry is never freed.
    let entry = unsafe { slot(fd)?.load(Acquire).as_ref() }?;
    (entry.state.load(Relaxed) & OPEN != 0).then_some(entry)
}

/// Whether `fd` is listed as an RDS socket.
#[inline]
pub fn contains(fd: RawFd) -> bool {
    open_entry(fd).is_some()
}

/// The highest descriptor ever listed, or -1.
#[inline]
pub fn highest() -> RawFd {
    HIGHEST.load(Relaxed)
}

/// Enters a call on `fd`, if it is listed.
#[inline]
pub fn hold(fd: RawFd) -> Option<Held> {
    let entry = open_entry(fd)?;
    let enter = |state| (state & OPEN != 0).then_some(state + 1);
    entry.state.fetch_update(Acquire, Relaxed, enter).ok()?;
    Some(Held { entry, fd })
}

/// Lists `fd`, which is open, in place of whatever had its number.
pub fn insert(fd: RawFd, socket: Arc<Socket>) {
    if !owner::is_this_process() {
        return;
    }
    remove(fd);
    let slot = slot(fd).unwrap_or_else(|| add_page_for(fd));
    HIGHEST.fetch_max(fd, Relaxed);
    // SAFETY: an entry is never freed.
    match unsafe { slot.load(Acquire).as_ref() } {
        Some(entry) if entry.state.compare_exchange(0, CHANGING, Acquire, Relaxed).is_ok() => {
            // SAFETY: this thread set CHANGING while no call was inside, and none can enter.
            unsafe { *entry.socket.get() = Some(socket) };
            entry.state.store(OPEN, Release);
        }
        _ => slot.store(new_entry(socket), Release),
    }
}

fn new_entry(socket: Arc<Socket>) -> *mut Entry {
    Box::into_raw(Box::new(Entry {
        state: OPEN.into(),
        closing: false.into(),
        socket: Some(socket).into(),
    }))
}

fn add_page_for(fd: RawFd) -> &'static Slot {
    let layout = Layout::new::<Page>();
    // SAFETY: the layout is not empty, and zeros are a page of null pointers.
    let page = unsafe { alloc_zeroed(layout) };
    if page.is_null() {
        handle_alloc_error(layout);
    }
    let place = &PAGES[fd as usize / PAGE_SLOTS];
    if place.compare_exchange(null_mut(), page.cast(), AcqRel, Acquire).is_err() {
        // SAFETY: another thread's page won, so nobody has seen this one.
        unsafe { dealloc(page, layout) };
    }
    slot(fd).expect("the page was just added")
}

/// Unlists `fd`. Calls that other threads are making on it end with `EBADF` first, so that none of
/// them touches the number once it means something else.
#[inline]
pub fn remove(fd: RawFd) {
    if let Some(entry) = open_entry(fd) {
        empty(entry);
    }
}

#[cold]
fn empty(entry: &Entry) {
    let close = |state| (state & OPEN != 0).then_some(state & !OPEN | CHANGING);
    if !owner::is_this_process() || entry.state.fetch_update(SeqCst, Relaxed, close).is_err() {
        return;
    }
    entry.closing.store(true, SeqCst);
    let start = Instant::now();
    while entry.state.load(Acquire) != CHANGING {
        if start.elapsed() > LEAVING_TIME {
            // The entry is left to whoever is still inside, and the next insertion makes another.
            return;
        }
        // SAFETY: only this thread may write the cell.
        if let Some(socket) = unsafe { &*entry.socket.get() } {
            socket.wake_sleepers();
        }
        super::sys::pause(start.elapsed() / 4);
    }
    // SAFETY: this thread set CHANGING, and the last call has left.
    let socket = unsafe { (*entry.socket.get()).take() };
    entry.closing.store(false, Relaxed);
    entry.state.store(0, Release);
    drop(socket);
}

/// In the child of a fork: forgets the calls that the parent's other threads were making.
pub fn forget_other_threads() {
    for fd in 0..=highest() {
        if let (Some(slot), Some(held)) = (slot(fd), hold(fd))
            && held.entry.state.load(Relaxed) != OPEN + 1
        {
            slot.store(new_entry(Arc::clone(held.socket())), Release);
        }
    }
}
