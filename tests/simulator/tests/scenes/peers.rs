//! What a socket is told of its peers, and what budgets, deadlines and lingering do for it.

use rds_proto::client::{DropCause, PeerChange};
use rds_simulator::{
    Actor, Address, Cue, Fault, Heard, MILLISECOND, PeerOptions, SECOND, Setting, Stage,
};
use rdsd_base::Limits;
use rdsd_fakes::host;

use crate::fallback::with_fallback;
use crate::{SMALL_BUFFER, USER, count, hosts, limited, play, reach, start};

const EVENTS: PeerOptions =
    PeerOptions { events: true, budget_bytes: 0, lifetime: None, linger: None };
const DEAD: u8 = 100;

fn start_with(stage: &mut Stage, node: usize, port: u16, options: PeerOptions) -> (Actor, Address) {
    let address = (stage.node(node).host, port);
    (stage.start_with(node, address, (USER, SMALL_BUFFER), options), address)
}

fn state((host, _): Address, change: PeerChange, count: u64) -> Heard {
    Heard::Event((host, 0), change, count)
}

/// How many messages for `to` were dropped for `cause`, as far as these events tell.
fn dropped(heard: &[Heard], to: Address, cause: DropCause) -> u64 {
    let count = |it: &Heard| match *it {
        Heard::Event(peer, PeerChange::Dropped { cause: why, .. }, count)
            if (peer, why) == (to, cause) =>
        {
            count
        }
        _ => 0,
    };
    heard.iter().map(count).sum()
}

#[test]
fn a_watched_peer_is_up_then_down_then_up_and_short_outages_are_no_news() {
    play(hosts(2), |stage| {
        let ((watcher, _), (_, peer)) =
            (start_with(stage, 0, 4000, EVENTS), start(stage, 1, 4000, SMALL_BUFFER));
        stage.cue(watcher, Cue::Watch(peer.0), 1);
        stage.cue(watcher, Cue::Watch(host(DEAD)), 1);
        stage.run_for(2 * SECOND);
        let dead = (host(DEAD), 0);
        assert_eq!(
            stage.take_heard(watcher),
            [state(peer, PeerChange::Up, 1), state(dead, PeerChange::Down, 1)]
        );

        // Longer than `timeouts.idle_session`, after which nothing else would keep the peer dialled.
        stage.isolate(1, 130 * SECOND);
        stage.run_for(5 * SECOND + 100 * MILLISECOND);
        assert_eq!(stage.take_heard(watcher), [state(peer, PeerChange::Down, 1)]);
        stage.restart_unnoticed(0, 0);
        stage.run_for(135 * SECOND);
        assert_eq!(stage.take_heard(watcher), [state(peer, PeerChange::Up, 1)]);

        for node in [0, 1] {
            stage.restart_unnoticed(node, 0);
            stage.run_for(3 * SECOND);
        }
        assert_eq!(stage.take_heard(watcher), []);
    });
}

#[test]
fn a_peer_that_is_watched_with_a_type_of_service_is_found_on_tcp() {
    play(Setting { types_of_service: Some(&[5]), ..with_fallback(2) }, |stage| {
        let node = stage.random(2) as usize;
        stage.set_hca(1 - node, false);
        let (watcher, _) = start_with(stage, node, 4000, EVENTS);
        let peer = (stage.node(1 - node).host, 0);
        stage.cue(watcher, Cue::Watch(peer.0), 1);
        stage.run_for(300 * SECOND);
        assert_eq!(stage.take_heard(watcher), [state(peer, PeerChange::Up, 1)]);
    });
}

#[test]
fn a_restart_is_told_once_between_the_messages_of_the_two_daemons() {
    play(hosts(2), |stage| {
        let (watcher, (peer, from)) =
            (start_with(stage, 0, 4000, EVENTS), start(stage, 1, 4000, SMALL_BUFFER));
        stage.cue(watcher.0, Cue::Watch(from.0), 1);
        stage.finish(watcher.0, SECOND);
        reach(stage, peer, watcher, 1);
        stage.take_heard(watcher.0);

        stage.set_reading(watcher.0, false);
        for _ in 0..3 {
            stage.send(peer, watcher.1, 1, 100);
            stage.finish(peer, 20 * SECOND);
            stage.lose_store(1);
            stage.run_for(SECOND);
            stage.finish(peer, 20 * SECOND);
            stage.suffer(&[Fault::Crash], 300);
        }
        stage.send(peer, watcher.1, 1, 100);
        stage.finish(peer, 20 * SECOND);
        stage.set_reading(watcher.0, true);
        stage.run_for(5 * SECOND);
        let mut heard = stage.take_heard(watcher.0);
        heard.retain(|it| !matches!(it, Heard::Event(_, PeerChange::Up | PeerChange::Down, _)));
        let (message, restart) = (Heard::Message(from), state(from, PeerChange::Restarted, 1));
        assert_eq!(heard, [message, restart, message, restart, message, restart, message]);
    });
}

