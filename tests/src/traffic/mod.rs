//! Checked traffic: many sockets, both ways at once, every byte and its order verified.
//!
//! Socket i of one [`End`] talks to socket i of the other. The ends may be in different guests
//! and on different stacks, as long as they have the same [`Plan`]. An [`Exchange`] is both ends
//! in one process.

mod inbox;
mod script;
mod stream;

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use inbox::Inbox;
pub use script::{LARGEST_BYTES, Script, Sizes};
pub use stream::Stream;

use crate::{Endpoint, Node, PATIENCE, Stack};

/// What two ends send each other.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// Sockets at each end.
    pub sockets: u16,
    /// Messages from each socket, or `None` to send until told to finish.
    pub messages: Option<u64>,
    /// Their sizes.
    pub sizes: Sizes,
    /// The first of the consecutive ports that each end binds.
    pub first_port: u16,
    /// A sender's rest after each message, to leave the CPU to the faults under test.
    pub pause: Duration,
    /// How long a socket may receive nothing.
    pub patience: Duration,
    /// The sockets' type of service. Only 0 works on the kernel's stack.
    pub tos: u8,
}

impl Plan {
    /// A fixed number of messages from 0 to 1 MiB. The first 14 are edge cases and make 2 MiB.
    pub fn mixed(sockets: u16, messages: u64) -> Self {
        Self { messages: Some(messages), ..Self::endless(sockets, Sizes::Mixed) }
    }

    /// Messages until the test calls `finish`.
    pub fn endless(sockets: u16, sizes: Sizes) -> Self {
        let (pause, patience) = (Duration::ZERO, PATIENCE);
        Self { sockets, messages: None, sizes, first_port: 4000, pause, patience, tos: 0 }
    }

    /// The same on other ports.
    pub fn on_ports_from(self, first_port: u16) -> Self {
        Self { first_port, ..self }
    }

    /// The same with a rest after each message.
    pub fn paced(self, pause: Duration) -> Self {
        Self { pause, ..self }
    }
}

/// What has been received and checked.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// Messages.
    pub messages: u64,
    /// Payload bytes.
    pub bytes: u64,
}

impl std::fmt::Display for Totals {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} messages, {:.1} MiB, all checked",
            self.messages,
            self.bytes as f64 / 1_048_576.0
        )
    }
}

impl std::iter::Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            messages: sum.messages + part.messages,
            bytes: sum.bytes + part.bytes,
        })
    }
}

#[derive(Default)]
struct Control {
    finishing: AtomicBool,
    abandoned: AtomicBool,
    failure: OnceLock<String>,
}

/// One socket, with the stream it sends and the stream it receives.
struct Flow {
    socket: Endpoint,
    local: SocketAddr,
    remote: SocketAddr,
    plan: Plan,
    control: Arc<Control>,
    sent: AtomicU64,
    received: AtomicU64,
    received_bytes: AtomicU64,
}

impl Flow {
    fn send_all(&self) -> Result<(), String> {
        let script = Script::new(crate::seed(), self.plan.sizes, self.local, self.remote);
        let send = |message: &[u8]| match self.socket.send_to(message, self.remote) {
            Ok(length) if length == message.len() => Ok(()),
            other => Err(format!("sending {} bytes gave {other:?}", message.len())),
        };
        let more = |index| match self.plan.messages {
            Some(messages) => index < messages,
            None => !self.control.finishing.load(Relaxed),
        };
        let (mut index, mut message) = (0, Vec::new());
        while more(index) {
            if self.control.abandoned.load(Relaxed) {
                return Ok(());
            }
            script.write(index, &mut message);
            send(&message)?;
            index += 1;
            self.sent.store(index, Relaxed);
            thread::sleep(self.plan.pause);
        }
        send(&script::end_mark(index))
    }

    fn receive_all(&self) -> Result<(), String> {
        let script = Script::new(crate::seed(), self.plan.sizes, self.remote, self.local);
        let mut buffer = vec![0; LARGEST_BYTES + 1];
        let mut index = 0;
        while !self.control.abandoned.load(Relaxed) {
            let (length, source) =
                self.socket.recv_from(&mut buffer).map_err(|error| match error.kind() {
                    ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                        format!("message {index} never came")
                    }
                    _ => format!("receiving message {index}: {error}"),
                })?;
            if (source.ip(), source.port()) != (self.remote.ip(), self.remote.port()) {
                return Err(format!("message {index} came from {source}"));
            }
            match script::parse_end_mark(&buffer[..length]) {
                Some(count) if count == index => break,
                Some(count) => return Err(format!("{count} messages were sent and {index} came")),
                None => script.check(index, &buffer[..length])?,
            }
            index += 1;
            self.received.store(index, Relaxed);
            self.received_bytes.fetch_add(length as u64, Relaxed);
        }
        Ok(())
    }
}

/// One side of the traffic. Keep it until the other side has finished too: the kernel discards
/// what a closed socket had not delivered.
pub struct End {
    flows: Vec<Arc<Flow>>,
    control: Arc<Control>,
    threads: Vec<JoinHandle<()>>,
}

impl End {
    /// Binds the sockets. Both ends must be bound before either starts.
    pub fn bind(stack: &Stack, local: IpAddr, remote: IpAddr, plan: Plan) -> Self {
        Self::bind_ports(stack, (local, plan.first_port), (remote, plan.first_port), plan)
    }

