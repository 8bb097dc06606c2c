//! From RDMA to TCP and back, between two daemons.

use rds_proto::Transport;
use rds_proto::admin::{Event, Request};
use rds_tests::{Daemon, Node, admin, checks, scale, soaking, wait_until};

use super::faults::{self, ROCE};
use super::offers::Offers;
use super::pair::{Pair, open_tcp_ports};
use super::{FAULTY, TIMEOUTS, with_tcp_fallback};

pub fn takes_over_and_gives_way(node: &Node) {
    let daemon = Daemon::builder().supervised().config(TIMEOUTS).start();
    let pair = Pair::start(node, &daemon);
    let [rdma, tcp] = [Transport::Rdma, Transport::Tcp].map(|it| pair.own_path(it));
    pair.runs_on(rdma, "started with no fallback");
    assert_eq!(open_tcp_ports(), [0_u16; 0], "nobody asked for TCP");
    daemon.reload(&with_tcp_fallback());
    wait_until("the TCP ports to open", || open_tcp_ports() == [16385, 16386]);
    pair.is_ready(rdma, tcp);

    let mut offers = Offers::exchange(&pair);
    for _ in 0..scale(1, 4) {
        falls_back(&pair, "RoCE dropped", || faults::drop_incoming(ROCE));
        offers.work();
        returns(&pair, "RoCE passes again", faults::stop_dropping);
        offers.work();

        falls_back(&pair, "the only HCA removed", || faults::remove_hca(node));
        checks::ping(&daemon.stack(), pair.local, pair.remote);
        shows_the_fallback(&daemon);
        offers.work();
        // New ones need no HCA either.
        offers.renew();
        offers.work();
        if soaking() {
            node.barrier("offers work with no HCA");
            if node.number() == FAULTY {
                daemon.crash();
            }
            node.barrier("killed");
            pair.runs_on(tcp, "kill -9 with no HCA");
        }
        returns(&pair, "the only HCA added", || faults::add_hca(node));
        offers.renew();
        offers.work();
    }
    drop(offers);

    node.barrier("the fallback is to be turned off");
    daemon.reload(TIMEOUTS);
    wait_until("the TCP ports to close", || open_tcp_ports().is_empty());
    pair.runs_on(rdma, "the fallback turned off");
    pair.finish();
}

fn events(daemon: &Daemon, after: u64) -> Vec<Event> {
    admin::request(&daemon.socket_path(), &Request::Events { after }).expect("the events")
}

fn shows_the_fallback(daemon: &Daemon) {
    for (command, [start, end]) in [
        ("status", ["tcp (fallback)", ""]),
        ("doctor", ["is on its TCP fallback", ""]),
        ("metrics", ["rdsd_session_on_fallback{", " 1"]),
    ] {
        let output = daemon.rdsctl().arg(command).output().expect("rdsctl runs").stdout;
        let output = String::from_utf8(output).expect("text");
        assert!(output.lines().any(|it| it.contains(start) && it.ends_with(end)), "{output}");
    }
}

#[track_caller]
fn falls_back(pair: &Pair, name: &str, fault: impl FnOnce()) {
    let fallbacks = pair.daemon.counter("tcp_fallbacks");
    let last_event = events(pair.daemon, 0).last().map_or(0, |event| event.number);
    pair.node.barrier("RDMA is to fail");
    fault();
    let sessions = pair.runs_on(pair.own_path(Transport::Tcp), name);
    assert!(sessions.iter().all(|it| it.on_fallback && it.device.is_none()), "{sessions:#?}");
    assert!(pair.daemon.counter("tcp_fallbacks") >= fallbacks + sessions.len() as u64);
    let events = events(pair.daemon, last_event);
    let says_so =
        |it: &Event| it.subject.contains(&pair.remote.to_string()) && it.text.contains("fallback");
    assert!(events.iter().any(says_so), "{events:#?}");
}

#[track_caller]
fn returns(pair: &Pair, name: &str, repair: impl FnOnce()) {
    let [rdma, tcp] = [Transport::Rdma, Transport::Tcp].map(|it| pair.own_path(it));
    pair.node.barrier("RDMA is to return");
    repair();
    let sessions = pair.runs_on(rdma, name);
    assert!(sessions.iter().all(|it| !it.on_fallback), "{sessions:#?}");
    pair.is_ready(rdma, tcp);
}
