//! RDMA addresses that may also use TCP.

use rds_proto::Transport;
use rds_simulator::{Fault, MILLISECOND, Multipath, PathsSetting, SECOND, Setting, Stage};
use rdsd_base::{Limits, Policy};

use crate::failover::{Pair, await_standbys};
use crate::{LARGE_BUFFER, count, hosts, play, reach, start};

pub fn with_fallback(nodes: u8) -> Setting {
    Setting {
        transport: Some(Transport::Rdma),
        multipath: Multipath { tcp_fallback: true, ..Multipath::default() },
        ..hosts(nodes)
    }
}

/// Whether a host has sessions with a link, and all of those are on `transport`.
fn is_on(stage: &Stage, node: usize, transport: Transport) -> bool {
    let linked: Vec<_> =
        stage.node(node).status().sessions.into_iter().filter(|it| it.peer.is_some()).collect();
    !linked.is_empty()
        && linked
            .iter()
            .all(|it| (it.transport, it.on_fallback) == (transport, transport == Transport::Tcp))
}

#[test]
fn a_session_goes_from_rdma_to_tcp_and_back() {
    play(Setting { types_of_service: Some(&[0, 5]), ..with_fallback(2) }, |stage| {
        let (pair, node) = (Pair::start(stage), stage.random(2) as usize);
        assert!(is_on(stage, 0, Transport::Rdma));
        stage.set_hca(node, false);
        pair.exchange(stage, 100 * MILLISECOND);
        stage.run_for(100 * MILLISECOND);
        assert!(is_on(stage, 0, Transport::Tcp) && count(stage, 1, "tcp_fallbacks") > 0);

        stage.restart_unnoticed(node, 0);
        pair.exchange(stage, 2 * SECOND);
        stage.set_hca(node, true);
        stage.run_until("it does not return", 6 * SECOND, |it| is_on(it, 0, Transport::Rdma));
        pair.exchange(stage, SECOND);
    });
}

#[test]
fn hosts_that_first_meet_on_tcp_move_to_rdma_with_each_type_of_service() {
    play(Setting { types_of_service: Some(&[5]), ..with_fallback(2) }, |stage| {
        stage.set_hca(1, false);
        let pair = Pair([0, 1].map(|node| start(stage, node, 4000, LARGE_BUFFER)));
        pair.exchange(stage, 2 * SECOND);
        stage.set_hca(1, true);
        stage.run_until("they stay", 2 * SECOND, |it| is_on(it, 0, Transport::Rdma));
        // Later messages follow those that are unacknowledged.
        stage.finish(pair.0[0].0, SECOND);
        await_standbys(stage);
        pair.exchange(stage, SECOND);
        let sessions = stage.node(0).status().sessions;
        assert!(sessions.iter().any(|it| it.tos == 5 && it.counters["messages_sent"] == 10));
    });
}

#[test]
fn one_address_talks_to_hosts_with_an_hca_and_without() {
    play(Setting { types_of_service: Some(&[0, 5]), ..with_fallback(3) }, |stage| {
        // The host without has the address between the others', and no setting of its own.
        stage.set_transport(1, Transport::Tcp);
        stage.set_multipath(1, Multipath::default());
        let programs = [0, 1, 2].map(|node| start(stage, node, 4000, LARGE_BUFFER));
        let first = stage.random(3) as usize;
        for from in [first, (first + 1) % 3, (first + 2) % 3] {
            for to in (0..3).filter(|&to| to != from) {
                reach(stage, programs[from].0, programs[to], 10);
            }
        }
        for session in stage.node(0).status().sessions.iter().filter(|it| it.peer.is_some()) {
            let lacks_hca = session.remote == stage.node(1).host.ip();
            assert_eq!(session.on_fallback, lacks_hca, "{session:?}");
        }
    });
}

#[test]
fn a_kernel_without_an_hca_is_reached_by_tcp() {
    for kernel in [10, 90] {
        let setting = Setting {
            kernel: Some(kernel),
            kernel_transport: Some(Transport::Tcp),
            ..with_fallback(1)
        };
        play(Setting { types_of_service: Some(&[0, 5]), ..setting }, |stage| {
            let ((program, own), to) =
                (start(stage, 0, 4000, LARGE_BUFFER), stage.kernel_address());
            if stage.random(2) == 0 {
                stage.send_from_kernel(own, 100);
                stage.run_until("it is lost", SECOND, |it| it.arrivals_from_kernel(program) == 1);
            }
            stage.send(program, to, 10, 100);
            stage.run_until("they are lost", 2 * SECOND, |it| it.reads_by_kernel() == 10);
            stage.run_for(20 * SECOND);
            assert!(is_on(stage, 0, Transport::Tcp));
            assert_eq!(count(stage, 0, "links_established"), 1);
        });
    }
}

