//! Payloads that are lent from their ring, read into their place, or logged in bundles.

use rds_proto::Transport;
use rds_simulator::{Actor, Address, Fault, MILLISECOND, Quality, SECOND, Setting, Stage};
use rdsd_base::Limits;

use crate::{LARGE_BUFFER, SMALL_BUFFER, count, hosts, limited, play, reach, start};

const LARGE: usize = 100_000;
const QUICK: Quality =
    Quality { round_trip: 40, bytes_per_micro: 1000, window_bytes: 1 << 18, receives: 128 };

fn on_both_transports(setting: Setting, scene: fn(&mut Stage)) {
    for transport in [Transport::Tcp, Transport::Rdma] {
        play(
            Setting { transport: Some(transport), quality: Some(QUICK), ..setting.clone() },
            scene,
        );
    }
}

/// Starts a sender on host 0, and has it stream to host 1 until its payloads are lent.
fn start_lending(stage: &mut Stage) -> (Actor, (Actor, Address)) {
    let (reader, to) = start(stage, 1, 4000, LARGE_BUFFER);
    let (sender, _) = start(stage, 0, 4000, LARGE_BUFFER);
    for _ in 0..10 {
        stage.send(sender, to, 10, LARGE);
        stage.finish(sender, SECOND);
        if count(stage, 0, "messages_lent") > 0 {
            let sent = count(stage, 0, "socket_messages_sent") as usize;
            stage.run_until("not all is read", SECOND, |it| it.arrivals(sender, reader) == sent);
            return (sender, (reader, to));
        }
    }
    panic!("nothing has been lent");
}

/// Has `messages` lent to host 1, whose daemon is stopped for `span`. Returns how many it will have.
fn lend_to_a_stalled_peer(
    stage: &mut Stage,
    (sender, (reader, to)): (Actor, (Actor, Address)),
    messages: usize,
    span: u64,
) -> usize {
    let lent = count(stage, 0, "messages_lent");
    stage.pause(1, span);
    stage.send_at_once(sender, to, messages, LARGE);
    stage.run_for(5 * MILLISECOND);
    assert!(count(stage, 0, "messages_lent") > lent);
    stage.arrivals(sender, reader) + messages
}

fn await_arrivals(stage: &mut Stage, (sender, reader): (Actor, Actor), goal: usize) {
    stage.run_until("a message is lost", 20 * SECOND, |it| it.arrivals(sender, reader) >= goal);
}

#[test]
fn a_stalled_peer_does_not_hold_up_the_ring_that_it_has_borrowed_from() {
    on_both_transports(hosts(3), |stage| {
        let (live, live_address) = start(stage, 2, 4000, LARGE_BUFFER);
        let pair @ (sender, (reader, _)) = start_lending(stage);
        reach(stage, sender, (live, live_address), 1);
        let goal = lend_to_a_stalled_peer(stage, pair, 12, 3 * SECOND);
        // These go round the ring more than twice.
        stage.send(sender, live_address, 100, LARGE);
        stage.run_until("the ring is held up", SECOND, |it| it.arrivals(sender, live) == 101);
        assert!(count(stage, 0, "loan_recalls") > 0);
        await_arrivals(stage, (sender, reader), goal);
    });
}

#[test]
fn a_socket_that_closes_at_a_full_budget_loses_nothing_that_it_has_lent() {
    let limits = Limits { send_bytes_per_user: 1 << 20, ..Limits::default() };
    on_both_transports(limited(limits, hosts(2)), |stage| {
        let pair @ (sender, (reader, _)) = start_lending(stage);
        let goal = lend_to_a_stalled_peer(stage, pair, 18, SECOND);
        assert!(count(stage, 0, "socket_messages_sent") < goal as u64, "the budget is not full");
        stage.end(sender);
        await_arrivals(stage, (sender, reader), goal);
    });
}

#[test]
fn lent_payloads_outlive_their_socket_and_then_their_daemon() {
    on_both_transports(hosts(2), |stage| {
        let pair @ (sender, (reader, _)) = start_lending(stage);
        let goal = lend_to_a_stalled_peer(stage, pair, 15, SECOND);
        stage.end(sender);
        let span = stage.random(400);
        stage.run_for(span);
        stage.restart_unnoticed(0, MILLISECOND);
        await_arrivals(stage, (sender, reader), goal);
    });
}

