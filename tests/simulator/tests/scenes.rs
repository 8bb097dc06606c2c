//! What must go on working while something else is in trouble. Faults at random would excuse a delay
//! or a loss, so here each test has one trouble, and the seed decides only the rest.
//!
//! A failure prints its seed last. `RDS_SIMULATOR_REPLAY` names a seed to run alone, with a trace.

use std::time::Duration;

use rds_proto::Transport;
use rds_proto::wire::HEADER_BYTES;
use rds_simulator::{Actor, Address, FLOATING_HOST, MILLISECOND, Quality, SECOND, Setting, Stage};
use rdsd_base::{Limits, Policy, Timeouts};
use rdsd_fakes::host;

const USER: u32 = 1000;
const SMALL_BUFFER: u32 = 106_496;
const LARGE_BUFFER: u32 = 4 << 20;

fn play(setting: Setting, scene: fn(&mut Stage)) {
    rdsd_store::crash::set_hook(rdsd_fakes::crash::hook);
    let number = |variable| Some(std::env::var(variable).ok()?.parse().expect("a number"));
    let first = number("RDS_TEST_SEED").unwrap_or(1);
    let count = if std::env::var_os("RDS_TEST_SOAK").is_some() { 300 } else { 12 };
    Stage::play(first..first + count, number("RDS_SIMULATOR_REPLAY"), &setting, scene);
}

fn hosts(nodes: u8) -> Setting {
    Setting { nodes, ..Setting::default() }
}

/// Starts a program on a host's own address.
fn start(stage: &mut Stage, node: usize, port: u16, buffer_bytes: u32) -> (Actor, Address) {
    let address = (stage.node(node).host, port);
    (stage.start(node, address, USER, buffer_bytes), address)
}

/// Has `count` small messages sent, which must all be read within two seconds.
fn reach(stage: &mut Stage, sender: Actor, (reader, to): (Actor, Address), count: usize) {
    let goal = stage.arrivals(sender, reader) + count;
    stage.send(sender, to, count, 100);
    let failure = format!("messages to {to:?} are held up");
    stage.run_until(&failure, 2 * SECOND, |it| it.arrivals(sender, reader) == goal);
}

fn count(stage: &Stage, node: usize, counter: &str) -> u64 {
    stage.node(node).status().counters[counter]
}

#[test]
fn a_flood_onto_a_stopped_reader_holds_up_no_other_port_and_all_arrives_later() {
    const FLOOD: usize = 24;
    let limits = Limits { overflow_bytes_per_user: 2 << 20, ..Limits::default() };
    let timeouts = Timeouts { linger: Duration::from_secs(2), ..Timeouts::default() };
    play(
        Setting { policy: Policy { limits, timeouts, ..Policy::default() }, ..hosts(3) },
        |stage| {
            let (victim, flooded) = start(stage, 0, 4000, SMALL_BUFFER);
            let neighbour = start(stage, 0, 4001, SMALL_BUFFER);
            let (bystander, _) = start(stage, 1, 4999, SMALL_BUFFER);
            let senders: Vec<Actor> =
                (0..6).map(|n| start(stage, 1 + n % 2, 4000 + n as u16, LARGE_BUFFER).0).collect();
            stage.set_reading(victim, false);
            for &sender in &senders {
                let length = 60_000 + stage.random(20_000) as usize;
                stage.send_at_once(sender, flooded, FLOOD, length);
            }
            let (closed, open) = senders.split_at(2);
            closed.iter().for_each(|&sender| stage.end(sender));
            for _ in 0..2 {
                stage.run_for(3 * SECOND);
                open.iter()
                    .chain([&bystander])
                    .for_each(|&sender| reach(stage, sender, neighbour, 20));
            }
            assert!(count(stage, 0, "holds_sent") > 0, "the flood found room");

            stage.set_reading(victim, true);
            stage.run_until("some of the flood is lost", 10 * SECOND, |it| {
                senders.iter().all(|&sender| it.arrivals(sender, victim) == FLOOD)
            });
            (0..3).for_each(|node| assert_eq!(count(stage, node, "link_errors"), 0));
        },
    );
}

#[test]
fn dead_peers_leave_a_user_room_for_live_ones() {
    let limits = Limits { send_bytes_per_user: 2 << 20, ..Limits::default() };
    play(Setting { policy: Policy { limits, ..Policy::default() }, ..hosts(3) }, |stage| {
        let [known, new] = [1, 2].map(|node| start(stage, node, 4000, SMALL_BUFFER));
        let [prober, hog, sender] =
            [4000, 4001, 4002].map(|it| start(stage, 0, it, LARGE_BUFFER).0);
        reach(stage, sender, known, 1);
        (100..160).for_each(|dead| stage.send(prober, (host(dead), 4000), 1, 8));
        stage.run_for(2 * SECOND);
        reach(stage, prober, known, 20);

        stage.send(hog, (host(100), 4000), 50, 60_000);
        stage.run_until("the budget has not run out", 3 * SECOND, |it| it.is_throttled(hog));
        [known, new].into_iter().for_each(|live| reach(stage, sender, live, 50));
    });
}

