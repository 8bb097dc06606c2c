//! What a socket owes to the process around it: signals, forks, and no hidden cost.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::IoSlice;
use std::os::fd::AsRawFd;
use std::os::unix::thread::JoinHandleExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::signal::{
    self, SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::time::ClockId;
use nix::unistd::{ForkResult, fork};
use rds_client::{Handle, Mode};

use super::*;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises hold as they are.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn sending_and_receiving_allocate_nothing() {
    let daemon = start();
    let (sender, receiver) = (bind(&daemon), try_bind(&daemon, "127.0.0.2:0").unwrap());
    let (to, (_full, congested)) = (receiver.local_addr().unwrap(), congested(&daemon, &sender));
    let before = ALLOCATIONS.get();
    for _ in 0..100 {
        sender.send_to(b"x", to).unwrap();
        receiver.recv_from(&mut [0]).unwrap();
        sender.reserve_to(1, to).unwrap().send().unwrap();
        receiver.recv_in_place().unwrap();
    }
    sender.flush().unwrap();
    sender.set_read_timeout(Some(PAUSE)).unwrap();
    sender.recv(&mut []).unwrap_err();
    sender.set_nonblocking(true).unwrap();
    sender.recv(&mut []).unwrap_err();
    sender.send_to(b"x", congested).unwrap_err();
    assert_eq!(ALLOCATIONS.get(), before);
}

fn handle(signal: Signal, flags: SaFlags) {
    extern "C" fn nothing(_: libc::c_int) {}
    let action = SigAction::new(SigHandler::Handler(nothing), flags, SigSet::empty());
    // SAFETY: the handler does nothing, and each test has a signal of its own.
    unsafe { signal::sigaction(signal, &action) }.unwrap();
}

/// Runs `call` while this thread gets `signal` every few milliseconds.
fn under_signals<T>(signal: Signal, flags: SaFlags, call: impl FnOnce() -> T) -> T {
    handle(signal, flags);
    // SAFETY: the call has no precondition.
    let target = unsafe { libc::pthread_self() };
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                // SAFETY: the target outlives this scope.
                unsafe { libc::pthread_kill(target, signal as libc::c_int) };
                thread::sleep(Duration::from_millis(5));
            }
        });
        let outcome = call();
        done.store(true, Relaxed);
        outcome
    })
}

#[test]
fn a_signal_interrupts_a_wait_and_nothing_is_sent() {
    let daemon = start();
    let sender = bind(&daemon);
    let (receiver, to) = congested(&daemon, &sender);
    let calls = || [sender.recv(&mut []), sender.send_to(b"interrupted", to)];
    for outcome in under_signals(Signal::SIGUSR1, SaFlags::empty(), calls) {
        assert_fails(outcome, libc::EINTR, "a signal interrupted");
    }
    next(&receiver);
    sender.send_to(b"next", to).unwrap();
    assert_eq!(next(&receiver), b"next");
}

#[test]
fn a_signal_during_the_spin_is_not_slept_through() {
    let daemon = start();
    let socket = bind(&daemon);
    let limit = Duration::from_micros(500);
    socket.set_read_timeout(Some(limit)).unwrap();
    handle(Signal::SIGALRM, SaFlags::empty());
    let (signal, thread_id) = (Signal::SIGALRM, nix::unistd::gettid().as_raw());
    let event = SigEvent::new(SigevNotify::SigevThreadId { signal, thread_id, si_value: 0 });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event).unwrap();
    let mut mostly_interrupts = |micros, is_interrupted: &dyn Fn() -> bool| {
        let soon = Expiration::OneShot(Duration::from_micros(micros).into());
        let attempts = (0..20).map(|_| timer.set(soon, TimerSetTimeFlags::empty()).unwrap());
        attempts.filter(|()| is_interrupted()).count() > 10
    };
    let sleep = || rustix::event::poll(&mut [], Some(&limit.try_into().unwrap())).is_err();
    let receive = || socket.recv(&mut []).unwrap_err().errno() == libc::EINTR;
    // A timer that is too short fires before the call has begun, and a system call shows how short
    // that is here. One just longer fires before a thread that has a core to itself first yields.
    wait_until("an interrupted spin", || {
        let shortest = (1..100).find(|&micros| mostly_interrupts(micros, &sleep));
        shortest.is_some_and(|micros| mostly_interrupts(micros + 14, &receive))
    });
}

#[test]
fn sa_restart_resumes_a_wait() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    let receive =
        || under_signals(Signal::SIGUSR2, SaFlags::SA_RESTART, || receiver.recv(&mut [0; 8]));
    assert_eq!(blocked_until(receive, || _ = sender.send_to(b"late", to)).unwrap(), 4);
}

