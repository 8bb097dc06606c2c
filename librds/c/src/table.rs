//! Which descriptors of this process are RDS sockets.
//!
//! Looking up any other descriptor takes no lock, allocates nothing and makes no system call, so it
//! is safe in a signal handler. Pages and entries are never freed, so a look-up is safe whatever
//! other threads are doing.

use std::alloc::{Layout, alloc_zeroed, dealloc, handle_alloc_error};
use std::cell::UnsafeCell;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32};
use std::time::Duration;

use rds_client::{Closing, Handle, Mode, Thread};
use rds_proto::client::FirstCaller;

use crate::errno::{Errno, Result};
use crate::owner::{Owner, Ownership};
use crate::socket::Socket;

/// Descriptors below this need no page, which would be half a MiB for `mlockall` to lock.
const LOW_SLOTS: usize = 1024;
const PAGE_SLOTS: usize = 1 << 16;
const PAGE_COUNT: usize = (1 << 31) / PAGE_SLOTS;
/// How long a close waits for other threads' calls to leave the descriptor. A call that a
/// `longjmp` abandoned never leaves.
const LEAVING_TIME: Duration = Duration::from_millis(500);
/// For this last part of that time, calls may no longer use the number. It lets a call that has
/// just checked the number finish its system call.
const LAST_CALL_TIME: Duration = Duration::from_millis(100);

/// The entry holds a socket, and calls may enter.
const OPEN: u32 = 1 << 31;
/// One thread is filling or emptying the entry.
const CHANGING: u32 = 1 << 30;
/// The socket is unlisted, but the system call that frees its number has not returned.
const CLOSING: u32 = 1 << 29;

type Slot = AtomicPtr<Entry>;
type Page = [Slot; PAGE_SLOTS];

static LOW: [Slot; LOW_SLOTS] = [const { AtomicPtr::new(null_mut()) }; LOW_SLOTS];
static PAGES: [AtomicPtr<Page>; PAGE_COUNT] = [const { AtomicPtr::new(null_mut()) }; PAGE_COUNT];
static OWNER: Owner = Owner::new(take_over);
static HIGHEST: AtomicI32 = AtomicI32::new(-1);

/// Has cache lines to itself, because every call on the descriptor writes to it.
#[repr(align(64))]
struct Entry {
    /// [`OPEN`] or [`CHANGING`] or neither, perhaps [`CLOSING`], and the number of calls inside.
    state: AtomicU32,
    closing: Closing,
    /// Written only by the thread that set [`CHANGING`], while no call is inside.
    socket: UnsafeCell<Option<Arc<Socket>>>,
    /// By [`Direction`]. Their calls are not counted in `state`. A thread keeps its claim on the
    /// number for later sockets too, since it may be just about to use it.
    first_callers: [FirstCaller; 2],
}

impl Entry {
    fn has_calls(&self) -> bool {
        self.state.load(Acquire) & !(OPEN | CHANGING | CLOSING) != 0
            || self.first_callers.iter().any(FirstCaller::is_inside)
    }

    /// Once no call may enter: makes sure that [`Entry::has_calls`] is true of those that have.
    fn reveal_calls(&self) -> bool {
        let closer = Thread::current().map_or(0, Thread::token);
        !self.first_callers.iter().any(|caller| caller.is_foreign_to(closer))
            || Errno::preserved(rds_client::fence_all_threads)
    }
}

/// Whether a call sends or receives. Programs often have one thread for each.
#[derive(Clone, Copy)]
pub enum Direction {
    Send,
    Receive,
}

/// A call's hold on a descriptor: the socket stays mapped, and `close` waits for it.
pub struct CallGuard {
    entry: &'static Entry,
    fd: RawFd,
    /// None if the call is counted in the entry's state.
    first_caller: Option<&'static FirstCaller>,
}

impl CallGuard {
    #[inline]
    pub fn socket(&self) -> &Arc<Socket> {
        // SAFETY: this call entered while the entry was open and is still inside, so the cell is
        // full and nobody writes it.
        unsafe { (*self.entry.socket.get()).as_ref().unwrap_unchecked() }
    }

