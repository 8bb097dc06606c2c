//! Sessions between hosts that have two rails.

use rds_proto::Transport;
use rds_proto::admin::PathState;
use rds_simulator::{
    Actor, Address, FLOATING_HOST, MILLISECOND, Micros, Multipath, PathsSetting, Quality, SECOND,
    Setting, Stage, rail_of,
};
use rdsd_fakes::host;

use crate::{LARGE_BUFFER, SMALL_BUFFER, USER, count, hosts, play, reach, start};

const LAN: Quality =
    Quality { round_trip: 200, bytes_per_micro: 1250, window_bytes: 1 << 18, receives: 32 };

fn rails(nodes: u8, paths: PathsSetting) -> Setting {
    let multipath = Multipath { paths, tcp_fallback: false };
    Setting { multipath, quality: Some(LAN), types_of_service: Some(&[0, 5]), ..hosts(nodes) }
}

/// A program on each of two hosts.
#[derive(Clone, Copy)]
pub struct Pair(pub [(Actor, Address); 2]);

impl Pair {
    /// Starts them, and waits until each session between them has a link on every path.
    pub fn start(stage: &mut Stage) -> Self {
        let pair = Self([0, 1].map(|node| start(stage, node, 4000, LARGE_BUFFER)));
        pair.exchange(stage, 2 * SECOND);
        await_standbys(stage);
        pair
    }

    /// Has each send to the other. All must be read within `patience`.
    pub fn exchange(self, stage: &mut Stage, patience: Micros) {
        let [(a, to_a), (b, to_b)] = self.0;
        let goals = [stage.arrivals(a, b) + 10, stage.arrivals(b, a) + 10];
        stage.send(a, to_b, 10, 3000);
        stage.send(b, to_a, 10, 3000);
        stage.run_until("the messages are late", patience, |it| {
            [it.arrivals(a, b), it.arrivals(b, a)] == goals
        });
    }
}

pub fn await_standbys(stage: &mut Stage) {
    stage.run_until("a path has no link", 15 * SECOND, |it| {
        let sessions = [0, 1].into_iter().flat_map(|node| it.node(node).status().sessions);
        let mut paths = sessions.flat_map(|session| session.paths);
        paths.all(|path| path.state <= PathState::Standby && path.round_trip_micros.is_some())
    });
    // The leader's first move follows its last standby.
    stage.run_for(50 * MILLISECOND);
}

/// The rail of each of a host's sessions that has a link.
fn rails_in_use(stage: &Stage, node: usize) -> Vec<usize> {
    let paths = stage.node(node).status().sessions.into_iter().filter_map(|it| it.path);
    let remote = paths.filter(|path| path.transport != Transport::Local);
    remote.map(|path| rail_of(path.local.into())).collect()
}

fn is_all_on(stage: &Stage, rail: usize) -> bool {
    let used = rails_in_use(stage, 0);
    !used.is_empty() && used.iter().all(|&it| it == rail)
}

#[test]
fn a_lost_carrier_fails_over_at_once_and_the_session_returns_after_a_wait() {
    play(rails(2, PathsSetting::InOrder), |stage| {
        let (pair, node) = (Pair::start(stage), stage.random(2) as usize);
        assert!(is_all_on(stage, 0));
        stage.set_carrier(node, 0, false);
        pair.exchange(stage, 20 * MILLISECOND);
        stage.run_for(10 * SECOND);
        let paths = stage.node(1 - node).status().sessions.remove(0).paths;
        assert_eq!([paths[0].state, paths[1].state], [PathState::Down, PathState::Active]);
        assert!(paths[0].last_failure.as_ref().unwrap().contains("peer's interface is down"));

        stage.set_carrier(node, 0, true);
        stage.run_for(2900 * MILLISECOND);
        assert!(is_all_on(stage, 1), "it has not waited");
        stage.run_until("it does not return", 2 * SECOND, |it| is_all_on(it, 0));
        pair.exchange(stage, 20 * MILLISECOND);
    });
}

#[test]
fn a_port_that_flaps_does_not_keep_traffic_bouncing() {
    play(Setting { types_of_service: None, ..rails(2, PathsSetting::InOrder) }, |stage| {
        let (pair, node) = (Pair::start(stage), stage.random(2) as usize);
        let is_silent = stage.random(2) == 0;
        for _ in 0..8 {
            if is_silent {
                stage.silence_rail(node, 0, 2 * SECOND, true);
            } else {
                stage.set_carrier(node, 0, false);
            }
            pair.exchange(stage, SECOND);
            stage.run_for(2 * SECOND);
            stage.set_carrier(node, 0, true);
            stage.run_for(5 * SECOND);
        }
        // It returns once. The second time it would have to work for six seconds.
        assert_eq!(count(stage, 0, "path_switches"), 3);
        stage.run_until("it never returns", 25 * SECOND, |it| is_all_on(it, 0));
    });
}

