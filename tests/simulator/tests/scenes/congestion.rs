//! A reader that has stopped.

use std::time::Duration;

use rds_simulator::{Actor, Cue, Fault, MILLISECOND, SECOND, Setting, Stage};
use rdsd_base::{Limits, Policy, Timeouts};
use rdsd_fakes::host;

use crate::{LARGE_BUFFER, SMALL_BUFFER, USER, count, hosts, play, reach, start};

/// How many messages each sender of a flood sends.
const FLOOD: usize = 24;

fn little_overflow() -> Setting {
    let limits = Limits { overflow_bytes_per_user: 2 << 20, ..Limits::default() };
    let timeouts = Timeouts { linger: Duration::from_secs(2), ..Timeouts::default() };
    Setting { policy: Policy { limits, timeouts, ..Policy::default() }, ..hosts(3) }
}

/// Has the other hosts send a stopped reader far more than it has room for, before any of them can
/// hear that it is congested. Gives the reader and the senders.
fn flood(stage: &mut Stage) -> (Actor, Vec<Actor>) {
    let (victim, flooded) = start(stage, 0, 4000, SMALL_BUFFER);
    let senders: Vec<Actor> =
        (0..6).map(|n| start(stage, 1 + n % 2, 4000 + n as u16, LARGE_BUFFER).0).collect();
    stage.set_reading(victim, false);
    for &sender in &senders {
        let length = 60_000 + stage.random(20_000) as usize;
        stage.send_at_once(sender, flooded, FLOOD, length);
    }
    (victim, senders)
}

#[test]
fn a_flood_onto_a_stopped_reader_holds_up_no_other_port_and_all_arrives_later() {
    play(little_overflow(), |stage| {
        let neighbour = start(stage, 0, 4001, SMALL_BUFFER);
        let (bystander, _) = start(stage, 1, 4999, SMALL_BUFFER);
        let (victim, senders) = flood(stage);
        let (closed, open) = senders.split_at(2);
        closed.iter().for_each(|&sender| stage.end(sender));
        for _ in 0..2 {
            stage.run_for(3 * SECOND);
            open.iter().chain([&bystander]).for_each(|&sender| reach(stage, sender, neighbour, 20));
        }
        assert!(count(stage, 0, "holds_sent") > 0, "the flood found room");

        stage.set_reading(victim, true);
        stage.run_until("some of the flood is lost", 10 * SECOND, |it| {
            senders.iter().all(|&sender| it.arrivals(sender, victim) == FLOOD)
        });
        (0..3).for_each(|node| assert_eq!(count(stage, node, "link_errors"), 0));
    });
}

/// Each of the bystander's messages pays for a block, with room to spare for one of the flood's.
#[test]
fn a_flood_beyond_the_send_budget_never_takes_the_rest_of_it() {
    let mut setting = little_overflow();
    setting.policy.limits.send_bytes_per_user = 1 << 20;
    play(setting, |stage| {
        let [(victim, flooded), (neighbour, to)] =
            [4000, 4001].map(|port| start(stage, 0, port, SMALL_BUFFER));
        let [bystander, senders @ ..] =
            [4000, 4001, 4002, 4003].map(|port| start(stage, 1, port, LARGE_BUFFER).0);
        stage.set_reading(victim, false);
        senders.iter().for_each(|&sender| stage.send_at_once(sender, flooded, 120, 30_000));
        stage.run_until("the flood found room", 5 * SECOND, |it| count(it, 1, "quota_hits") > 0);
        let parked = count(stage, 1, "messages_parked");
        for sent in 1..50 {
            stage.send(bystander, to, 1, 33_000);
            stage.run_until("the bystander is held up", 2 * SECOND, |it| {
                it.arrivals(bystander, neighbour) == sent
            });
            stage.run_for(30 * MILLISECOND);
        }
        assert_eq!(count(stage, 1, "messages_parked"), parked, "the flood has taken more");
        stage.set_reading(victim, true);
        stage.run_until("some of the flood is lost", 10 * SECOND, |it| {
            senders.iter().all(|&sender| it.arrivals(sender, victim) == 120)
        });
    });
}

#[test]
fn messages_that_are_held_back_survive_faults() {
    use Fault::*;
    play(Setting { types_of_service: Some(&[0, 5]), ..little_overflow() }, |stage| {
        let (_, neighbour) = start(stage, 0, 4001, SMALL_BUFFER);
        let (victim, senders) = flood(stage);
        let is_holding = |it: &Stage| count(it, 0, "holds_sent") > 0;
        stage.run_until("the flood found room", SECOND, is_holding);
        for reads in [false, true, false, true] {
            senders.iter().for_each(|&sender| stage.send(sender, neighbour, 3, 1000));
            let flusher = senders[stage.random(senders.len() as u64) as usize];
            stage.cue(flusher, Cue::Flush, 1);
            stage.set_reading(victim, reads);
            let faults = [Crash, Crash, Kill, Restart, Cut, Freeze, Reset, Cancel, SwitchTransport];
            let steps = stage.random(600);
            stage.suffer(&faults, steps);
        }
        stage.calm();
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
