//! Congested ports, and the ways to learn that one is relieved.

use rds::Event;

use super::*;

/// A non-blocking socket whose send was refused, the congested receiver, and its address.
fn refused(daemon: &Daemon, monitor: bool) -> (Socket, Socket, SocketAddr) {
    let sender = bind(daemon);
    let (receiver, to) = congested(daemon, &sender);
    sender.set_congestion_monitor(monitor).unwrap();
    sender.set_nonblocking(true).unwrap();
    let outcome = sender.send_to(b"refused", to);
    assert!(outcome.as_ref().unwrap_err().is_congestion());
    assert_fails(outcome, libc::ENOBUFS, "its reader is behind");
    (sender, receiver, to)
}

#[test]
fn a_send_waits_for_a_congested_port_and_holds_up_no_other() {
    let daemon = start();
    let (sender, other, other_address) = pair(&daemon);
    let (receiver, to) = congested(&daemon, &sender);
    let release = || {
        sender.send_to(b"free", other_address).unwrap();
        assert_eq!(next(&other), b"free");
        next(&receiver);
    };
    blocked_until(|| sender.send_to(b"waited", to).unwrap(), release);
    assert_eq!(next(&receiver), b"waited");
    assert!(!sender.is_congested(to).unwrap());
    assert!(!is_readable(&sender, PAUSE), "only a refused sender is nudged");
}

#[test]
fn a_wait_for_congestion_ends_by_time_out_a_larger_buffer_or_a_close() {
    let daemon = start();
    let sender = bind(&daemon);
    let (receiver, to) = congested(&daemon, &sender);
    let enlarge = || receiver.set_recv_buffer_size(1 << 20).unwrap();
    blocked_until(|| sender.send_to(b"x", to).unwrap(), enlarge);
    let (receiver, to) = congested(&daemon, &sender);
    blocked_until(|| sender.send_to(b"x", to).unwrap(), || drop(receiver));
    let (_receiver, to) = congested(&daemon, &sender);
    sender.set_write_timeout(Some(PAUSE)).unwrap();
    assert_fails(sender.send_to(b"x", to), libc::ETIMEDOUT, "port congested");
}

#[test]
fn relief_raises_pollin_until_the_refused_send_is_retried() {
    let daemon = start();
    let (sender, receiver, to) = refused(&daemon, false);
    assert!(!is_readable(&sender, PAUSE));
    next(&receiver);
    assert!(is_readable(&sender, PATIENCE));
    sender.send_to(b"elsewhere", bind(&daemon).local_addr().unwrap()).unwrap();
    assert!(is_readable(&sender, Duration::ZERO));
    sender.send_to(b"retried", to).unwrap();
    assert!(!is_readable(&sender, Duration::ZERO));
    assert_eq!(next(&receiver), b"retried");
}

#[test]
fn without_the_monitor_a_receive_finds_nothing_and_clears_pollin() {
    let daemon = start();
    let (sender, receiver, _) = refused(&daemon, false);
    next(&receiver);
    assert!(is_readable(&sender, PATIENCE));
    assert_fails(sender.recv_event(&mut []), libc::EAGAIN, "no message");
    assert!(!is_readable(&sender, Duration::ZERO));
}

#[test]
fn the_monitor_reports_the_port_once_and_wakes_a_blocked_reader() {
    let daemon = start();
    let (sender, receiver, to) = refused(&daemon, true);
    sender.set_nonblocking(false).unwrap();
    let event = blocked_until(|| sender.recv_event(&mut []).unwrap(), || drop(next(&receiver)));
    let Event::Relieved(ports) = event else { panic!("{event:?}") };
    assert_eq!(ports.bits(), 1 << (to.port() % 64));
    assert!(ports.contains(to.port()) && !ports.contains(to.port() ^ 1));
    sender.set_nonblocking(true).unwrap();
    assert_fails(sender.recv_event(&mut []), libc::EAGAIN, "no message");
}

#[test]
fn a_plain_receive_leaves_the_notice() {
    let daemon = start();
    let (sender, receiver, _) = refused(&daemon, true);
    next(&receiver);
    assert!(is_readable(&sender, PATIENCE));
    assert_fails(sender.recv(&mut []), libc::EAGAIN, "no message");
    assert!(matches!(sender.recv_event(&mut []).unwrap(), Event::Relieved(_)));
    assert!(!is_readable(&sender, Duration::ZERO));
}

#[test]
fn what_overflowed_the_ring_arrives_in_order() {
    let daemon = start();
    let receiver = bind(&daemon);
    receiver.set_recv_buffer_size(4 << 20).unwrap();
    let sender = bind(&daemon);
    // Small messages take more of the ring than of the receive buffer.
    let numbers = 0..150_000u64;
    for number in numbers.clone() {
        sender.send_to(&number.to_le_bytes(), receiver.local_addr().unwrap()).unwrap();
    }
    sender.flush().unwrap();
    numbers.for_each(|number| assert_eq!(next(&receiver), number.to_le_bytes()));
}