#[test]
fn a_path_that_falls_silent_is_left_within_a_second() {
    play(rails(2, PathsSetting::InOrder), |stage| {
        let Pair([(sender, _), (reader, to)]) = Pair::start(stage);
        let pause = stage.random(2 * SECOND);
        stage.run_for(pause);
        let (node, both_ways) = (stage.random(2) as usize, stage.random(2) == 0);
        stage.silence_rail(node, 0, 7 * SECOND, both_ways);
        stage.send(sender, to, 20, 3000);
        stage.run_until("the path is kept", SECOND, |it| {
            it.arrivals(sender, reader) == 30 && rails_in_use(it, 0).contains(&1)
        });
    });
}

#[test]
fn a_relief_that_a_silent_path_has_lost_comes_by_another() {
    play(Setting { types_of_service: None, ..rails(2, PathsSetting::InOrder) }, |stage| {
        let Pair([(sender, _), _]) = Pair::start(stage);
        let (reader, to) = start(stage, 1, 4001, SMALL_BUFFER);
        stage.set_reading(reader, false);
        stage.send(sender, to, 20, 8000);
        stage.run_until("the port is not congested", SECOND, |it| it.is_congested(sender, to));
        stage.run_for(200 * MILLISECOND);
        // Nothing is unacknowledged, so neither end would notice.
        stage.silence_rail(0, 0, 7 * SECOND, false);
        stage.set_reading(reader, true);
        stage.run_until("the sender is held back", SECOND, |it| !it.is_congested(sender, to));
    });
}

#[test]
fn a_peer_that_is_only_slow_costs_no_failover() {
    play(rails(2, PathsSetting::InOrder), |stage| {
        let pair = Pair::start(stage);
        stage.pause(1, 1200 * MILLISECOND);
        pair.exchange(stage, 2 * SECOND);
        assert_eq!([0, 1].map(|node| count(stage, node, "path_switches")), [0; 2]);
    });
}

#[test]
fn a_message_that_takes_longer_than_the_timeout_costs_no_failover() {
    let slow = Quality { bytes_per_micro: 1, window_bytes: 1 << 15, ..LAN };
    play(Setting { quality: Some(slow), ..rails(2, PathsSetting::InOrder) }, |stage| {
        let Pair([(sender, _), (reader, to)]) = Pair::start(stage);
        stage.send(sender, to, 1, 1 << 20);
        stage.run_until("it never arrives", 2 * SECOND, |it| it.arrivals(sender, reader) == 11);
        assert_eq!(count(stage, 0, "path_switches"), 0);
    });
}

#[test]
fn a_drain_at_either_end_moves_traffic_and_outlasts_a_restart() {
    play(rails(2, PathsSetting::InOrder), |stage| {
        let (pair, node) = (Pair::start(stage), stage.random(2) as usize);
        let errors = [0, 1].map(|node| count(stage, node, "link_errors"));
        stage.drain(node, 0, true);
        stage.run_until("it stays", 20 * MILLISECOND, |it| is_all_on(it, 1));
        pair.exchange(stage, 20 * MILLISECOND);
        assert_eq!([0, 1].map(|node| count(stage, node, "link_errors")), errors, "it is no fault");

        stage.restart_unnoticed(node, 0);
        pair.exchange(stage, 2 * SECOND);
        await_standbys(stage);
        assert!(is_all_on(stage, 1), "the drain is forgotten");

        // A drained path is better than none.
        stage.set_carrier(node, 1, false);
        pair.exchange(stage, 20 * MILLISECOND);
        stage.set_carrier(node, 1, true);
        stage.run_until("it stays", 2 * SECOND, |it| is_all_on(it, 1));
    });
}

#[test]
fn daemons_that_are_killed_while_their_own_rail_is_down_find_each_other_again() {
    play(rails(2, PathsSetting::InOrder), |stage| {
        let (pair, node) = (Pair::start(stage), stage.random(2) as usize);
        stage.set_carrier(node, 0, false);
        for victims in [&[0][..], &[1], &[0, 1]] {
            for &victim in victims {
                let unnoticed_for = stage.random(2) * 10 * SECOND;
                stage.restart_unnoticed(victim, unnoticed_for);
            }
            pair.exchange(stage, 2 * SECOND);
        }
    });
}

#[test]
fn a_new_type_of_service_uses_the_paths_that_another_has_learnt() {
    let setting = Setting { transport: Some(Transport::Rdma), ..rails(2, PathsSetting::InOrder) };
    play(Setting { types_of_service: Some(&[1, 2, 3, 4, 5, 6, 7, 8]), ..setting }, |stage| {
        let Pair([_, reader]) = Pair::start(stage);
        let known = stage.node(0).status().sessions.len();
        stage.set_carrier(0, 0, false);
        for port in 4001..4016 {
            let (sender, _) = start(stage, 0, port, SMALL_BUFFER);
            reach(stage, sender, reader, 2);
        }
        assert!(stage.node(0).status().sessions.len() > known);
    });
}

