//! Connections that come from a peer's address, and may not be the peer's.

use rds_proto::Transport;
use rds_proto::wire::HEADER_BYTES;
use rds_simulator::{MILLISECOND, SECOND, Setting};

use crate::{SMALL_BUFFER, count, hosts, play, reach, start};

#[test]
fn a_second_daemon_at_an_address_is_refused_and_the_first_is_undisturbed() {
    play(Setting { has_second_daemon: true, ..hosts(2) }, |stage| {
        let [first, peer] = [0, 1].map(|node| start(stage, node, 4000, SMALL_BUFFER));
        let (second, _) = start(stage, 2, 4001, SMALL_BUFFER);
        reach(stage, first.0, peer, 1);
        let dials = stage.dials(0);
        stage.open_nat();
        stage.send(second, peer.1, 1, 100);
        for _ in 0..40 {
            reach(stage, first.0, peer, 10);
            reach(stage, peer.0, first, 10);
            let pause = stage.random(500 * MILLISECOND);
            stage.run_for(pause);
        }
        assert_eq!(stage.dials(0), dials, "the first has lost its link");
        assert_eq!(stage.arrivals(second, peer.0), 0, "the second has been let in");
        for node in [1, 2] {
            let problems = stage.node(node).status().problems;
            assert!(problems.iter().any(|it| it.contains("another daemon")), "{problems:?}");
        }
    });
}

#[test]
fn one_daemon_behind_nat_keeps_working() {
    play(Setting { has_nat: true, transport: Some(Transport::Tcp), ..hosts(2) }, |stage| {
        let [inner, outer] = [0, 1].map(|node| start(stage, node, 4000, SMALL_BUFFER));
        for round in 0..4 {
            reach(stage, inner.0, outer, 10);
            reach(stage, outer.0, inner, 10);
            // The outer end still has the old link when the inner one dials again.
            stage.restart_unnoticed(0, 3 * SECOND);
            stage.run_for(round * 100 * MILLISECOND);
        }
        assert_eq!(count(stage, 1, "links_refused"), 0);
    });
}

#[test]
fn a_stray_connection_changes_nothing_while_the_link_answers() {
    play(Setting { transport: Some(Transport::Tcp), ..hosts(2) }, |stage| {
        let [low, high] = [0, 1].map(|node| start(stage, node, 4000, SMALL_BUFFER));
        reach(stage, low.0, high, 1);
        let dials = stage.dials(0);
        for round in 0..10 {
            stage.send(high.0, low.1, 100, 1000);
            let (byte, span) =
                (if round % 2 == 0 { 0 } else { stage.random(256) }, stage.random(SECOND));
            stage.stray(low.1.0, high.1.0, vec![byte as u8; HEADER_BYTES], span);
            stage.run_for(span);
            reach(stage, low.0, high, 10);
        }
        stage.run_until("messages are lost", 2 * SECOND, |it| it.arrivals(high.0, low.0) == 1000);
        assert_eq!(stage.dials(0), dials, "the link was lost");
    });
}
