//! An address that moves between hosts.

use rds_simulator::{Address, Cue, FLOATING_HOST, MILLISECOND, SECOND};
use rdsd_fakes::host;

use crate::{LARGE_BUFFER, SMALL_BUFFER, USER, hosts, play, reach, start};

fn floating(port: u16) -> Address {
    (host(FLOATING_HOST), port)
}

#[test]
fn nothing_is_repeated_when_an_address_moves_away_and_back() {
    play(hosts(3), |stage| {
        let (reader, to) = start(stage, 2, 4000, LARGE_BUFFER);
        stage.move_address(Some(1));
        let heir = stage.start(1, floating(4101), USER, SMALL_BUFFER);
        stage.move_address(Some(0));
        let sender = stage.start(0, floating(4100), USER, LARGE_BUFFER);
        for round in 1..=3 {
            // The address leaves with some of these delivered and not yet acknowledged.
            stage.send(sender, to, 40, 3000);
            let goal = stage.arrivals(sender, reader) + 1;
            stage.run_until("it is stuck", 10 * SECOND, |it| it.arrivals(sender, reader) >= goal);
            stage.move_address(Some(1));
            stage.send(heir, to, 1, 100);
            stage.finish(heir, 10 * SECOND);
            let pause = stage.random(500 * MILLISECOND);
            stage.run_for(pause);
            stage.move_address(Some(0));
            stage.finish(sender, 10 * SECOND);
            stage
                .run_until("some are lost", SECOND, |it| it.arrivals(sender, reader) == 40 * round);
        }
    });
}

#[test]
fn an_idle_socket_does_not_keep_an_address_that_has_left_its_host() {
    play(hosts(2), |stage| {
        stage.move_address(Some(0));
        let (sender, _) = start(stage, 0, 4000, SMALL_BUFFER);
        let idler = stage.start(0, floating(4100), USER, SMALL_BUFFER);
        reach(stage, sender, (idler, floating(4100)), 1);
        stage.move_address(Some(1));
        for address in [4100, 4101].map(floating) {
            let heir = stage.start(1, address, USER, SMALL_BUFFER);
            reach(stage, sender, (heir, address), 20);
        }
    });
}

#[test]
fn messages_that_wait_for_an_address_are_delivered_when_it_comes_to_their_host() {
    play(hosts(1), |stage| {
        let (floating, (sender, _)) = (floating(4100), start(stage, 0, 4000, 1 << 20));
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
        let floating = floating(4100);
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
fn a_flush_fails_if_an_address_comes_and_nobody_binds_the_port() {
    play(hosts(1), |stage| {
        let (sender, _) = start(stage, 0, 4000, SMALL_BUFFER);
        stage.send(sender, floating(4100), 20, 1000);
        stage.cue(sender, Cue::Flush, 1);
        stage.run_for(SECOND);
        stage.move_address(Some(0));
        stage.finish(sender, 10 * SECOND);
        assert_eq!(stage.failed_flushes(), 1);
    });
}