#[test]
fn senders_on_a_slow_link_take_turns_at_a_low_budget() {
    const MESSAGES: usize = 12;
    let limits = Limits { send_bytes_per_user: 128 << 10, ..Limits::default() };
    let quality = Quality { delay: 2000, bytes_per_micro: 1, window_bytes: 1 << 16, receives: 32 };
    let policy = Policy { limits, ..Policy::default() };
    play(Setting { policy, quality: Some(quality), ..hosts(2) }, |stage| {
        let (reader, to) = start(stage, 1, 4000, LARGE_BUFFER);
        let senders: Vec<Actor> = (0..6).map(|n| start(stage, 0, 4000 + n, 1 << 20).0).collect();
        senders.iter().for_each(|&sender| stage.send(sender, to, MESSAGES, 100_000));
        stage.run_until("the link has stopped", 30 * SECOND, |it| {
            assert!(!senders.iter().any(|&sender| it.is_throttled(sender)), "a send would fail");
            let arrivals = senders.iter().map(|&sender| it.arrivals(sender, reader));
            let (least, most) = (arrivals.clone().min().unwrap(), arrivals.max().unwrap());
            assert!(most < MESSAGES || least > 0, "one has finished before another has begun");
            least == MESSAGES
        });
    });
}

#[test]
fn a_second_daemon_at_an_address_is_refused_and_the_first_is_undisturbed() {
    play(Setting { has_nat: true, ..hosts(2) }, |stage| {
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

#[test]
fn a_session_with_nothing_to_send_stops_dialling() {
    let timeouts = Timeouts { idle_session: Duration::from_secs(10), ..Timeouts::default() };
    play(Setting { policy: Policy { timeouts, ..Policy::default() }, ..hosts(2) }, |stage| {
        let [survivor, victim] = [0, 1].map(|node| start(stage, node, 4000, SMALL_BUFFER));
        reach(stage, victim.0, survivor, 10);
        stage.isolate(1);
        // The link is found dead within `timeouts.peer`.
        stage.run_for((5 + 10 + 2) * SECOND);
        let dials = stage.dials(0);
        stage.run_for(20 * SECOND);
        assert_eq!(stage.dials(0), dials, "it still dials");
    });
}

#[test]
fn messages_that_wait_for_an_address_are_delivered_when_it_comes_to_their_host() {
    play(hosts(1), |stage| {
        let (floating, (sender, _)) = ((host(FLOATING_HOST), 4100), start(stage, 0, 4000, 1 << 20));
        stage.send(sender, floating, 50, 1000);
        stage.run_for(2 * SECOND);
        stage.move_address(Some(0));
        let pause = stage.random(3 * SECOND);
        stage.run_for(pause);
        let reader = stage.start(0, floating, USER, SMALL_BUFFER);
        stage.send(sender, floating, 50, 1000);
        stage.run_until("they are stuck", 3 * SECOND, |it| it.arrivals(sender, reader) == 100);
    });
}

#[test]
fn an_address_that_moves_leaves_its_congestion_behind() {
    play(hosts(3), |stage| {
        let floating = (host(FLOATING_HOST), 4100);
        stage.move_address(Some(0));
        let hung = stage.start(0, floating, USER, SMALL_BUFFER);
        stage.set_reading(hung, false);
        let senders = [0, 1, 2].map(|node| start(stage, node, 4000, SMALL_BUFFER).0);
        senders.iter().for_each(|&sender| stage.send(sender, floating, 200, 8000));
        stage.run_until("the port is not congested", 5 * SECOND, |it| {
            senders.iter().all(|&sender| it.is_congested(sender, floating))
        });
        stage.run_for(SECOND);
        stage.move_address(Some(1));
        let heir = stage.start(1, floating, USER, SMALL_BUFFER);
        stage.run_until("a sender is still held back", 10 * SECOND, |it| {
            senders.iter().all(|&sender| it.unsent(sender) == 0)
        });
        stage.run_for(3 * SECOND);
        senders.iter().for_each(|&sender| reach(stage, sender, (heir, floating), 10));
    });
}

#[test]
fn a_slow_link_to_the_same_host_does_not_unmark_a_congested_port() {
    const MESSAGES: usize = 100;
    const BYTES: usize = 30_000;
    play(Setting { second_address_detour: Some(50 * MILLISECOND), ..hosts(2) }, |stage| {
        let (reader, to) = start(stage, 1, 4000, SMALL_BUFFER);
        let (sender, _) = start(stage, 0, 4000, SMALL_BUFFER);
        let idler = stage.start(0, (host(51), 4000), USER, SMALL_BUFFER);
        reach(stage, idler, (reader, to), 1);
        stage.send(sender, to, MESSAGES, BYTES);
        for _ in 0..3 {
            stage.set_reading(reader, false);
            stage.run_for(2500 * MILLISECOND);
            let read = stage.arrivals(sender, reader);
            let unread_bytes = (MESSAGES - stage.unsent(sender) - read) * BYTES;
            // Each buffer may be overrun by one message.
            assert!(
                unread_bytes <= 2 * (SMALL_BUFFER as usize + BYTES),
                "{unread_bytes} are unread"
            );
            stage.set_reading(reader, true);
            stage.run_until("nothing comes", SECOND, |it| it.arrivals(sender, reader) > read + 8);
        }
    });
}