#[test]
fn sessions_spread_over_paths_of_equal_standing_and_again_after_a_failure() {
    let setting = Setting { transport: Some(Transport::Rdma), ..rails(2, PathsSetting::Equal) };
    play(Setting { types_of_service: Some(&[1, 2, 3, 4, 5, 6, 7, 8]), ..setting }, |stage| {
        let Pair([_, reader]) = Pair::start(stage);
        for port in 4001..4016 {
            let (sender, _) = start(stage, 0, port, SMALL_BUFFER);
            reach(stage, sender, reader, 2);
        }
        let is_even = |stage: &Stage| {
            let used = rails_in_use(stage, 0);
            used.len() > 3 && (2 * used.iter().sum::<usize>()).abs_diff(used.len()) <= 1
        };
        await_standbys(stage);
        assert!(is_even(stage), "{:?}", rails_in_use(stage, 0));
        stage.set_carrier(1, 1, false);
        stage.run_until("some stay", SECOND, |it| is_all_on(it, 0));
        stage.set_carrier(1, 1, true);
        stage.run_until("they do not spread again", 5 * SECOND, is_even);
    });
}

#[test]
fn an_address_goes_to_its_new_host_although_the_old_one_answers_on_another_rail() {
    play(rails(3, PathsSetting::InOrder), |stage| {
        let floating = (host(FLOATING_HOST), 4100);
        // On TCP it matters whether the peer's address is the lower.
        let (peer, old, new) = [(0, 1, 2), (1, 0, 2)][stage.random(2) as usize];
        stage.move_address(Some(old));
        let (sender, _) = start(stage, peer, 4000, SMALL_BUFFER);
        let predecessor = stage.start(old, floating, USER, SMALL_BUFFER);
        reach(stage, sender, (predecessor, floating), 10);
        await_standbys(stage);
        stage.set_carrier(old, 0, false);
        reach(stage, sender, (predecessor, floating), 10);

        let pause = stage.random(3 * SECOND);
        stage.run_for(pause);
        stage.take_over_address(new);
        let heir = stage.start(new, floating, USER, SMALL_BUFFER);
        stage.run_until("the old host keeps it", 3 * SECOND, |it| {
            rails_in_use(it, new).len() == it.node(peer).status().sessions.len()
        });
        for _ in 0..3 {
            stage.run_for(SECOND);
            reach(stage, sender, (heir, floating), 10);
        }
    });
}

#[test]
fn an_idle_peer_that_has_stopped_is_given_up_within_the_timeout() {
    play(rails(2, PathsSetting::InOrder), |stage| {
        Pair::start(stage);
        let (pause, stopped) = (stage.random(20 * SECOND), stage.random(2) as usize);
        stage.run_for(pause);
        stage.pause(stopped, 6 * SECOND);
        stage.run_until("it is taken for alive", 5 * SECOND, |it| {
            it.node(1 - stopped).status().sessions.iter().all(|session| session.peer.is_none())
        });
    });
}

#[test]
fn a_path_that_falls_silent_under_an_idle_session_shows_as_down() {
    play(rails(2, PathsSetting::InOrder), |stage| {
        Pair::start(stage);
        let (pause, rail) = (stage.random(20 * SECOND), stage.random(2) as usize);
        stage.run_for(pause);
        stage.silence_rail(0, rail, 7900 * MILLISECOND, true);
        stage.run_for(7 * SECOND);
        stage.silence_rail(0, rail, 7900 * MILLISECOND, true);
        stage.run_until("nobody notices", 6 * SECOND, |it| {
            let sessions = [0, 1].into_iter().flat_map(|node| it.node(node).status().sessions);
            let mut states = sessions.map(|it| [it.paths[rail].state, it.paths[1 - rail].state]);
            states.all(|states| states == [PathState::Down, PathState::Active])
        });
    });
}

#[test]
fn standbys_that_work_are_dialled_once() {
    play(rails(2, PathsSetting::Reversed), |stage| {
        Pair::start(stage);
        stage.run_for(5 * SECOND);
        assert!(is_all_on(stage, 1), "the order of preference is ignored");
        let dials = [0, 1].map(|node| stage.dials(node));
        stage.run_for(60 * SECOND);
        assert_eq!([0, 1].map(|node| stage.dials(node)), dials);
        assert_eq!(count(stage, 0, "path_failures") + count(stage, 1, "path_failures"), 0);
    });
}

#[test]
fn a_rail_that_is_mended_while_the_other_is_dead_is_used_at_once() {
    play(rails(2, PathsSetting::InOrder), |stage| {
        let pair = Pair::start(stage);
        let nodes = [&[0][..], &[1], &[0, 1]][stage.random(3) as usize];
        nodes.iter().for_each(|&node| stage.set_carrier(node, 0, false));
        pair.exchange(stage, 20 * MILLISECOND);
        stage.run_for(100 * MILLISECOND);
        // Neither end can tell the other of the repair.
        match stage.random(4) as usize {
            node @ 0..2 => stage.set_carrier(node, 1, false),
            node => stage.silence_rail(node - 2, 1, 7 * SECOND, true),
        }
        nodes.iter().for_each(|&node| stage.set_carrier(node, 0, true));
        pair.exchange(stage, SECOND);
    });
}
