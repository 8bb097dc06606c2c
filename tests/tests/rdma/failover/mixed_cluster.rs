//! Two guests with HCAs, and two native daemons with none: one below their addresses, one above.

use std::net::IpAddr;
use std::thread;

use rds_proto::Transport;
use rds_proto::admin::{Session, SessionState};
use rds_tests::traffic::{End, Plan, Sizes};
use rds_tests::{Daemon, NATIVE, Node, checks, scale, sh, wait_until};

use super::faults::first_interface;
use super::{TYPES_OF_SERVICE, with_tcp_fallback};
use crate::support::add_addresses;

/// The last bytes of their addresses.
const WITH_HCA: [u8; 2] = [11, 12];
const WITHOUT_HCA: [u8; 2] = [5, NATIVE];

pub fn talks_from_one_address_each(node: &Node) {
    let is_native = node.number() == NATIVE;
    let (interface, own) = match is_native {
        true => ("lab", &WITHOUT_HCA[..]),
        false => (first_interface(node), &WITH_HCA[usize::from(node.number() - 1)..][..1]),
    };
    add_addresses(interface, [node.ipv4(own[0])]);
    let hosts: Vec<_> = own.iter().map(|&number| Member::start(node, number)).collect();
    node.barrier("the cluster has started");
    // One guest must find out that these peers have no HCA. The other is called by them.
    thread::scope(|scope| {
        for host in &hosts {
            for &peer in &host.peers {
                if host.number == WITH_HCA[0] || peer == WITH_HCA[1] {
                    let (stack, [from, to]) =
                        (host.daemon.stack(), [host.number, peer].map(|it| node.ipv4(it)));
                    scope.spawn(move || checks::ping(&stack, from, to));
                }
            }
        }
    });

    let mut ends: Vec<_> = hosts.iter().flat_map(|host| host.bind(node)).collect();
    node.barrier("the cluster is bound");
    ends.iter_mut().for_each(End::start);
    let totals: rds_tests::traffic::Totals = ends.iter_mut().map(End::finish).sum();
    println!("in the mixed cluster: {totals}");
    hosts.iter().for_each(|host| host.check_transports(node));
    node.barrier("the cluster is checked");
    drop((ends, hosts));
    sh(&format!("ip addr del {}/24 dev {interface}", node.ipv4(own[0])));
}

struct Member {
    number: u8,
    peers: Vec<u8>,
    daemon: Daemon,
}

impl Member {
    fn start(node: &Node, number: u8) -> Self {
        let mut peers: Vec<_> = WITH_HCA.into_iter().filter(|&peer| peer != number).collect();
        let builder = if WITH_HCA.contains(&number) {
            peers.extend(WITHOUT_HCA);
            Daemon::builder().config(&with_tcp_fallback())
        } else {
            Daemon::builder().tcp(node.ipv4(number)).config("timeouts.peer = '60s'")
        };
        Self { number, peers, daemon: builder.start() }
    }

    fn bind(&self, node: &Node) -> Vec<End> {
        let plan = Plan { sizes: Sizes::UpTo(32 << 10), ..Plan::mixed(1, scale(40, 1000)) };
        let end = |peer: u8, tos: u8| {
            let port = 4000 + 64 * (u16::from(self.number) + u16::from(peer)) + u16::from(tos);
            let plan = Plan { tos, ..plan }.on_ports_from(port);
            End::bind(&self.daemon.stack(), node.ipv4(self.number), node.ipv4(peer), plan)
        };
        self.peers.iter().flat_map(|&peer| TYPES_OF_SERVICE.map(|tos| end(peer, tos))).collect()
    }

    fn check_transports(&self, node: &Node) {
        let has_hca = WITH_HCA.contains(&self.number);
        for &peer in &self.peers {
            let remote: IpAddr = node.ipv4(peer);
            let transport =
                if has_hca && WITH_HCA.contains(&peer) { Transport::Rdma } else { Transport::Tcp };
            let is_right = |it: &Session| {
                (it.local, it.transport) == (node.ipv4(self.number), transport)
                    && it.on_fallback == (has_hca && transport == Transport::Tcp)
            };
            wait_until(&format!("{remote} to be reached by {transport}"), || {
                let mut up = self.daemon.status().sessions;
                up.retain(|it| it.remote == remote && it.state == SessionState::Up);
                let has_all = match transport {
                    Transport::Rdma => up.iter().map(|it| it.tos).eq(TYPES_OF_SERVICE),
                    _ => !up.is_empty(),
                };
                // On a busy machine the traffic may have run before RDMA was up, all in one session.
                for tos in TYPES_OF_SERVICE.into_iter().filter(|_| !has_all && !up.is_empty()) {
                    let socket = self.daemon.stack().bind((node.ipv4(self.number), 0).into());
                    socket.rds().set_tos(tos).unwrap();
                    socket.send_to(&[], (remote, 0).into()).unwrap();
                    socket.rds().flush().unwrap();
                }
                has_all && up.iter().all(is_right)
            });
        }
        assert_eq!(self.daemon.counter("restart_dropped"), 0);
    }
}
