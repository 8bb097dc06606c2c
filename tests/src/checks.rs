//! Checks of ping and congestion that run on either stack.

use std::net::{IpAddr, SocketAddr};

use crate::traffic::{Script, Sizes};
use crate::{Endpoint, Node, Stack, wait_until};

/// Pings `remote` from a new socket and waits for the pong.
#[track_caller]
pub fn ping(stack: &Stack, local: IpAddr, remote: IpAddr) {
    ping_from(&stack.bind((local, 0).into()), remote);
}

/// Pings `remote` from a socket that has nothing else to receive, and waits for the pong.
#[track_caller]
pub fn ping_from(socket: &Endpoint, remote: IpAddr) {
    socket.send_to(&[], (remote, 0).into()).expect("sending a ping");
    let (length, source) = socket.recv_from(&mut [0; 16]).expect("a pong");
    assert_eq!((length, source.ip(), source.port()), (0, remote, 0), "not a pong");
}

const CONGESTED_PORT: u16 = 3900;
const OPEN_PORT: u16 = 3901;
const SENDER_PORT: u16 = 3902;
const MESSAGE_BYTES: usize = 4096;

fn congestion_script(sender: IpAddr, receiver: IpAddr) -> Script {
    let (from, to) = ((sender, SENDER_PORT).into(), (receiver, CONGESTED_PORT).into());
    Script::new(crate::seed(), Sizes::Fixed(MESSAGE_BYTES), from, to)
}

/// The receiving half of a congestion check: a port that is not read, beside one that is.
pub struct SlowReceiver {
    congested: Endpoint,
    open: Endpoint,
    script: Script,
}

impl SlowReceiver {
    /// Binds both ports.
    pub fn bind(stack: &Stack, local: IpAddr, sender: IpAddr) -> Self {
        let [congested, open] =
            [CONGESTED_PORT, OPEN_PORT].map(|port| stack.bind((local, port).into()));
        congested.set_receive_buffer(8 * MESSAGE_BYTES);
        Self { congested, open, script: congestion_script(sender, local) }
    }

    /// Learns on the open port how much was accepted, reads all that, and then the message that
    /// can only be sent once the congestion has cleared.
    pub fn drain(&self) {
        let mut count = [0; 8];
        self.open.recv_from(&mut count).expect("a message for the port that is not congested");
        let mut buffer = [0; MESSAGE_BYTES + 1];
        for index in 0..=u64::from_le_bytes(count) {
            let (length, _) = self.congested.recv_from(&mut buffer).expect("a queued message");
            self.script.check(index, &buffer[..length]).expect("the right message");
        }
        self.congested.assert_empty();
    }
}

/// The sending half: fills a [`SlowReceiver`] until ENOBUFS, shows that its other port still
/// works, and waits for the congestion to clear. Keep the socket until the receiver is done.
pub fn congest(stack: &Stack, local: IpAddr, receiver: IpAddr) -> Endpoint {
    let socket = stack.bind((local, SENDER_PORT).into());
    let script = congestion_script(local, receiver);
    let target = SocketAddr::new(receiver, CONGESTED_PORT);
    let mut message = Vec::new();
    let mut offer = |index| {
        script.write(index, &mut message);
        socket.send_to(&message, target).map_err(|error| crate::errno(&error))
    };

    socket.set_nonblocking(true);
    let mut accepted = 0;
    wait_until("ENOBUFS", || {
        loop {
            match offer(accepted) {
                Ok(_) => accepted += 1,
                Err(Some(libc::EAGAIN)) => return false,
                Err(Some(libc::ENOBUFS)) => return true,
                Err(other) => panic!("sending gave errno {other:?}"),
            }
            assert!(accepted < 16_384, "64 MiB went to a port that nobody reads");
        }
    });
    assert!(accepted >= 8, "congested after only {accepted} messages");

    socket.set_nonblocking(false);
    socket.send_to(&accepted.to_le_bytes(), (receiver, OPEN_PORT).into()).expect("the open port");
    offer(accepted).expect("a blocking send, once the congestion clears");
    socket
}

/// Checks congestion from `sender` to `receiver` in one process.
pub fn congestion(sender: (&Stack, IpAddr), receiver: (&Stack, IpAddr)) {
    let slow = SlowReceiver::bind(receiver.0, receiver.1, sender.1);
    std::thread::scope(|scope| {
        let sending = scope.spawn(|| congest(sender.0, sender.1, receiver.1));
        slow.drain();
        sending.join().expect("the sender failed");
    });
}

/// Checks ping and congestion in both directions, while the other node makes the same call.
pub fn ping_and_congestion_between_nodes(
    node: &Node,
    stack: &Stack,
    local: IpAddr,
    remote: IpAddr,
) {
    ping(stack, local, remote);
    for sending in [local < remote, local > remote] {
        let slow = (!sending).then(|| SlowReceiver::bind(stack, local, remote));
        node.barrier("slow receiver bound");
        let _sender = sending.then(|| congest(stack, local, remote));
        slow.inspect(SlowReceiver::drain);
        node.barrier("congestion checked");
    }
}
