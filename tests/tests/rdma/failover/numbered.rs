//! Traffic both ways from which messages may be missing, but never repeated, late or damaged.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rds_tests::traffic::{Sizes, Stream};
use rds_tests::{Endpoint, Node, Stack, wait_until};

const PORT: u16 = 4601;
const BYTES: usize = 200;
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Progress {
    received: u64,
    /// The number after that of the last message.
    next: u64,
    longest_gap: Duration,
}

/// One side of it.
pub struct Numbered {
    socket: Arc<Endpoint>,
    finishing: Arc<AtomicBool>,
    /// Locked during each send.
    sent: Arc<Mutex<u64>>,
    progress: Arc<Mutex<Progress>>,
    /// Gives the number of messages that the peer sent.
    receiver: JoinHandle<u64>,
}

impl Numbered {
    /// Binds, waits for the other node to do so, and starts.
    pub fn start(node: &Node, stack: &Stack, local: IpAddr, remote: IpAddr) -> Self {
        let [local, remote] = [local, remote].map(|ip| SocketAddr::new(ip, PORT));
        let socket = Arc::new(stack.bind(local));
        node.barrier("bound for numbered traffic");
        let (finishing, sent, progress) = (Arc::default(), Arc::default(), Arc::default());
        let stream = |from, to| Stream::new(Sizes::Fixed(BYTES), from, to);
        thread::spawn({
            let (socket, finishing, sent) =
                (socket.clone(), Arc::clone(&finishing), Arc::clone(&sent));
            move || send(&socket, stream(local, remote), remote, &sent, &finishing)
        });
        let receiver = thread::spawn({
            let (socket, progress) = (socket.clone(), Arc::clone(&progress));
            move || receive(&socket, stream(remote, local), &progress)
        });
        Self { socket, finishing, sent, progress, receiver }
    }

    /// Sends nothing while `work` runs, and gives the number of the first message after it.
    pub fn while_paused(&self, work: impl FnOnce()) -> u64 {
        let sent = self.sent.lock().unwrap();
        work();
        *sent
    }

    /// Waits for the message with that number, or a later one.
    #[track_caller]
    pub fn wait_for(&self, index: u64) {
        wait_until("traffic to move", || {
            assert!(!self.receiver.is_finished(), "the receiver failed");
            self.progress.lock().unwrap().next > index
        });
    }

    /// Waits for several more messages, and prints the longest gap that is not yet forgotten.
    #[track_caller]
    pub fn print_longest_gap(&self, after: &str) {
        let next = self.progress.lock().unwrap().next;
        self.wait_for(next + 4);
        let gap = self.progress.lock().unwrap().longest_gap;
        println!("{after}: the longest gap was {} ms", gap.as_millis());
        self.forget_gaps();
    }

    pub fn forget_gaps(&self) {
        self.progress.lock().unwrap().longest_gap = Duration::ZERO;
    }

    /// Waits until both sides have had the last message, and gives how many never came here.
    pub fn finish(self, node: &Node) -> u64 {
        self.finishing.store(true, Relaxed);
        let sent = self.receiver.join().expect("the receiver failed");
        node.barrier("numbered traffic checked");
        self.socket.assert_empty();
        sent - self.progress.lock().unwrap().received
    }
}

fn send(
    socket: &Endpoint,
    stream: Stream,
    remote: SocketAddr,
    sent: &Mutex<u64>,
    finishing: &AtomicBool,
) {
    while !finishing.load(Relaxed) {
        let mut sent = sent.lock().unwrap();
        stream.send(socket, *sent..*sent + 1);
        *sent += 1;
        drop(sent);
        thread::sleep(PAUSE);
    }
    socket.send_to(&sent.lock().unwrap().to_le_bytes(), remote).expect("sending the count");
}

fn receive(socket: &Endpoint, stream: Stream, progress: &Mutex<Progress>) -> u64 {
    let (mut buffer, mut next, mut last_at) = ([0; BYTES + 1], 0, Instant::now());
    loop {
        let (length, _) = socket.recv_from(&mut buffer).expect("receiving");
        let index = u64::from_le_bytes(*buffer.first_chunk().expect("a number"));
        assert!(index >= next, "message {index} came after message {}", next - 1);
        if length == size_of::<u64>() {
            return index;
        }
        stream.check(index, &buffer[..length]);
        let mut progress = progress.lock().unwrap();
        (progress.received, progress.next) = (progress.received + 1, index + 1);
        progress.longest_gap = progress.longest_gap.max(last_at.elapsed());
        (next, last_at) = (index + 1, Instant::now());
    }
}