    /// The socket, mapped and ready for calls. `mode` limits the wait for an inherited one's mapping.
    #[inline]
    pub fn handle(&self, mode: Mode) -> Result<Handle<'_>> {
        Ok(Handle::closable(
            self.socket().endpoint(self.fd(), mode)?,
            self.fd(),
            &self.entry.closing,
        ))
    }

    /// The socket, if it is mapped already.
    #[inline(always)]
    pub fn mapped_handle(&self) -> Option<Handle<'_>> {
        Some(Handle::closable(self.socket().mapped_endpoint()?, self.fd(), &self.entry.closing))
    }

    #[inline(always)]
    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: a listed descriptor is open, and `close` waits for this hold to end or else
        // takes the number from the handle.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl Drop for CallGuard {
    #[inline(always)]
    fn drop(&mut self) {
        match self.first_caller {
            Some(caller) => caller.leave(),
            None => _ = self.entry.state.fetch_sub(1, Release),
        }
    }
}

#[inline]
fn slot(fd: RawFd) -> Option<&'static Slot> {
    let index = usize::try_from(fd).ok()?;
    if let Some(slot) = LOW.get(index) {
        return Some(slot);
    }
    // SAFETY: a published page is never freed.
    let page = unsafe { PAGES[index / PAGE_SLOTS].load(Acquire).as_ref() }?;
    Some(&page[index % PAGE_SLOTS])
}

#[inline]
fn entry(fd: RawFd) -> Option<&'static Entry> {
    // SAFETY: an entry is never freed.
    unsafe { slot(fd)?.load(Acquire).as_ref() }
}

#[inline]
fn state(fd: RawFd) -> u32 {
    entry(fd).map_or(0, |entry| entry.state.load(Relaxed))
}

#[inline]
fn open_entry(fd: RawFd) -> Option<&'static Entry> {
    entry(fd).filter(|entry| entry.state.load(Relaxed) & OPEN != 0)
}

/// Whether `fd` is an RDS socket that is listed or is being closed. No call on it may go to libc.
#[inline]
pub fn contains(fd: RawFd) -> bool {
    let state = state(fd);
    state & OPEN != 0 || state & CLOSING != 0 && is_rds_now(fd)
}

/// Whether `fd` is an RDS socket that is listed.
#[inline(always)]
pub fn is_listed(fd: RawFd) -> bool {
    state(fd) & OPEN != 0
}

/// Whether `fd` is an RDS socket that is being closed.
pub fn is_closing(fd: RawFd) -> bool {
    state(fd) & CLOSING != 0 && is_rds_now(fd)
}

/// Whether a call that could not enter `fd` must fail rather than go to libc: the socket is being
/// closed or replaced. In the child of a `vfork` a listed number may mean something else.
#[cold]
pub fn is_out_of_reach(fd: RawFd) -> bool {
    state(fd) & (OPEN | CLOSING) != 0 && is_rds_now(fd)
}

/// Asks the kernel, because it may give the number out again before the closing thread has updated
/// the table.
#[cold]
fn is_rds_now(fd: RawFd) -> bool {
    Errno::preserved(|| rds_client::is_rds_descriptor(fd))
}

/// The highest descriptor ever listed, or -1.
#[inline]
pub fn highest() -> RawFd {
    HIGHEST.load(Relaxed)
}

/// Enters a call on `fd`, if it is listed.
#[inline]
pub fn hold(fd: RawFd) -> Option<CallGuard> {
    let entry = open_entry(fd)?;
    let enter = |state| (state & OPEN != 0).then_some(state + 1);
    entry.state.fetch_update(Acquire, Relaxed, enter).ok()?;
    Some(CallGuard { entry, fd, first_caller: None })
}

/// Like [`hold`], for a call that will not wait. For one thread it takes no atomic operation.
#[inline(always)]
pub fn hold_briefly(fd: RawFd, direction: Direction, thread: Thread) -> Option<CallGuard> {
    let entry = entry(fd)?;
    let caller = &entry.first_callers[direction as usize];
    if caller.enter(thread.token(), || entry.state.load(Acquire) & OPEN != 0) {
        return Some(CallGuard { entry, fd, first_caller: Some(caller) });
    }
    let held = hold(fd)?;
    if caller.is_vacant() {
        claim(&held.entry.first_callers[direction as usize], thread);
    }
    Some(held)
}

