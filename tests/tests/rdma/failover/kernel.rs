//! An RDMA address with `tcp_fallback`, in guest 1, against the kernel in guest 2.

use std::net::IpAddr;

use rds_proto::Transport;
use rds_proto::admin::SessionState;
use rds_tests::traffic::{self, Plan, Sizes, Stream};
use rds_tests::{Daemon, Endpoint, Node, Stack, scale, sh, soaking, wait_until};

use super::faults::{self, ROCE};
use super::numbered::Numbered;
use super::{FAULTY, with_tcp_fallback};
use crate::support::{First, add_addresses, first_messages, other};

const DAEMON: u8 = FAULTY;
const KERNEL: u8 = 2;
const TCP_PORT: u16 = 4600;

/// Sessions that nobody has used: the last bytes of the daemon's address and of the kernel's, and
/// who sends first.
const ON_TCP: [(u8, u8, u8); 4] =
    [(21, 31, KERNEL), (42, 32, DAEMON), (23, 33, DAEMON), (44, 34, KERNEL)];
const ON_BOTH: [(u8, u8); 2] = [(25, 35), (46, 36)];

pub fn is_reached_on_either_transport(node: &Node) {
    let has_daemon = node.number() == DAEMON;
    let own_first = |daemon, kernel| {
        if has_daemon { [daemon, kernel] } else { [kernel, daemon] }.map(|it| node.ipv4(it))
    };
    let on_tcp = ON_TCP.map(|(daemon, kernel, first)| (own_first(daemon, kernel), first));
    let on_both = ON_BOTH.map(|(daemon, kernel)| own_first(daemon, kernel));
    let locals = on_tcp.iter().map(|(pair, _)| pair).chain(&on_both).map(|pair| pair[0]);
    add_addresses(faults::first_interface(node), locals);
    let daemon = has_daemon.then(|| Daemon::builder().config(&with_tcp_fallback()).start());
    let stack = daemon.as_ref().map_or(Stack::Kernel, Daemon::stack);
    let (daemon, stack) = (daemon.as_ref(), &stack);

    if !has_daemon {
        sh("modprobe rds_tcp");
    }
    for &([local, remote], first) in &on_tcp[..scale(2, 4)] {
        first_messages(node, stack, local, remote, First::Node(first));
        let plan = Plan { sizes: Sizes::UpTo(32 << 10), ..Plan::mixed(1, scale(40, 1000)) };
        let totals = traffic::between_nodes(node, stack, local, remote, plan);
        println!("with a kernel on TCP: {totals}");
        wait_until_on(daemon, remote, Transport::Tcp);
    }

    // A kernel's socket sends by the best transport that was loaded when it was bound.
    let tcp_sockets = on_both.map(|[local, _]| stack.bind((local, TCP_PORT).into()));
    if !has_daemon {
        sh("modprobe rds_rdma");
    }
    let mut tcp_sockets = tcp_sockets.into_iter();
    let sessions = on_both.map(|[local, remote]| Session {
        local,
        remote,
        traffic: Numbered::start(node, stack, local, remote),
        tcp_socket: tcp_sockets.next().expect("one for each"),
    });
    changes_repeat_nothing(node, daemon, &sessions);
    sessions.into_iter().for_each(|session| session.finish(node, daemon));
}

#[track_caller]
fn wait_until_on(daemon: Option<&Daemon>, remote: IpAddr, transport: Transport) {
    let Some(daemon) = daemon else { return };
    wait_until(&format!("a link to the kernel on {transport}"), || {
        daemon.session(remote).is_some_and(|it| {
            (it.state, it.transport, it.peer.as_deref())
                == (SessionState::Up, transport, Some("kernel"))
                && it.on_fallback == (transport == Transport::Tcp)
        })
    });
}

fn changes_repeat_nothing(node: &Node, daemon: Option<&Daemon>, sessions: &[Session; 2]) {
    let run_on = |transport, after: &str| {
        sessions.iter().for_each(|it| wait_until_on(daemon, it.remote, transport));
        node.barrier(after);
        sessions.iter().for_each(|it| it.goes_on(transport, daemon.is_none(), after));
        node.barrier("traffic goes on");
    };
    run_on(Transport::Rdma, "linked to a kernel with both transports");
    for round in 0..scale(1, 4) {
        // Each side is deaf in one session. What it sends there is delivered and never acknowledged,
        // and so is what a change of transport could repeat.
        let deaf = (usize::from(node.number()) + round) % 2;
        let rule = format!("ip daddr {} {ROCE}", sessions[deaf].local);
        let first = sessions[deaf].traffic.while_paused(|| faults::drop_incoming(&rule));
        let key = format!("first-unacknowledged-{round}");
        node.publish(&key, &first.to_string());
        let peers_first: u64 = node.fetch(other(node), &key).parse().unwrap();
        sessions[1 - deaf].traffic.wait_for(peers_first + 1);
        node.barrier("messages are unacknowledged");
        faults::remove_hca(node);
        node.barrier("the HCA is gone");
        faults::stop_dropping();
        run_on(Transport::Tcp, "HCA removed, towards a kernel");
        faults::add_hca(node);
        run_on(Transport::Rdma, "HCA added, towards a kernel");
    }
    // Only the HCA's retries can tell that a kernel is silent, and they take long in a guest.
    if soaking() {
        for deaf in [DAEMON, KERNEL] {
            if node.number() == deaf {
                faults::drop_incoming(ROCE);
            }
            run_on(Transport::Tcp, "RoCE dropped, towards a kernel");
            faults::stop_dropping();
            run_on(Transport::Rdma, "RoCE passes again, towards a kernel");
        }
    }
}

/// One side of the traffic between the daemon and a kernel that has both transports.
struct Session {
    local: IpAddr,
    remote: IpAddr,
    traffic: Numbered,
    tcp_socket: Endpoint,
}

impl Session {
    fn goes_on(&self, transport: Transport, is_kernel: bool, after: &str) {
        // The kernel's numbered messages wait for RDMA.
        if transport == Transport::Rdma || is_kernel {
            self.traffic.print_longest_gap(after);
        }
        if transport == Transport::Tcp {
            let stream =
                |from, to| Stream::new(Sizes::UpTo(8 << 10), (from, TCP_PORT), (to, TCP_PORT));
            stream(self.local, self.remote).send(&self.tcp_socket, 0..10);
            stream(self.remote, self.local).receive(&self.tcp_socket, 0..10);
        }
    }

    fn finish(self, node: &Node, daemon: Option<&Daemon>) {
        let missing = self.traffic.finish(node);
        self.tcp_socket.assert_empty();
        if let Some(daemon) = daemon {
            assert_eq!(missing, 0, "the kernel's messages were lost");
            let dropped = daemon.session(self.remote).unwrap().counters["restart_dropped"];
            assert!(dropped > 0, "nothing was unacknowledged at a change");
            node.publish(&format!("dropped-{}", self.remote), &dropped.to_string());
        } else {
            let dropped = node.fetch(DAEMON, &format!("dropped-{}", self.local));
            println!("{missing} messages are missing, and restart_dropped is {dropped}");
            assert!(missing <= dropped.parse().unwrap());
        }
    }
}