#[test]
fn a_wait_for_a_message_in_place_lets_signals_in() {
    static HANDLED: AtomicBool = AtomicBool::new(false);
    extern "C" fn note(_: libc::c_int) {
        HANDLED.store(true, Relaxed);
    }
    let action = SigAction::new(SigHandler::Handler(note), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler only touches an atomic, and each test has a signal of its own.
    unsafe { signal::sigaction(Signal::SIGVTALRM, &action) }.unwrap();
    let daemon = start();
    let sender = Arc::new(bind(&daemon));
    let ((receiver, to), elsewhere) = (congested(&daemon, &sender), sender.local_addr().unwrap());
    let blocked = thread::spawn({
        let sender = Arc::clone(&sender);
        move || sender.send_to(b"late", to)
    });
    thread::sleep(PAUSE);
    let reservation = sender.reserve_to(1, elsewhere).unwrap();
    // The blocked send wakes now and then, and next time finds the lock taken.
    thread::sleep(3 * PAUSE);
    // SAFETY: the thread has not been joined.
    unsafe { libc::pthread_kill(blocked.as_pthread_t(), libc::SIGVTALRM) };
    wait_until("the handler", || HANDLED.load(Relaxed));
    drop(reservation);
    next(&receiver);
    assert_eq!(blocked.join().unwrap().unwrap(), 4);
}

/// Runs `work` in a child that is killed at its end, with whatever it returned still held.
fn in_killed_child<T>(work: impl FnOnce() -> T) {
    // SAFETY: the child only uses sockets, which neither allocates nor takes a private lock.
    match unsafe { fork() }.unwrap() {
        ForkResult::Child => {
            let _held = work();
            let _ = signal::raise(Signal::SIGKILL);
        }
        ForkResult::Parent { child } => {
            assert_eq!(
                waitpid(child, None),
                Ok(WaitStatus::Signaled(child, Signal::SIGKILL, false))
            );
        }
    }
}

#[test]
fn a_child_shares_the_socket_and_its_death_inside_a_call_harms_nothing() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    in_killed_child(|| {
        let _ = (sender.connect(to), sender.send(b"sent"), sender.set_read_timeout(Some(PAUSE)));
        (sender.reserve(100), receiver.recv_in_place())
    });
    assert_eq!(sender.read_timeout().unwrap(), Some(PAUSE));
    sender.send(b"after").unwrap();
    assert_eq!([next(&receiver), next(&receiver)], [&b"sent"[..], b"after"]);
}

#[test]
fn a_descriptor_alone_gets_its_mapping_back() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    sender.send_to(b"queued", to).unwrap();
    let fd = receiver.as_fd().try_clone_to_owned().unwrap();
    drop(receiver);
    let endpoint = rds_client::reattach(fd.as_fd(), Mode::Wait).unwrap();
    let handle = Handle::new(&endpoint, fd.as_fd());
    let message = handle.receiver().borrow(Mode::Descriptor).unwrap();
    let (parts, source) = ([IoSlice::new(message.bytes())], message.info().source);
    handle.sender().send(&parts, Some(source), Mode::Wait).unwrap();
    assert_eq!(next(&sender), b"queued");

    let (stranger, _) = std::os::unix::net::UnixStream::pair().unwrap();
    assert!(
        !rds_client::is_rds_descriptor(stranger.as_raw_fd()) && !rds_client::is_rds_descriptor(-1)
    );
}

#[test]
fn sockets_share_one_board_and_keep_no_other_descriptor() {
    let daemon = start();
    let sockets = [(); 3].map(|()| bind(&daemon));
    // Other tests have daemons too, so only this one's files count.
    let memfds = |pid: &str, access: &str| -> Vec<String> {
        let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let lines = maps.lines().filter(|line| line.contains("/memfd:") && line.contains(access));
        lines.map(|line| line.split_whitespace().nth(4).unwrap().to_owned()).collect()
    };
    let files = memfds(&daemon.process.pid().to_string(), " r");
    let mapped = |access| memfds("self", access).iter().filter(|file| files.contains(file)).count();
    // A socket has a mapping for each ring.
    assert_eq!((mapped(" rw-s "), mapped(" r--s ")), (2 * sockets.len(), 1));
    let open = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let is_memfd = |link: &std::path::Path| link.to_string_lossy().starts_with("/memfd:");
    let memfds_open =
        open.filter(|entry| entry.path().read_link().is_ok_and(|link| is_memfd(&link)));
    let mut inodes = memfds_open.filter_map(|entry| rustix::fs::stat(entry.path()).ok());
    assert!(!inodes.any(|facts| files.contains(&facts.st_ino.to_string())));
    drop(sockets);
    assert_eq!((mapped(" rw-s "), mapped(" r--s ")), (0, 0));
}
