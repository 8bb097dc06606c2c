//! Refusals that must each be followed by a wake-up. The seed chooses how a program waits, and a
//! program fails by itself if `poll` spins.

use rds_proto::client::TICKETS;
use rds_simulator::{Cue, SECOND};
use rdsd_base::{Limits, Policy};
use rdsd_fakes::host;

use crate::{LARGE_BUFFER, SMALL_BUFFER, hosts, limited, play, reach, start};

#[test]
fn a_throttled_socket_is_woken_when_another_frees_the_budget() {
    let limits = Limits { send_bytes_per_user: 1 << 20, ..Limits::default() };
    play(limited(limits, hosts(1)), |stage| {
        let dead = (host(100), 4000);
        let [hog, sender] = [4000, 4001].map(|port| start(stage, 0, port, LARGE_BUFFER).0);
        for actor in [hog, sender] {
            stage.send(actor, dead, if actor == hog { 40 } else { 4 }, 60_000);
            stage.run_until("there is still room", 3 * SECOND, |it| it.is_throttled(actor));
        }
        stage.send(sender, dead, 1, 100);
        stage.run_for(3 * SECOND);
        assert_eq!(stage.unsent(sender), 1, "the send was not refused");
        stage.cancel(hog, dead);
        stage.run_until("it was not woken", SECOND, |it| it.unsent(sender) == 0);
    });
}

#[test]
fn a_socket_that_was_refused_a_session_is_woken_when_there_is_room_for_one() {
    play(limited(Limits { sessions_per_user: 1, ..Limits::default() }, hosts(2)), |stage| {
        let [hog, sender] = [4000, 4001].map(|port| start(stage, 0, port, SMALL_BUFFER).0);
        let (peer, dead) = (start(stage, 1, 4000, SMALL_BUFFER), (host(100), 4000));
        stage.send(hog, dead, 1, 100);
        stage.run_for(SECOND);
        // A peer that answered would be admitted.
        stage.isolate(1, 5 * SECOND);
        stage.cue(sender, Cue::LookUp(peer.1), 1);
        stage.run_for(3 * SECOND);
        assert_eq!(stage.unsent(sender), 1, "the route was not refused");
        if stage.random(2) == 0 {
            stage.cancel(hog, dead);
        } else {
            stage.reload(0, Policy::default());
        }
        stage.finish(sender, 4 * SECOND);
        stage.run_for(10 * SECOND);
        reach(stage, sender, peer, 1);
    });
}

#[test]
fn a_socket_that_is_out_of_tickets_is_woken_when_a_transfer_ends() {
    play(hosts(2), |stage| {
        let [(sender, _), (reader, to)] = [0, 1].map(|node| start(stage, node, 4000, LARGE_BUFFER));
        stage.cue(reader, Cue::Offer, 1);
        stage.finish(reader, SECOND);
        reach(stage, sender, (reader, to), 1);
        stage.isolate(1, SECOND);
        stage.cue(sender, Cue::SendAfterTransfer(to), TICKETS + 1);
        stage.run_for(SECOND / 2);
        assert_eq!(stage.unsent(sender), 1, "the tickets have not run out");
        stage.run_until("it was not woken", 2 * SECOND, |it| it.unsent(sender) == 0);
    });
}

#[test]
fn a_reader_that_a_stopped_process_has_locked_out_is_woken_once_that_lets_go() {
    play(hosts(1), |stage| {
        let [(sender, _), (reader, to)] =
            [4000, 4001].map(|port| start(stage, 0, port, SMALL_BUFFER));
        stage.set_reading(reader, false);
        stage.send(sender, to, 3, 100);
        stage.finish(sender, SECOND);
        stage.lock_reader_out(reader);
        stage.set_reading(reader, true);
        stage.run_for(3 * SECOND);
        assert_eq!(stage.arrivals(sender, reader), 0);
        let is_killed = stage.random(2) == 0;
        stage.end_stopped_reader(reader, is_killed);
        let patience = if is_killed { 2 * SECOND } else { SECOND / 100 };
        stage.run_until("it was not woken", patience, |it| it.arrivals(sender, reader) == 3);
    });
}