    fn bind_ports(stack: &Stack, local: (IpAddr, u16), remote: (IpAddr, u16), plan: Plan) -> Self {
        let control = Arc::<Control>::default();
        let flow = |index| {
            let [local, remote] = [local, remote].map(|(ip, port)| (ip, port + index).into());
            let socket = stack.bind(local);
            socket.set_timeouts(plan.patience);
            if plan.tos != 0 {
                socket.rds().set_tos(plan.tos).expect("setting the type of service");
            }
            let [sent, received, received_bytes] = [0; 3].map(AtomicU64::new);
            let control = control.clone();
            Arc::new(Flow { socket, local, remote, plan, control, sent, received, received_bytes })
        };
        Self { flows: (0..plan.sockets).map(flow).collect(), control, threads: Vec::new() }
    }

    /// Starts to send and to receive.
    pub fn start(&mut self) {
        for flow in &self.flows {
            for work in [Flow::receive_all, Flow::send_all] {
                let flow = flow.clone();
                self.threads.push(thread::spawn(move || {
                    if let Err(cause) = work(&flow) {
                        let failure = format!("{} with {}: {cause}", flow.local, flow.remote);
                        let _ = flow.control.failure.set(failure);
                    }
                }));
            }
        }
    }

    /// What this end has received so far. Fails if any of it was wrong.
    #[track_caller]
    pub fn totals(&self) -> Totals {
        if let Some(failure) = self.control.failure.get() {
            panic!("checked traffic failed (seed {}): {failure}", crate::seed());
        }
        let of = |flow: &Arc<Flow>| Totals {
            messages: flow.received.load(Relaxed),
            bytes: flow.received_bytes.load(Relaxed),
        };
        self.flows.iter().map(of).sum()
    }

    /// Waits until every socket has received another message. It may have been queued already:
    /// to know that a link is up, ping.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        self.wait_to_pass(&self.counts(|flow| &flow.received));
    }

    fn counts(&self, counter: fn(&Flow) -> &AtomicU64) -> Vec<u64> {
        self.flows.iter().map(|flow| counter(flow).load(Relaxed)).collect()
    }

    #[track_caller]
    fn wait_to_pass(&self, marks: &[u64]) {
        crate::wait_until("traffic to move", || {
            self.totals();
            self.counts(|flow| &flow.received).iter().zip(marks).all(|(count, mark)| count > mark)
        });
    }

    /// Ends an endless plan, then waits for all that the other end sent, and for nothing more.
    #[track_caller]
    pub fn finish(&mut self) -> Totals {
        finish_together(&mut [self])
    }
}

#[track_caller]
fn finish_together(ends: &mut [&mut End]) -> Totals {
    ends.iter().for_each(|end| end.control.finishing.store(true, Relaxed));
    let patience = ends[0].flows[0].plan.patience;
    let (mut seen, mut seen_at) = (0, Instant::now());
    loop {
        let done = ends.iter().flat_map(|end| &end.threads).all(JoinHandle::is_finished);
        let totals: Totals = ends.iter().map(|end| end.totals()).sum();
        if done {
            for thread in ends.iter_mut().flat_map(|end| end.threads.drain(..)) {
                thread.join().expect("a traffic thread panicked");
            }
            ends.iter().flat_map(|end| &end.flows).for_each(|flow| flow.socket.assert_empty());
            return totals;
        }
        if totals.messages > seen {
            (seen, seen_at) = (totals.messages, Instant::now());
        }
        // A kernel socket waits on a congested port without a time-out.
        assert!(seen_at.elapsed() < 2 * patience, "a sender is stuck");
        thread::sleep(Duration::from_millis(10));
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.control.abandoned.store(true, Relaxed);
    }
}

/// Runs this node's end of a plan with a fixed count, while another node runs the other.
#[track_caller]
pub fn between_nodes(
    node: &Node,
    stack: &Stack,
    local: IpAddr,
    remote: IpAddr,
    plan: Plan,
) -> Totals {
    let mut end = End::bind(stack, local, remote, plan);
    node.barrier("traffic bound");
    end.start();
    let totals = end.finish();
    node.barrier("traffic checked");
    totals
}

/// Both ends, running in this process.
pub struct Exchange([End; 2]);

impl Exchange {
    /// Binds and starts both ends. On one address, the second end's ports follow the first's.
    pub fn start(first: (&Stack, IpAddr), second: (&Stack, IpAddr), plan: Plan) -> Self {
        let one = (first.1, plan.first_port);
        let other =
            (second.1, plan.first_port + if first.1 == second.1 { plan.sockets } else { 0 });
        let mut ends = [
            End::bind_ports(first.0, one, other, plan),
            End::bind_ports(second.0, other, one, plan),
        ];
        ends.iter_mut().for_each(End::start);
        Self(ends)
    }

    /// What both ends have received so far. Fails if any of it was wrong.
    #[track_caller]
    pub fn totals(&self) -> Totals {
        self.0.iter().map(End::totals).sum()
    }

    /// Waits until every socket has received a message whose send had not returned at this call.
    #[track_caller]
    pub fn wait_for_progress(&self) {
        let marks = [1, 0].map(|sender| self.0[sender].counts(|flow| &flow.sent));
        self.0.iter().zip(marks).for_each(|(end, marks)| end.wait_to_pass(&marks));
    }

    /// Ends an endless plan, then waits for all that was sent, and for nothing more.
    #[track_caller]
    pub fn finish(mut self) -> Totals {
        finish_together(&mut self.0.each_mut())
    }
}
