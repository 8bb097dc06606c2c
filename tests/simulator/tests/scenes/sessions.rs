//! Sessions that are forgotten, that change their transport, or whose peer forgets them.

use std::time::Duration;

use rds_proto::Transport;
use rds_simulator::{Actor, Cue, MILLISECOND, Quality, SECOND, Setting, Stage};
use rdsd_base::{Policy, Timeouts};

use crate::{LARGE_BUFFER, SMALL_BUFFER, count, hosts, play, reach, start};

fn soon_idle() -> Setting {
    let timeouts = Timeouts { idle_session: Duration::from_secs(10), ..Timeouts::default() };
    Setting { policy: Policy { timeouts, ..Policy::default() }, ..hosts(2) }
}

#[test]
fn a_session_with_nothing_to_send_stops_dialling() {
    play(soon_idle(), |stage| {
        let [survivor, victim] = [0, 1].map(|node| start(stage, node, 4000, SMALL_BUFFER));
        reach(stage, victim.0, survivor, 10);
        stage.isolate(1, 100 * SECOND);
        // The link is found dead within `timeouts.peer`.
        stage.run_for((5 + 10 + 2) * SECOND);
        let dials = stage.dials(0);
        stage.run_for(20 * SECOND);
        assert_eq!(stage.dials(0), dials, "it still dials");
    });
}

#[test]
fn a_forgotten_session_does_not_deliver_again_what_it_had_delivered() {
    play(soon_idle(), |stage| {
        let [(reader, to), (sender, _)] = [0, 1].map(|node| start(stage, node, 4000, LARGE_BUFFER));
        stage.send(sender, to, 100, 3000);
        stage.run_until("nothing comes", SECOND, |it| it.arrivals(sender, reader) > 0);
        stage.isolate(1, 25 * SECOND);
        stage.run_for(24 * SECOND);
        assert!(stage.node(0).status().sessions.is_empty(), "the session is not forgotten");
        stage.run_until("some are lost", 5 * SECOND, |it| it.arrivals(sender, reader) == 100);
    });
}

#[test]
fn nothing_is_lost_when_sessions_with_a_tos_move_to_tcp_and_back() {
    const MESSAGES: usize = 20;
    let (transport, types_of_service) = (Some(Transport::Rdma), Some(&[0, 5, 5, 9][..]));
    play(Setting { transport, types_of_service, ..hosts(2) }, |stage| {
        let readers = [0, 1].map(|node| start(stage, node, 4000, LARGE_BUFFER));
        let pair = |n: usize| (start(stage, n % 2, 4001 + n as u16, LARGE_BUFFER).0, 1 - n % 2);
        let senders: Vec<(Actor, usize)> = (0..6).map(pair).collect();
        for (round, transport) in (1..=4).zip([Transport::Tcp, Transport::Rdma].repeat(2)) {
            senders.iter().for_each(|&(it, to)| stage.send(it, readers[to].1, MESSAGES, 3000));
            for node in [0, 1] {
                let pause = stage.random(2 * MILLISECOND);
                stage.run_for(pause);
                stage.set_transport(node, transport);
            }
            stage.run_until("some are lost", 5 * SECOND, |it| {
                senders.iter().all(|&(by, to)| it.arrivals(by, readers[to].0) == round * MESSAGES)
            });
            senders.iter().for_each(|&(sender, _)| stage.finish(sender, SECOND));
            // All may have been settled before the change, whose own dials are then still to come.
            stage.run_for(20 * MILLISECOND);
            let dials = [0, 1].map(|node| stage.dials(node));
            stage.run_for(3 * SECOND);
            assert_eq!([0, 1].map(|node| stage.dials(node)), dials, "sessions evict each other");
        }
    });
}

#[test]
fn one_flush_fails_when_the_peer_has_lost_its_state() {
    play(hosts(2), |stage| {
        let [(sender, _), peer] = [0, 1].map(|node| start(stage, node, 4000, SMALL_BUFFER));
        reach(stage, sender, peer, 1);
        stage.pause(1, SECOND);
        stage.send(sender, peer.1, 100, 8);
        stage.cue(sender, Cue::Flush, 1);
        stage.run_for(300 * MILLISECOND);
        stage.lose_store(1);
        stage.finish(sender, 10 * SECOND);
        assert_eq!(stage.failed_flushes(), 1);

        // What had never been sent goes to the new daemon first.
        stage.finish(peer.0, SECOND);
        stage.run_for(100 * MILLISECOND);
        reach(stage, sender, peer, 10);
        stage.cue(sender, Cue::Flush, 1);
        stage.finish(sender, SECOND);
        assert_eq!(stage.failed_flushes(), 1);
    });
}

#[test]
fn a_message_that_is_given_up_on_its_way_is_not_overtaken_on_the_link_of_its_tos() {
    let quality =
        Quality { round_trip: 100, bytes_per_micro: 10, window_bytes: 1 << 20, receives: 512 };
    let (transport, types_of_service) = (Some(Transport::Tcp), Some(&[5][..]));
    play(Setting { transport, types_of_service, quality: Some(quality), ..hosts(2) }, |stage| {
        let [(reader, to), (sender, _)] = [0, 1].map(|node| start(stage, node, 4000, LARGE_BUFFER));
        for is_purged in [false, true] {
            [0, 1].into_iter().for_each(|node| stage.set_transport(node, Transport::Tcp));
            reach(stage, sender, (reader, to), 1);
            let before = stage.arrivals(sender, reader);
            // It takes 100 ms, and is resent on RDMA in the session that has no ToS.
            stage.send(sender, to, 1, 1_000_000);
            stage.run_for(5 * MILLISECOND);
            [0, 1].into_iter().for_each(|node| stage.set_transport(node, Transport::Rdma));
            stage.run_for(60 * MILLISECOND);
            match is_purged {
                true => stage.purge(1, to.0),
                false => stage.cancel(sender, to),
            }
            stage.run_for(5 * MILLISECOND);
            stage.send(sender, to, 1, 100);
            stage.run_for(SECOND);
            assert!(stage.arrivals(sender, reader) > before, "the next one is lost");

            let sent_with_tos = |stage: &Stage| -> u64 {
                let sessions = stage.node(1).status().sessions;
                sessions
                    .iter()
                    .filter(|it| it.tos == 5)
                    .map(|it| it.counters["messages_sent"])
                    .sum()
            };
            let sent = sent_with_tos(stage);
            reach(stage, sender, (reader, to), 1);
            assert!(sent_with_tos(stage) > sent, "it stays off the link of its ToS");
        }
    });
}

/// To end that link could lose what the kernel has sent on it.
#[test]
fn a_greeting_that_came_while_the_daemon_was_stopped_is_not_late() {
    let setting = Setting { kernel: Some(10), transport: Some(Transport::Tcp), ..hosts(1) };
    play(setting, |stage| {
        let (reader, to) = start(stage, 0, 4000, SMALL_BUFFER);
        stage.send_from_kernel(to, 100);
        stage.run_until("there is no link", SECOND, |it| it.node(0).has_links());
        stage.pause(0, 10 * SECOND);
        stage.run_for(12 * SECOND);
        assert_eq!((stage.arrivals_from_kernel(reader), count(stage, 0, "link_errors")), (1, 0));
    });
}
