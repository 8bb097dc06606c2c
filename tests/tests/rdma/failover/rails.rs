//! Two rails, each with its own subnet and its own HCAs.

use rds::Status;
use rds_proto::Transport;
use rds_proto::admin::{PathEnds, PathState};
use rds_tests::{Daemon, Node, checks, scale, soaking};

use super::faults::{self, FIRST_RAIL, TRANSFERS};
use super::offers::Offers;
use super::pair::{Pair, open_tcp_ports, state_of};
use super::{FAULTY, TIMEOUTS};
use crate::support::other;

pub fn fail_over_and_back(node: &Node) {
    let interface = faults::first_interface(node);
    let config = format!("paths = ['{interface}', 'eth1']\n{TIMEOUTS}");
    let daemon = Daemon::builder().workers(node.number().into()).supervised().config(&config);
    let daemon = daemon.start();
    let pair = Pair::start(node, &daemon);
    let first = pair.own_path(Transport::Rdma);
    let [local, remote] = [node.number(), other(node)].map(|number| node.second_ipv4(number));
    let second = PathEnds { local, remote, ..first };
    pair.is_ready(first, second);
    assert_eq!(open_tcp_ports(), [0_u16; 0], "paths on RDMA need no TCP port");

    let mut rails = Rails { offers: Offers::exchange(&pair), pair: &pair, first, second };
    for round in 0..scale(1, 4) {
        rails.is_drained(1 + round % 2, interface);
        rails.loses_its_carrier();
        rails.falls_silent(&[1 + round % 2], round < 2);
        rails.falls_silent(&[1, 2], round >= 2);
        rails.loses_its_hca();
        rails.is_set_down_and_the_daemon_dies();
        if soaking() {
            rails.falls_silent_and_both_daemons_die();
        }
    }
    assert_eq!(daemon.counter("tcp_fallbacks"), 0);
    drop(rails);
    pair.finish();
}

/// Each method is a fault of the first rail, and ends with both rails working again.
struct Rails<'a> {
    pair: &'a Pair<'a>,
    offers: Offers<'a>,
    first: PathEnds,
    second: PathEnds,
}

impl Rails<'_> {
    #[track_caller]
    fn fails_over(&self, after: &str) {
        for session in self.pair.runs_on(self.second, after) {
            assert_eq!((session.device.as_deref(), session.on_fallback), (Some("rxe1"), false));
        }
    }

    #[track_caller]
    fn fails_back(&self, after: &str) {
        for session in self.pair.runs_on(self.first, after) {
            assert_eq!(session.device.as_deref(), Some("rxe0"));
        }
        self.pair.is_ready(self.first, self.second);
    }

    /// Programs keep the address that they know, whatever has become of its rail.
    #[track_caller]
    fn a_new_socket_works(&self) {
        checks::ping(&self.pair.daemon.stack(), self.pair.local, self.pair.remote);
    }

    fn is_drained(&mut self, at: u8, interface: &str) {
        let Pair { node, daemon, local, .. } = *self.pair;
        let drain = |drained| {
            if node.number() == at {
                assert!(daemon.set_drained(interface, drained).contains(&local));
                assert_eq!(daemon.status().drained_addresses.contains(&local), drained);
            }
        };
        let switches = daemon.counter("path_switches");
        node.barrier("switches counted");
        drain(true);
        self.fails_over("drained");
        self.pair.wait_until_all("both ends to show the drain", |session| {
            session.paths.iter().any(|it| it.path == self.first && it.drained)
        });
        self.offers.work();
        node.barrier("offers work while drained");
        drain(false);
        self.fails_back("no longer drained");
        self.offers.work();
        assert!(daemon.counter("path_switches") >= switches + 4, "two sessions went and came back");
    }

    fn loses_its_carrier(&mut self) {
        let Pair { node, daemon, .. } = *self.pair;
        let failures = daemon.counter("path_failures");
        node.barrier("failures counted");
        faults::inflict(node, "ip link set eth0 down");
        self.fails_over("carrier lost");
        if node.number() == FAULTY {
            self.pair.wait_until_all("the path to show its failure", |session| {
                state_of(session, self.first) == Some(PathState::Down)
                    && session.paths[0].last_failure.is_some()
            });
            assert!(daemon.counter("path_failures") >= failures + 2);
        }
        self.a_new_socket_works();
        self.offers.work();
        node.barrier("offers work without the carrier");
        faults::inflict(node, "ip link set eth0 up");
        self.fails_back("carrier back");
        self.offers.work();
    }

    /// The `deaf` guests hear nothing on it, and a WRITE or READ towards the first is under way.
    fn falls_silent(&mut self, deaf: &[u8], writes: bool) {
        let is_deaf = deaf.contains(&self.pair.node.number());
        let drop_incoming = |packets| {
            if is_deaf {
                faults::drop_incoming(packets);
            }
        };
        // So the transfer is on this rail, and unfinished, however the guests are scheduled.
        drop_incoming(TRANSFERS);
        self.offers.fail(deaf[0], writes, Status::Dropped, || drop_incoming(FIRST_RAIL));
        self.fails_over(if deaf.len() == 1 { "silent one way" } else { "silent both ways" });
        self.offers.work();
        self.pair.node.barrier("offers work in the silence");
        faults::stop_dropping();
        self.fails_back("no longer silent");
        self.offers.work();
    }

    fn loses_its_hca(&mut self) {
        let node = self.pair.node;
        node.barrier("the HCA is to go");
        faults::remove_hca(node);
        self.fails_over("HCA removed");
        self.a_new_socket_works();
        self.offers.work();
        node.barrier("offers work without the HCA");
        faults::add_hca(node);
        self.fails_back("HCA added");
        self.offers.fail(FAULTY, true, Status::RemoteError, || {});
        // A refusal ends the link that it came on.
        self.fails_back("an offer of the old HCA refused");
        self.offers.renew();
        self.offers.work();
    }

    fn is_set_down_and_the_daemon_dies(&mut self) {
        let Pair { node, daemon, .. } = *self.pair;
        node.barrier("the interface is to go down");
        faults::inflict(node, "ip link set cable down");
        self.fails_over("interface down");
        self.a_new_socket_works();
        self.offers.work();
        node.barrier("offers work with the interface down");
        if node.number() == FAULTY {
            daemon.crash();
        }
        node.barrier("killed");
        self.fails_over("kill -9 with the interface down");
        self.a_new_socket_works();
        // Soft-RoCE would never connect again through the device that it had.
        faults::remove_hca(node);
        faults::inflict(node, "ip link set cable up");
        faults::add_hca(node);
        self.fails_back("interface up");
        self.offers.renew();
        self.offers.work();
    }

    /// Neither can then learn the other's paths afresh.
    fn falls_silent_and_both_daemons_die(&mut self) {
        self.pair.node.barrier("the rail is to fall silent");
        faults::drop_incoming(FIRST_RAIL);
        self.fails_over("silent both ways");
        self.pair.daemon.crash();
        self.pair.node.barrier("both killed");
        self.fails_over("kill -9 of both in the silence");
        faults::stop_dropping();
        self.fails_back("no longer silent");
        self.offers.renew();
        self.offers.work();
    }
}