#[test]
fn a_slow_reader_gets_merged_events_and_misses_none() {
    const FLAPS: u64 = 50;
    let mut setting = hosts(2);
    setting.policy.timeouts.peer = std::time::Duration::from_millis(200);
    play(setting, |stage| {
        let options = PeerOptions { lifetime: Some(MILLISECOND), ..EVENTS };
        let ((watcher, _), (_, peer)) =
            (start_with(stage, 0, 4000, options), start(stage, 1, 4000, SMALL_BUFFER));
        let dead = (host(DEAD), 4000);
        stage.cue(watcher, Cue::Watch(peer.0), 1);
        stage.run_for(SECOND / 2);
        stage.set_reading(watcher, false);
        for _ in 0..FLAPS {
            stage.send(watcher, dead, 2, 100);
            stage.pause(1, 300 * MILLISECOND);
            stage.run_for(SECOND);
        }
        stage.set_reading(watcher, true);
        stage.run_for(SECOND);
        let heard = stage.take_heard(watcher);
        let times = |change| -> u64 {
            let of = |it: &Heard| {
                if let Heard::Event(_, _, count) = *it
                    && *it == state(peer, change, count)
                {
                    count
                } else {
                    0
                }
            };
            heard.iter().map(of).sum()
        };
        assert_eq!((times(PeerChange::Up), times(PeerChange::Down)), (FLAPS + 1, FLAPS));
        assert_eq!(dropped(&heard, dead, DropCause::Deadline), 2 * FLAPS);
        assert!(heard.len() < 75, "{} events", heard.len());
        let last =
            heard.iter().rfind(|it| matches!(it, Heard::Event((host, 0), ..) if *host == peer.0));
        assert!(matches!(last, Some(Heard::Event(_, PeerChange::Up, 2..))), "{last:?}");
    });
}

#[test]
fn overdue_messages_are_not_sent_and_each_is_reported_once_through_crashes() {
    play(hosts(2), |stage| {
        let options = PeerOptions { lifetime: Some(2 * SECOND), ..EVENTS };
        let ((sender, _), (reader, to)) =
            (start_with(stage, 0, 4000, options), start(stage, 1, 4000, SMALL_BUFFER));
        stage.isolate(1, 4 * SECOND);
        stage.send(sender, to, 500, 100);
        stage.run_for(2 * SECOND - MILLISECOND);
        assert_eq!(dropped(&stage.take_heard(sender), to, DropCause::Deadline), 0);
        stage.suffer(&[Fault::Crash], 400);
        stage.calm();
        assert_eq!(dropped(&stage.take_heard(sender), to, DropCause::Deadline), 500);
        assert!(
            stage.arrivals(sender, reader) <= 8,
            "only those that the calm has added may arrive"
        );
    });
}

#[test]
fn a_deadline_passes_while_the_daemon_is_stopped() {
    play(hosts(2), |stage| {
        let options = PeerOptions { lifetime: Some(SECOND), ..EVENTS };
        let (sender, _) = start_with(stage, 0, 4000, options);
        for (reader, to) in
            [start(stage, 1, 4000, SMALL_BUFFER), start(stage, 0, 4001, SMALL_BUFFER)]
        {
            reach(stage, sender, (reader, to), 1);
            stage.pause(0, 2 * SECOND);
            stage.send_at_once(sender, to, 20, 100);
            stage.run_for(3 * SECOND);
            assert_eq!(dropped(&stage.take_heard(sender), to, DropCause::Deadline), 20);
            assert_eq!(stage.arrivals(sender, reader), 1);
        }
    });
}

