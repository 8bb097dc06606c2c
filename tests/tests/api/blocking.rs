//! What makes a call wait, and what ends the wait.

use std::time::Instant;

use nix::sys::signal::Signal;

use super::*;

#[test]
fn a_receive_waits_for_a_message_or_its_time_out() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    let send = || assert_eq!(sender.send_to(b"late", to).unwrap(), 4);
    assert_eq!(blocked_until(|| next(&receiver), send), b"late");

    receiver.set_read_timeout(Some(PAUSE)).unwrap();
    let started = Instant::now();
    assert_fails(receiver.recv(&mut []), libc::ETIMEDOUT, "read time-out");
    assert!(started.elapsed() >= PAUSE);
    receiver.set_nonblocking(true).unwrap();
    assert_fails(receiver.recv(&mut []), libc::EAGAIN, "no message is waiting");
}

#[test]
fn o_nonblock_on_the_descriptor_counts() {
    let daemon = start();
    let socket = bind(&daemon);
    rustix::io::ioctl_fionbio(&socket, true).unwrap();
    assert_fails(socket.recv(&mut []), libc::EAGAIN, "no message is waiting");
}

/// Empty messages fill the ring but not the buffer, so the send waits a moment for the daemon.
#[test]
fn o_nonblock_that_is_set_in_a_busy_exchange_counts_at_a_full_ring() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    let (echo, back) = (bind(&daemon), sender.local_addr().unwrap());
    // If the send took itself for a blocking one, it would wait for all of this.
    sender.set_write_timeout(Some(rds_tests::PATIENCE)).unwrap();
    for _ in 0..1000 {
        echo.send_to(b"", back).unwrap();
        next(&sender);
    }
    rustix::io::ioctl_fionbio(&sender, true).unwrap();
    let started = Instant::now();
    let refusal = daemon.while_stopped(|| (0..).find_map(|_| sender.send_to(b"", to).err()));
    assert_eq!(refusal.unwrap().errno(), libc::EAGAIN);
    assert!(started.elapsed() < rds_tests::PATIENCE);
    next(&receiver);
}

#[test]
fn a_full_send_buffer_holds_sends_and_flushes_back() {
    let lonely = Lonely::start("");
    let (socket, nowhere) = lonely.stalled();
    socket.set_write_timeout(Some(PAUSE)).unwrap();
    assert_fails(socket.send_to(b"", nowhere), libc::ETIMEDOUT, "which peer is behind");
    assert_fails(socket.flush(), libc::ETIMEDOUT, "which peer is behind");
    socket.set_nonblocking(true).unwrap();
    assert_fails(socket.send_to(b"", nowhere), libc::EAGAIN, "the send buffer is full");
    assert_fails(socket.flush(), libc::EAGAIN, "not acknowledged yet");
}

#[test]
fn a_cancel_or_a_larger_buffer_releases_a_blocked_send() {
    let lonely = Lonely::start("");
    let (socket, nowhere) = lonely.stalled();
    let send = || socket.send_to(&[0; 4096], nowhere).unwrap();
    blocked_until(send, || socket.set_send_buffer_size(SMALL_BUFFER_BYTES + 1).unwrap());
    socket.cancel((nowhere.ip(), nowhere.port() + 1)).unwrap();
    blocked_until(send, || socket.cancel(nowhere).unwrap());
    blocked_until(|| socket.flush().unwrap(), || socket.cancel(nowhere).unwrap());
}

#[test]
fn a_stopped_daemon_delays_a_new_route_only_for_those_who_wait() {
    let daemon = start();
    let (sender, receiver) = (bind(&daemon), try_bind(&daemon, "127.0.0.2:0").unwrap());
    let to = receiver.local_addr().unwrap();
    daemon.signal(Signal::SIGSTOP);
    let stat = format!("/proc/{}/task", daemon.process.pid());
    wait_until("the daemon to stop", || {
        let mut tasks = std::fs::read_dir(&stat).unwrap().map(|task| task.unwrap().path());
        tasks.all(|task| std::fs::read_to_string(task.join("stat")).unwrap().contains(") T "))
    });
    sender.set_write_timeout(Some(PAUSE)).unwrap();
    assert_fails(sender.send_to(b"never", to), libc::ETIMEDOUT, "rdsd did not answer");
    sender.set_nonblocking(true).unwrap();
    // Empty messages fill the ring without touching the send buffer.
    let accepted = (0..).take_while(|_| sender.send_to(b"", to).is_ok()).count();
    assert!(accepted > 100_000);
    assert_fails(sender.send_to(b"", to), libc::EAGAIN, "the send buffer is full");
    daemon.process.signal(Signal::SIGCONT);
    (0..accepted).for_each(|_| assert_eq!(next(&receiver), b""));
    assert!(is_writable(&sender, PATIENCE));
}

#[test]
fn calls_carry_on_across_a_restart() {
    let daemon = Daemon::builder().on(&Host::isolated()).supervised().start();
    let (sender, receiver, to) = pair(&daemon);
    let message = blocked_until(
        || next(&receiver),
        || {
            daemon.crash();
            sender.send_to(b"after", to).unwrap();
        },
    );
    assert_eq!(message, b"after");
    daemon.crash();
    bind(&daemon).send_to(b"new", to).unwrap();
    assert_eq!(next(&receiver), b"new");
}

#[test]
fn threads_share_both_ends_and_each_message_arrives_once_in_order() {
    const EACH: u32 = 20_000;
    let daemon = start();
    let (sender, receiver, to) = &pair(&daemon);
    sender.set_send_buffer_size(SMALL_BUFFER_BYTES).unwrap();
    receiver.set_recv_buffer_size(SMALL_BUFFER_BYTES).unwrap();
    let read =
        || (0..EACH).map(|_| u32::from_le_bytes(next(receiver).try_into().unwrap())).collect();
    let heard: [Vec<u32>; 3] = thread::scope(|scope| {
        for first in [0, EACH, 2 * EACH] {
            scope.spawn(move || {
                (first..first + EACH)
                    .try_for_each(|n| sender.send_to(&n.to_le_bytes(), to).map(drop))
            });
        }
        [(); 3].map(|()| scope.spawn(read)).map(|reader| reader.join().unwrap())
    });
    for (numbers, thread) in heard.iter().flat_map(|numbers| (0..3).map(move |t| (numbers, t))) {
        assert!(numbers.iter().filter(|&number| number / EACH == thread).is_sorted());
    }
    let mut all = heard.concat();
    all.sort_unstable();
    assert!(all.into_iter().eq(0..3 * EACH));
}