#[cold]
fn claim(caller: &FirstCaller, thread: Thread) {
    const UNKNOWN: i32 = -1;
    static CAN_FENCE: AtomicI32 = AtomicI32::new(UNKNOWN);
    if CAN_FENCE.load(Relaxed) == UNKNOWN {
        CAN_FENCE.store(Errno::preserved(rds_client::can_fence_all_threads).into(), Relaxed);
    }
    if CAN_FENCE.load(Relaxed) == 1 {
        caller.claim(thread.token());
    }
}

/// Lists `fd`, which is open, in place of whatever had its number.
pub fn insert(fd: RawFd, socket: Arc<Socket>) {
    if !is_own_table() {
        return;
    }
    remove(fd);
    let slot = slot(fd).unwrap_or_else(|| add_page_for(fd));
    HIGHEST.fetch_max(fd, Relaxed);
    let claim = |state| (state & !CLOSING == 0).then_some(state | CHANGING);
    match entry(fd) {
        Some(entry) if entry.state.fetch_update(Acquire, Relaxed, claim).is_ok() => {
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
        closing: Closing::new(),
        socket: Some(socket).into(),
        first_callers: Default::default(),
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
        empty(entry, CHANGING);
    }
}

/// Like [`remove`], before a system call that closes `fd`. Until [`end_close`] or [`insert`], new
/// calls give `EBADF` too, and neither reach the daemon's connection nor list it again.
pub fn begin_close(fd: RawFd) {
    if let Some(entry) = open_entry(fd) {
        empty(entry, CHANGING | CLOSING);
    }
}

pub fn end_close(fd: RawFd) {
    if let Some(entry) = entry(fd)
        && entry.state.load(Relaxed) & CLOSING != 0
        && is_own_table()
    {
        entry.state.fetch_and(!CLOSING, Release);
    }
}

#[cold]
fn empty(entry: &Entry, marks: u32) {
    let close = |state| (state & OPEN != 0).then_some(state & !OPEN | marks);
    if !is_own_table() || entry.state.fetch_update(SeqCst, Relaxed, close).is_err() {
        return;
    }
    entry.closing.end_waits();
    let (start, are_calls_known) = (rds_client::now(), entry.reveal_calls());
    while !are_calls_known || entry.has_calls() {
        let waited = rds_client::now() - start;
        if waited > LEAVING_TIME - LAST_CALL_TIME {
            entry.closing.withdraw_number();
        }
        if waited > LEAVING_TIME {
            // The entry is left to whoever is still inside, and the next insertion makes another.
            return;
        }
        // SAFETY: only this thread may write the cell.
        if let Some(socket) = unsafe { &*entry.socket.get() } {
            socket.wake_sleepers();
        }
        rds_client::pause((waited / 4).min(LAST_CALL_TIME / 4));
    }
    // SAFETY: this thread set CHANGING, and the last call has left.
    let socket = unsafe { (*entry.socket.get()).take() };
    entry.closing.reset();
    entry.state.fetch_and(CLOSING, Release);
    drop(socket);
}

/// Whether the caller's descriptors are the ones that the table lists.
fn is_own_table() -> bool {
    match OWNER.claim() {
        Ownership::Kept => true,
        Ownership::Taken => {
            forget_other_threads();
            true
        }
        Ownership::Foreign => false,
    }
}

/// In the child of a fork: claims the table at once, before a `vfork` child of this child could.
extern "C" fn take_over() {
    OWNER.forget();
    is_own_table();
}

/// In the child of a fork: forgets the calls that the parent's other threads were making.
fn forget_other_threads() {
    for fd in 0..=highest() {
        if let (Some(slot), Some(held)) = (slot(fd), hold(fd))
            && (held.entry.state.load(Relaxed) != OPEN + 1
                || held.entry.first_callers.iter().any(FirstCaller::is_inside))
        {
            slot.store(new_entry(Arc::clone(held.socket())), Release);
        }
    }
}
