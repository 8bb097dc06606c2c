//! One counter in guest 1. Its owner, a client beside it, and clients of guest 2 on RDMA and on TCP all
//! add to it, while the links are reset.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::Duration;

use rds::{Access, Cookie, Transport};
use rds_tests::atomics::{self, Tally};
use rds_tests::{Daemon, Node, wait_until};

use crate::support::other;

const PORT: u16 = 4800;
/// Each client goes on until it has made so many additions, and lost so many to a reset.
const SUCCESSES: usize = 50;
const LOSSES: u64 = 2;

/// The daemons serve their second NIC by TCP.
pub fn on_every_transport_at_once(node: &Node, daemon: &Daemon) {
    if node.number() == 1 {
        own(node, daemon)
    } else {
        visit(node, daemon)
    }
    node.barrier("the counter is checked");
}

fn own(node: &Node, daemon: &Daemon) {
    let [owner, neighbour] = [PORT, 0].map(|port| daemon.stack().bind((node.ipv4(1), port).into()));
    let region = owner.rds().allocate_region(4096).unwrap();
    let offer = region.offer_with_atomics(64..72, Access::Read).unwrap();
    let (counter, is_over) = (region.atomic_u64(64), AtomicBool::new(false));
    node.publish("counter", &offer.cookie().to_bits().to_string());
    // The pauses leave the guest's one CPU to the daemon.
    let is_enough = |_: &Tally| {
        thread::sleep(Duration::from_millis(2));
        is_over.load(SeqCst)
    };
    let tallies = thread::scope(|scope| {
        let target = ((node.ipv4(1), PORT).into(), offer.cookie());
        let (socket, is_enough) = (neighbour.rds(), &is_enough);
        let local = scope.spawn(move || atomics::add(socket, target, is_enough));
        let own = scope.spawn(move || add_directly(counter, is_enough));
        let reports = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            ["rdma", "tcp"].map(|key| decode(&node.fetch(2, key)))
        }));
        is_over.store(true, SeqCst);
        let others = [local, own].map(|thread| thread.join().unwrap());
        Vec::from_iter(reports.unwrap().into_iter().chain(others))
    });
    assert!(tallies.iter().all(|tally| !tally.found.is_empty()));
    atomics::check(&tallies, counter.load(SeqCst));
}

fn add_directly(counter: &AtomicU64, is_enough: impl Fn(&Tally) -> bool) -> Tally {
    let mut tally = Tally::default();
    while !is_enough(&tally) {
        tally.found.push(counter.fetch_add(1, SeqCst));
    }
    tally
}

fn visit(node: &Node, daemon: &Daemon) {
    let cookie = Cookie::from_bits(node.fetch(1, "counter").parse().unwrap());
    let ways =
        [(Node::ipv4 as fn(&Node, u8) -> _, Transport::Rdma), (Node::second_ipv4, Transport::Tcp)];
    let tallies = thread::scope(|scope| {
        let threads = ways.map(|(address, transport)| {
            let (local, owner) =
                (address(node, 2), SocketAddr::new(address(node, other(node)), PORT));
            let socket = daemon.stack().bind((local, 0).into());
            assert_eq!(socket.rds().transport(), transport);
            let is_enough = |it: &Tally| it.found.len() >= SUCCESSES && it.unknown >= LOSSES;
            (
                scope.spawn(move || atomics::add(socket.rds(), (owner, cookie), is_enough)),
                owner.ip(),
            )
        });
        while threads.iter().any(|(thread, _)| !thread.is_finished()) {
            for (thread, peer) in &threads {
                let received =
                    || daemon.session(*peer).map_or(0, |it| it.counters["frames_received"]);
                let before = received();
                wait_until("some answers", || thread.is_finished() || received() > before + 20);
                daemon.reset(*peer);
            }
        }
        threads.map(|(thread, _)| thread.join().unwrap())
    });
    for (key, Tally { found, unknown }) in ["rdma", "tcp"].into_iter().zip(tallies) {
        node.publish(key, &serde_json::json!([found, unknown]).to_string());
    }
}

fn decode(report: &str) -> Tally {
    let (found, unknown) = serde_json::from_str(report).unwrap();
    Tally { found, unknown }
}