/// The messages of a ToS are copied to the log of the one TCP link, which holds a pong by then.
#[test]
fn crashes_while_messages_move_to_tcp_cost_a_user_no_more_room() {
    let setting =
        Setting { kernel: Some(90), kernel_transport: Some(Transport::Tcp), ..with_fallback(1) };
    play(Setting { types_of_service: Some(&[5]), ..setting }, |stage| {
        let (program, to) = (start(stage, 0, 4000, LARGE_BUFFER).0, stage.kernel_address());
        stage.isolate(0, SECOND);
        stage.send(program, to, 30, 100_000);
        stage.run_for(500 * MILLISECOND);
        let limits = Limits { send_bytes: 1 << 20, ..Limits::default() };
        stage.reload(0, Policy { limits, ..Policy::default() });
        stage.suffer(&[Fault::Crash], 3000);
        stage.run_until("some are lost", 10 * SECOND, |it| it.reads_by_kernel() == 30);
    });
}

/// A kernel refuses a request while it has a link, or is making one.
#[test]
fn a_kernel_that_refuses_one_request_is_not_taken_to_lack_an_hca() {
    for kernel in [10, 90] {
        let setting = Setting { kernel: Some(kernel), kernel_has_both: true, ..with_fallback(1) };
        play(setting, |stage| {
            let (program, to) = (start(stage, 0, 4000, LARGE_BUFFER).0, stage.kernel_address());
            stage.send(program, to, 1, 100);
            stage.finish(program, SECOND);
            stage.restart_unnoticed(0, 10 * SECOND);
            stage.lose_store(0);
            stage.send(program, to, 1, 100);
            stage.run_until("it is lost", 2 * SECOND, |it| it.reads_by_kernel() == 2);
            assert_eq!(stage.dials_on(0, Transport::Tcp), 0);
        });
    }
}

#[test]
fn a_change_of_transport_repeats_nothing_to_a_kernel_or_from_it() {
    for kernel in [10, 90] {
        play(
            Setting { kernel: Some(kernel), kernel_has_both: true, ..with_fallback(1) },
            |stage| {
                let ((program, own), to) =
                    (start(stage, 0, 4000, LARGE_BUFFER), stage.kernel_address());
                // The HCA goes with messages delivered each way, and not yet acknowledged.
                stage.send(program, to, 5, 3000);
                stage.finish(program, SECOND);
                stage.send_at_once(program, to, 20, 3000);
                (0..5).for_each(|_| stage.send_from_kernel(own, 100));
                stage.run_until("it is stuck", SECOND, |it| it.arrivals_from_kernel(program) > 1);
                stage.set_hca(0, false);
                stage.run_for(4 * SECOND);
                assert_eq!(count(stage, 0, "tcp_fallbacks"), 0, "RDMA has not had its time");
                stage.run_until("it does not fall back", 3 * SECOND, |it| {
                    is_on(it, 0, Transport::Tcp)
                });
                stage.finish(program, SECOND);

                // The way back is planned, so it drops nothing.
                let dropped = count(stage, 0, "restart_dropped");
                stage.set_hca(0, true);
                let mut goal = stage.reads_by_kernel();
                for _ in 0..2000 {
                    if is_on(stage, 0, Transport::Rdma) {
                        break;
                    }
                    stage.send(program, to, 1, 100);
                    stage.run_for(MILLISECOND);
                    goal += 1;
                }
                assert!(is_on(stage, 0, Transport::Rdma));
                stage.run_until("some are lost", SECOND, |it| {
                    it.reads_by_kernel() == goal && it.arrivals_from_kernel(program) == 5
                });
                assert_eq!(count(stage, 0, "restart_dropped"), dropped);
            },
        );
    }
}

#[test]
fn a_link_for_every_type_of_service_outlasts_the_arrival_of_an_hca_at_one_end() {
    let setting = Setting { transport: Some(Transport::Tcp), ..with_fallback(2) };
    play(Setting { types_of_service: Some(&[5]), ..setting }, |stage| {
        let pair = Pair::start(stage);
        stage.set_transport(0, Transport::Rdma);
        pair.exchange(stage, SECOND);
    });
}

#[test]
fn a_peer_that_has_changed_its_transport_while_out_of_reach_is_found_on_another_rail() {
    let multipath = Multipath { paths: PathsSetting::InOrder, tcp_fallback: true };
    play(Setting { multipath, ..with_fallback(2) }, |stage| {
        let (pair, node) = (Pair::start(stage), stage.random(2) as usize);
        stage.isolate(node, 9 * SECOND);
        stage.set_carrier(node, 0, false);
        stage.set_transport(node, Transport::Tcp);
        stage.run_for(9 * SECOND);
        pair.exchange(stage, 5 * SECOND);
        let links = count(stage, 0, "links_established");
        stage.run_for(5 * SECOND);
        assert!(count(stage, 0, "links_established") <= links + 1, "it does not settle");
    });
}

#[test]
fn a_session_that_the_peer_opened_follows_it_to_tcp() {
    play(Setting { types_of_service: Some(&[5]), ..with_fallback(2) }, |stage| {
        let [first, second] = [0, 1].map(|node| start(stage, node, 4000, LARGE_BUFFER));
        reach(stage, first.0, second, 1);
        stage.finish(first.0, SECOND);
        stage.set_multipath(0, Multipath::default());
        stage.set_transport(0, Transport::Tcp);
        reach(stage, second.0, first, 10);
    });
}
