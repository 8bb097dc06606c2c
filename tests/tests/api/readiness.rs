//! The descriptor under `poll` and `epoll`.

use std::os::fd::{AsRawFd, OwnedFd};

use rds_client::{Handle, Mode, ReceiveFlags};
use rds_tests::uninterrupted;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::*;

/// An edge-triggered epoll set of one descriptor.
struct Edges(OwnedFd);

impl Edges {
    fn of(socket: impl AsFd, flags: EventFlags) -> Self {
        let set = epoll::create(CreateFlags::CLOEXEC).unwrap();
        epoll::add(&set, socket, EventData::new_u64(0), flags | EventFlags::ET).unwrap();
        Self(set)
    }

    #[track_caller]
    fn wait(&self) {
        let (mut found, timeout) = (Vec::with_capacity(1), Timespec::try_from(PATIENCE).unwrap());
        uninterrupted(|| epoll::wait(&self.0, spare_capacity(&mut found), Some(&timeout))).unwrap();
        assert_eq!(found.len(), 1, "a wake-up was lost");
    }

    /// Repeats a non-blocking call, with a wait for an edge after each refusal.
    fn retry<T>(&self, mut call: impl FnMut() -> rds::Result<T>) -> T {
        loop {
            match call() {
                Ok(value) => return value,
                Err(error) if error.errno() == libc::EAGAIN || error.is_congestion() => self.wait(),
                Err(error) => panic!("{error}"),
            }
        }
    }
}

#[test]
fn pollin_follows_the_queue_from_the_moment_the_descriptor_is_taken() {
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    sender.send_to(b"unwatched", to).unwrap();
    next(&receiver);
    // A copy, so that polling it gives the library no chance to put things right.
    let copy = receiver.as_fd().try_clone_to_owned().unwrap();
    assert!(rds_client::is_rds_descriptor(receiver.as_raw_fd()));
    for _ in 0..200 {
        assert!(!is_readable(&copy, Duration::ZERO) && is_writable(&copy, Duration::ZERO));
        assert_eq!(sender.send_batch(&[("one", to), ("two", to)]).unwrap(), 2);
        for _ in 0..2 {
            receiver.peek(&mut []).unwrap();
            assert!(is_readable(&copy, Duration::ZERO));
            next(&receiver);
        }
    }
}

#[test]
fn pollout_follows_the_send_buffer() {
    let lonely = Lonely::start("");
    let (socket, nowhere) = lonely.stalled();
    let copy = socket.as_fd().try_clone_to_owned().unwrap();
    for _ in 0..20 {
        assert!(!is_writable(&copy, Duration::ZERO));
        socket.cancel((nowhere.ip(), 9)).unwrap();
        assert!(!is_writable(&copy, Duration::ZERO));
        socket.cancel(nowhere).unwrap();
        assert!(is_writable(&copy, Duration::ZERO));
        socket.send_to(&[0; SMALL_BUFFER_BYTES], nowhere).unwrap();
    }
    socket.set_send_buffer_size(2 * SMALL_BUFFER_BYTES).unwrap();
    assert!(is_writable(&copy, Duration::ZERO));
    socket.set_send_buffer_size(SMALL_BUFFER_BYTES).unwrap();
    assert!(!is_writable(&copy, PAUSE));
    let _peer = Member::start(lonely.silent.clone(), Daemon::builder());
    assert!(is_writable(&copy, PATIENCE));
}

#[test]
fn edge_triggered_ends_lose_no_wake_up_to_full_buffers_or_congestion() {
    const MESSAGES: u64 = 20_000;
    let daemon = start();
    let (sender, receiver, to) = pair(&daemon);
    for socket in [&sender, &receiver] {
        socket.set_send_buffer_size(SMALL_BUFFER_BYTES).unwrap();
        socket.set_recv_buffer_size(SMALL_BUFFER_BYTES).unwrap();
        socket.set_nonblocking(true).unwrap();
    }
    let message = |number: u64| payload(number as usize * 131 % 5000, number);
    thread::scope(|scope| {
        scope.spawn(|| {
            let edges = Edges::of(&sender, EventFlags::IN | EventFlags::OUT);
            (0..MESSAGES).for_each(|n| _ = edges.retry(|| sender.send_to(&message(n), to)));
        });
        let edges = Edges::of(&receiver, EventFlags::IN);
        (0..MESSAGES)
            .for_each(|n| assert!(*edges.retry(|| receiver.recv_in_place()) == message(n)));
    });
}

#[test]
fn each_arrival_makes_an_edge_for_a_reader_that_never_catches_up() {
    let daemon = start();
    let sender = bind(&daemon);
    let (fd, endpoint) = rds_client::attach(&daemon.socket_path()).unwrap();
    let (socket, to) =
        (Handle::new(&endpoint, fd.as_fd()), "127.0.0.1:4000".parse::<SocketAddr>().unwrap());
    socket.requester().bind((to.into(), to.port())).unwrap();
    socket.notifier().watch_edges();
    let edges = Edges::of(&fd, EventFlags::IN);
    let flags = ReceiveFlags { mode: Mode::DontWait, ..Default::default() };
    // Far more rounds than the connection holds tokens.
    for round in 0..2000 {
        sender.send_to(b"x", to).unwrap();
        edges.wait();
        if round > 0 {
            socket.receiver().receive(&mut [], flags).unwrap();
        }
    }
    sender.flush().unwrap();
    socket.receiver().receive(&mut [], flags).unwrap();
    assert!(!is_readable(&fd, Duration::ZERO));
}
