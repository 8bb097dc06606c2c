//! Those who share a user's budget for unacknowledged messages.

use rds_simulator::{Actor, Cue, MILLISECOND, Quality, SECOND, Setting};
use rdsd_base::Limits;
use rdsd_fakes::host;

use crate::{LARGE_BUFFER, SMALL_BUFFER, hosts, limited, play, reach, start};

#[test]
fn dead_peers_leave_a_user_room_for_live_ones() {
    let limits = Limits { send_bytes_per_user: 2 << 20, ..Limits::default() };
    play(limited(limits, hosts(3)), |stage| {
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
fn dead_peers_leave_a_user_sessions_for_live_ones() {
    play(limited(Limits { sessions_per_user: 4, ..Limits::default() }, hosts(3)), |stage| {
        let [prober, sender] = [4000, 4001].map(|it| start(stage, 0, it, SMALL_BUFFER).0);
        (100..104).for_each(|dead| stage.send(prober, (host(dead), 4000), 1, 8));
        stage.run_for(2 * SECOND);
        for node in [1, 2] {
            let live = start(stage, node, 4000, SMALL_BUFFER);
            stage.cue(sender, Cue::LookUp(live.1), 1);
            stage.finish(sender, SECOND);
            reach(stage, sender, live, 10);
        }
    });
}

#[test]
fn a_peer_that_has_answered_counts_as_live_before_the_conductor_hears_of_it() {
    play(limited(Limits { sessions_per_user: 1, ..Limits::default() }, hosts(3)), |stage| {
        let [sender, first, second] = [0, 1, 2].map(|node| start(stage, node, 4000, SMALL_BUFFER));
        stage.send(sender.0, first.1, 1, 8);
        stage.run_until("there is no link", SECOND, |it| it.node(0).has_links());
        stage.hold_up_conductor(0, 200 * MILLISECOND);
        stage.run_until("it is lost", SECOND, |it| it.arrivals(sender.0, first.0) == 1);

        stage.cue(sender.0, Cue::LookUp(second.1), 1);
        stage.run_for(SECOND);
        assert_eq!((stage.unsent(sender.0), stage.node(0).status().sessions.len()), (1, 1));
    });
}

#[test]
fn closed_sockets_leave_a_user_room_for_open_ones() {
    let limits = Limits { send_bytes_per_user: 2 << 20, ..Limits::default() };
    play(limited(limits, hosts(3)), |stage| {
        let [live, (_, silent)] = [1, 2].map(|node| start(stage, node, 4000, SMALL_BUFFER));
        let (sender, _) = start(stage, 0, 4000, SMALL_BUFFER);
        // Its link stays up for `timeouts.peer`, and is dead from then on.
        stage.send(sender, silent, 1, 100);
        stage.finish(sender, SECOND);
        stage.pause(2, 20 * SECOND);
        for port in 4001..4007 {
            let (leaver, _) = start(stage, 0, port, LARGE_BUFFER);
            stage.send_at_once(leaver, silent, 10, 60_000);
            stage.end(leaver);
        }
        for _ in 0..4 {
            stage.run_for(2 * SECOND);
            reach(stage, sender, live, 50);
        }
    });
}

#[test]
fn senders_on_a_slow_link_take_turns_at_a_low_budget() {
    const MESSAGES: usize = 12;
    let limits = Limits { send_bytes_per_user: 128 << 10, ..Limits::default() };
    let quality =
        Quality { round_trip: 4000, bytes_per_micro: 1, window_bytes: 1 << 16, receives: 32 };
    play(limited(limits, Setting { quality: Some(quality), ..hosts(2) }), |stage| {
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
fn a_sender_waits_for_a_peer_that_is_slow_to_answer_its_first_dial() {
    let limits = Limits { send_bytes_per_user: 128 << 10, ..Limits::default() };
    let delay = 400 * MILLISECOND;
    let quality = Quality {
        round_trip: 2 * delay,
        bytes_per_micro: 100,
        window_bytes: 1 << 20,
        receives: 128,
    };
    play(limited(limits, Setting { quality: Some(quality), ..hosts(2) }), |stage| {
        let (reader, to) = start(stage, 1, 4000, LARGE_BUFFER);
        let (sender, _) = start(stage, 0, 4000, LARGE_BUFFER);
        stage.send(sender, to, 10, 100_000);
        stage.run_until("not all has arrived", 30 * SECOND, |it| {
            assert!(!it.is_throttled(sender), "a send would fail");
            it.arrivals(sender, reader) == 10
        });
    });
}