#[test]
fn a_silent_link_that_carries_an_overdue_message_is_given_up_early() {
    play(hosts(2), |stage| {
        let options = PeerOptions { lifetime: Some(100 * MILLISECOND), ..EVENTS };
        let ((sender, _), peer) =
            (start_with(stage, 0, 4000, options), start(stage, 1, 4000, SMALL_BUFFER));
        reach(stage, sender, peer, 1);
        stage.run_for(SECOND);
        assert_eq!(stage.take_heard(sender), [state(peer.1, PeerChange::Up, 1)]);
        stage.isolate(1, 3 * SECOND);
        stage.send(sender, peer.1, 1, 100);
        stage.run_for(700 * MILLISECOND);
        let change = PeerChange::Dropped { cause: DropCause::Deadline, may_have_arrived: true };
        assert_eq!(stage.take_heard(sender), [Heard::Event(peer.1, change, 1)]);
    });
}

#[test]
fn dead_and_stopped_destinations_use_up_only_their_own_budgets() {
    play(hosts(3), |stage| {
        let options = PeerOptions { budget_bytes: 100_000, ..PeerOptions::default() };
        let (sender, _) = start_with(stage, 0, 4000, options);
        let [live, (stopped_reader, stopped)] =
            [1, 2].map(|node| start(stage, node, 4000, SMALL_BUFFER));
        stage.pause(2, 3 * SECOND);
        // Each takes all that the send buffer would have had.
        for to in [stopped, (host(DEAD), 4000), (host(DEAD), 4001)] {
            stage.send(sender, to, 10, 10_000);
        }
        for round in 0..3 {
            reach(stage, sender, live, 2000);
            stage.cue(sender, Cue::FlushTo(live.1), 1);
            if round == 1 {
                stage.restart_unnoticed(0, 0);
            }
        }
        stage.send(sender, stopped, 5, 10_000);
        stage.run_for(100 * MILLISECOND);
        assert_eq!(stage.unsent(sender), 5, "the budget has not held");
        stage.run_until("the sender was not woken", 20 * SECOND, |it| {
            it.arrivals(sender, stopped_reader) == 15
        });
    });
}

#[test]
fn a_sockets_own_linger_time_is_not_renewed_by_restarts() {
    play(hosts(2), |stage| {
        let (reader, to) = start(stage, 1, 4000, SMALL_BUFFER);
        stage.isolate(1, 6 * SECOND);
        let [at_once, short, long] =
            [(4000, 0), (4001, 4 * SECOND), (4002, 60 * SECOND)].map(|(port, linger)| {
                let options = PeerOptions { linger: Some(linger), ..PeerOptions::default() };
                let (sender, _) = start_with(stage, 0, port, options);
                stage.send(sender, to, 10, 100);
                stage.run_for(10 * MILLISECOND);
                sender
            });
        [short, long].into_iter().for_each(|sender| stage.end(sender));
        for _ in 0..5 {
            stage.run_for(SECOND);
            stage.restart_unnoticed(0, 0);
        }
        // This one is closed while no daemon runs.
        stage.end(at_once);
        stage.run_for(20 * SECOND);
        assert_eq!([at_once, short, long].map(|sender| stage.arrivals(sender, reader)), [0, 0, 10]);
    });
}

#[test]
fn a_purge_reaches_what_a_limit_holds_up_in_the_ring() {
    let limits = Limits { send_bytes_per_user: 128 << 10, ..Limits::default() };
    play(limited(limits, hosts(2)), |stage| {
        let options = PeerOptions { budget_bytes: 1 << 20, ..EVENTS };
        let ((sender, _), dead) = (start_with(stage, 0, 4000, options), (host(DEAD), 4000));
        stage.send(sender, dead, 15, 10_000);
        stage.run_for(SECOND / 2);
        assert_eq!(stage.unsent(sender), 0);
        stage.purge(0, dead.0);
        stage.cue(sender, Cue::FlushTo(dead), 1);
        stage.finish(sender, SECOND);
        stage.run_for(10 * MILLISECOND);
        assert_eq!(dropped(&stage.take_heard(sender), dead, DropCause::Purged), 15);
        assert!(count(stage, 0, "dropped_in_ring") > 0, "no limit has held any up");
    });
}

#[test]
fn a_sender_hears_that_no_socket_has_the_port() {
    play(hosts(2), |stage| {
        let (sender, _) = start_with(stage, 0, 4000, EVENTS);
        for node in [0, 1] {
            let to = (stage.node(node).host, 4999);
            stage.send(sender, to, 30, 100);
            stage.finish(sender, SECOND);
            stage.run_for(10 * MILLISECOND);
            assert_eq!(dropped(&stage.take_heard(sender), to, DropCause::Unbound), 30);
        }
    });
}
