//! Faults that need guests: the daemon's death on RDMA, and netem on both transports.

use std::time::Duration;

use rds_proto::Transport;
use rds_tests::traffic::{self, End, Plan, Sizes};
use rds_tests::{Daemon, Lab, checks, scale, seed, sh};

use crate::support::random_pause;

#[test]
fn kill_9_on_rdma() {
    let kills_each = scale(5, 50);
    Lab::guests(2).limit(Duration::from_secs(scale(600, 1800))).run(|node| {
        let (local, remote) = (node.ipv4(node.number()), node.ipv4(3 - node.number()));
        let daemon = Daemon::builder().supervised().start();
        let stack = daemon.stack();
        let plan = Plan::endless(2, Sizes::UpTo(64 << 10)).paced(Duration::from_millis(2));
        let mut end = End::bind(&stack, local, remote, plan);
        let pinger = stack.bind((local, 0).into());
        node.barrier("bound");
        end.start();

        // The nodes keep their own time, so some kills land in the other's recovery.
        let mut random = fastrand::Rng::with_seed(seed() + u64::from(node.number()));
        for _ in 0..kills_each {
            checks::ping_from(&pinger, remote);
            end.wait_for_progress();
            random_pause(&mut random, Duration::from_millis(500));
            daemon.crash();
        }
        node.barrier("killed");
        println!("{kills_each} kills on RDMA: {}", end.finish());
        pinger.assert_empty();
        assert_eq!(daemon.session(remote).expect("a session").transport, Transport::Rdma);
        node.barrier("checked");
    });
}

#[test]
fn loss_delay_and_reordering() {
    Lab::guests(2).nics(2).hcas(1).run(|node| {
        let (own, peer) = (node.number(), 3 - node.number());
        let daemon = Daemon::builder().tcp(node.second_ipv4(own)).start();
        let paths = [
            ("eth0", node.ipv4(own), node.ipv4(peer), Transport::Rdma),
            ("eth1", node.second_ipv4(own), node.second_ipv4(peer), Transport::Tcp),
        ];
        for (interface, local, remote, transport) in paths {
            sh(&format!(
                "tc qdisc add dev {interface} root netem loss 2% delay 2ms 1ms reorder 2%"
            ));
            let plan = Plan { sizes: Sizes::UpTo(16 << 10), ..Plan::mixed(2, scale(60, 300)) };
            let totals = traffic::between_nodes(node, &daemon.stack(), local, remote, plan);
            assert_eq!(daemon.session(remote).expect("a session").transport, transport);

            let statistics = sh(&format!("tc -s qdisc show dev {interface}"));
            let dropped =
                statistics.split_once("dropped ").and_then(|(_, rest)| rest.split_once(','));
            let dropped: u64 = dropped.and_then(|(count, _)| count.parse().ok()).expect("a count");
            let all_dropped = dropped + {
                node.publish(interface, &dropped.to_string());
                node.fetch(peer, interface).parse::<u64>().expect("a count")
            };
            assert!(all_dropped > 0, "netem lost nothing");
            println!("netem on {transport}, {dropped} packets lost: {totals}");
        }
    });
}