#[test]
fn lent_payloads_outlive_their_daemon_although_the_ring_is_reused() {
    on_both_transports(hosts(3), |stage| {
        let (live, live_address) = start(stage, 2, 4000, LARGE_BUFFER);
        let pair @ (sender, (reader, _)) = start_lending(stage);
        let goal = lend_to_a_stalled_peer(stage, pair, 15, SECOND);
        stage.restart_unnoticed(0, MILLISECOND);
        stage.send(sender, live_address, 60, LARGE);
        await_arrivals(stage, (sender, live), 60);
        await_arrivals(stage, (sender, reader), goal);
    });
}

#[test]
fn streams_of_large_and_small_messages_survive_crashes_and_cuts() {
    on_both_transports(hosts(2), |stage| {
        let (sender, (reader, to)) = start_lending(stage);
        let goal = stage.arrivals(sender, reader) + 10 * (8 + 200);
        for _ in 0..10 {
            let (large, small) = (2001 + stage.random(90_000), stage.random(300) + 8);
            stage.send(sender, to, 8, large as usize);
            stage.send(sender, to, 200, small as usize);
        }
        stage.suffer(&[Fault::Crash, Fault::Cut], 3000);
        stage.calm();
        await_arrivals(stage, (sender, reader), goal);
    });
}

#[test]
fn a_frame_that_stalls_halfway_holds_up_no_other_sender_to_its_socket() {
    let slow = Quality { bytes_per_micro: 10, window_bytes: 1 << 16, ..QUICK };
    play(Setting { transport: Some(Transport::Tcp), quality: Some(slow), ..hosts(3) }, |stage| {
        let (reader, to) = start(stage, 1, 4000, LARGE_BUFFER);
        let [stalled, other] = [0, 2].map(|node| start(stage, node, 4000, LARGE_BUFFER).0);
        [stalled, other].into_iter().for_each(|sender| reach(stage, sender, (reader, to), 1));
        stage.send_at_once(stalled, to, 1, 1 << 20);
        stage.run_for(20 * MILLISECOND);
        stage.pause(0, 3 * SECOND);
        reach(stage, other, (reader, to), 20);
        assert_eq!(stage.arrivals(stalled, reader), 1);
        await_arrivals(stage, (stalled, reader), 2);
    });
}

#[test]
fn large_messages_on_tcp_are_read_into_place() {
    play(Setting { transport: Some(Transport::Tcp), quality: Some(QUICK), ..hosts(2) }, |stage| {
        let (sender, (reader, to)) = start_lending(stage);
        let (placed, frames) = (count(stage, 1, "messages_placed"), count(stage, 0, "frames_sent"));
        let goal = stage.arrivals(sender, reader) + 100;
        stage.send_at_once(sender, to, 100, 4096);
        await_arrivals(stage, (sender, reader), goal);
        assert!(count(stage, 1, "messages_placed") > placed);
        assert!(count(stage, 0, "frames_sent") - frames < 10, "they did not go in trains");
    });
}

/// The reader's overflow room ends within a bundle, so a part of it is acknowledged, and the rest is
/// parked.
#[test]
fn a_bundle_that_is_taken_only_in_part_arrives_once_and_in_order() {
    let limits = Limits { overflow_bytes_per_user: 1 << 16, ..Limits::default() };
    on_both_transports(limited(limits, hosts(2)), |stage| {
        let (reader, to) = start(stage, 1, 4000, SMALL_BUFFER);
        let senders = [4000, 4001].map(|port| start(stage, 0, port, LARGE_BUFFER).0);
        reach(stage, senders[0], (reader, to), 1);
        stage.set_reading(reader, false);
        senders.into_iter().for_each(|sender| stage.send_at_once(sender, to, 2000, 1500));
        stage.run_until("nothing is parked", 2 * SECOND, |it| count(it, 0, "messages_parked") > 0);
        assert!(count(stage, 0, "frames_sent") < count(stage, 0, "messages_sent") / 4);
        stage.suffer(&[Fault::Crash, Fault::Cut], 500);
        stage.set_reading(reader, true);
        stage.calm();
        await_arrivals(stage, (senders[0], reader), 2001);
        await_arrivals(stage, (senders[1], reader), 2000);
    });
}
