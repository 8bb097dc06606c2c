//! A session outlives the rail that its addresses are on.

use std::time::Duration;

use rds::{Access, Status, Transfer};
use rds_proto::Transport;
use rds_proto::admin::{PathEnds, PathState};
use rds_tests::rails::{self, BOTH_RAILS, BRISK, Fault, PATIENT, Pair, light_traffic, rail_of};
use rds_tests::traffic::{Exchange, Plan, Sizes, Stream};
use rds_tests::{Daemon, checks, errno, remote, scale, wait_for, wait_until, withhold_notices};

use crate::support::{random, random_pause};

const NO_CARRIER: &str = "the local interface is down, or has no carrier";

#[track_caller]
fn assert_peers_were_never_in_doubt(pair: &Pair) {
    for name in ["peer_restarts", "restart_dropped", "peer_violations"] {
        assert_eq!(pair.counters(name), [0, 0], "{name}");
    }
}

/// No time-out can explain these switches.
#[test]
fn a_port_that_goes_down_is_left_at_once() {
    let pair = Pair::settled(PATIENT);
    let ([a, b], load) = (&pair.members, pair.load());
    for session in [a, b].into_iter().flat_map(|member| member.daemon.status().sessions) {
        assert!(session.paths.iter().all(|it| it.last_failure.is_none()), "{session:#?}");
    }
    for fault in [Fault::CarrierLost, Fault::InterfaceDown] {
        for (member, peer) in [(a, b), (b, a)] {
            pair.rails.while_faulty(fault, member, 0, || {
                load.wait_for_progress();
                pair.wait_until_on(1);
                // This binds anew to the address of the dead rail.
                member.ping(peer);

                let session = member.daemon.session(peer.ip()).unwrap();
                let [local, remote] = [member, peer].map(|it| it.host.ipv4_on(1));
                assert_eq!(session.local, member.ip());
                assert_eq!(
                    session.path,
                    Some(PathEnds { local, remote, transport: Transport::Tcp })
                );
                assert!(!session.on_fallback);
                let own = session.paths.iter().find(|it| it.path.local == member.ip()).unwrap();
                assert!(own.state == PathState::Down && own.last_failure.is_some(), "{own:?}");
            });
            pair.wait_until_settled_on(0);
        }
    }
    load.finish();
    assert_eq!(pair.counters("path_switches"), [8, 8]);
    assert!(pair.counters("path_failures").iter().all(|&count| count >= 2));
    assert_peers_were_never_in_doubt(&pair);
}

/// Linux may hold back the news of a lost carrier for a second. Here it never comes.
#[test]
fn a_lost_carrier_is_found_before_the_kernel_tells_of_it() {
    let pair = Pair::settled("timeouts.peer = '10min'");
    let [a, b] = &pair.members;
    let traffic = a.exchange(b, light_traffic());
    withhold_notices(a.daemon.status().pid);
    let log_of_an_outage = || {
        let before = a.daemon.log().len();
        pair.rails.while_faulty(Fault::CarrierLost, a, 0, || {
            wait_until("the carrier to be missed", || {
                let paths = a.daemon.session(b.ip()).unwrap().paths;
                let mut down = paths.iter().filter(|it| it.state == PathState::Down);
                down.any(|it| it.last_failure.as_deref() == Some(NO_CARRIER))
            });
        });
        pair.wait_until_settled_on(0);
        a.daemon.log().split_off(before)
    };
    // The daemon also looks once a second, and finds the repair so. The next outage then begins
    // just after a look, and would end in silence before the one that follows.
    log_of_an_outage();
    wait_until("the carrier to be blamed, and not silence", || {
        log_of_an_outage().contains(&format!("has failed: {NO_CARRIER}"))
    });
    traffic.finish();
}

#[test]
fn both_ends_lose_their_carrier() {
    let pair = Pair::settled(PATIENT);
    let load = pair.load();
    pair.members.iter().for_each(|member| pair.rails.inflict(Fault::CarrierLost, member, 0));
    load.wait_for_progress();
    pair.wait_until_on(1);

    // With both rails gone traffic waits, first for the other and then for the same.
    for lost in [1, 0] {
        pair.members.iter().for_each(|it| pair.rails.inflict(Fault::CarrierLost, it, lost));
        std::thread::sleep(Duration::from_millis(100));
        pair.members.iter().for_each(|it| pair.rails.repair(Fault::CarrierLost, it, 0));
        load.wait_for_progress();
        pair.wait_until_on(0);
    }
    load.finish();
    assert_peers_were_never_in_doubt(&pair);
}

/// The news that the first has been mended cannot cross the second.
#[test]
fn a_rail_that_is_mended_is_used_while_the_other_is_silent() {
    let pair = Pair::settled("timeouts.peer = '10min'\ntimeouts.path = '100ms'");
    let [a, b] = &pair.members;
    let traffic = a.exchange(b, light_traffic());
    for member in [a, b] {
        pair.wait_until_settled_on(0);
        pair.rails.inflict(Fault::CarrierLost, member, 0);
        pair.wait_until_on(1);
        traffic.wait_for_progress();
        pair.rails.while_faulty(Fault::SilentBothWays, member, 1, || {
            pair.rails.repair(Fault::CarrierLost, member, 0);
            pair.wait_until_on(0);
            traffic.wait_for_progress();
        });
    }
    traffic.finish();
}

/// Heartbeats cannot explain these switches.
#[test]
fn a_silent_path_is_left() {
    let pair = Pair::settled("timeouts.peer = '10min'\ntimeouts.path = '100ms'");
    let ([a, b], load) = (&pair.members, pair.load());
    for (fault, member) in
        [(Fault::SilentOneWay, a), (Fault::SilentOneWay, b), (Fault::SilentBothWays, a)]
    {
        pair.wait_until_settled_on(0);
        pair.rails.while_faulty(fault, member, 0, || {
            pair.wait_until_on(1);
            load.wait_for_progress();
        });
    }
    load.finish();
    assert_peers_were_never_in_doubt(&pair);
}

/// Only the sender has anything unanswered, and either end may be the one that dials.
#[test]
fn one_message_finds_its_way_round_a_silent_path() {
    let pair = Pair::settled("timeouts.peer = '10min'\ntimeouts.path = '100ms'");
    let [a, b] = &pair.members;
    for (from, to) in [(a, b), (b, a)] {
        let (sender, receiver) = (from.bind(4000), to.bind(4000));
        let stream = Stream::new(Sizes::Fixed(100), (from.ip(), 4000), (to.ip(), 4000));
        pair.wait_until_settled_on(0);
        // The message arrives, and its ack does not.
        pair.rails.while_faulty(Fault::SilentOneWay, from, 0, || {
            stream.send(&sender, 0..1);
            sender.rds().flush().unwrap();
            pair.wait_until_on(1);
        });
        stream.receive(&receiver, 0..1);
        receiver.assert_empty();
    }
}

/// Without failback the session stays where it has gone, so the faults take the rails in turn.
fn survives_path_faults(workers: usize, fails_back: bool, count: usize) {
    let failback = if fails_back { "5ms" } else { "1h" };
    let settings = format!(
        "{BOTH_RAILS}\n{BRISK}timeouts.failback = '{failback}'
         timeouts.path = '100ms'\ntimeouts.connect = '500ms'"
    );
    let daemon = Daemon::builder().workers(workers).config(&settings);
    let pair = Pair::start_each([daemon.clone(), daemon]);
    let ([a, b], load) = (&pair.members, pair.load());
    let mut random = random();
    for fault in Fault::ALL.into_iter().cycle().take(count) {
        pair.wait_for_sessions("a standby", |session| {
            rails::is_settled(session) && (!fails_back || rails::rail_in_use(session) == Some(0))
        });
        random_pause(&mut random, Duration::from_millis(10));
        let (rail, switches) = wait_for("a path in use", || {
            let session = a.daemon.session(b.ip())?;
            Some((rails::rail_in_use(&session)?, session.counters["path_switches"]))
        });
        pair.rails.while_faulty(fault, if random.bool() { a } else { b }, rail, || {
            pair.wait_until_on(1 - rail);
            load.wait_for_progress();
        });
        assert!(a.daemon.counter("path_switches") > switches, "{fault:?} missed");
    }
    let totals = load.finish();
    assert_peers_were_never_in_doubt(&pair);
    let switches = a.daemon.counter("path_switches");
    println!("{count} path faults with {workers} worker(s), {switches} switches: {totals}");
}

#[test]
fn mixed_faults_with_one_worker_and_failback() {
    survives_path_faults(1, true, scale(5, 500));
}

#[test]
fn mixed_faults_with_three_workers_on_each_rail_in_turn() {
    survives_path_faults(3, false, scale(5, 500));
}

/// The session's own addresses cannot meet, so the other path must have been stored.
#[test]
fn daemons_are_killed_while_the_first_rail_is_down() {
    let pair = Pair::settled("");
    let ([a, b], load) = (&pair.members, pair.load());
    let daemons = [&a.daemon, &b.daemon];
    for (fault, member) in [(Fault::InterfaceDown, a), (Fault::SilentBothWays, b)] {
        pair.wait_until_settled_on(0);
        pair.rails.while_faulty(fault, member, 0, || {
            // The first kill lands before or in the switch.
            for victims in [&daemons[..1], &daemons[1..], &daemons].repeat(scale(1, 30)) {
                Daemon::crash_together(victims);
                load.wait_for_progress();
            }
            pair.wait_until_on(1);
        });
    }
    load.finish();
    assert_peers_were_never_in_doubt(&pair);
}

/// Takes `traffic` to rail 1 and back.
#[track_caller]
fn there_and_back(pair: &Pair, traffic: Exchange) {
    for (fault, member) in [Fault::InterfaceDown, Fault::CarrierLost].into_iter().zip(&pair.members)
    {
        traffic.wait_for_progress();
        pair.wait_until_settled_on(0);
        pair.rails.while_faulty(fault, member, 0, || {
            pair.wait_until_on(1);
            traffic.wait_for_progress();
        });
    }
    pair.wait_until_on(0);
    traffic.wait_for_progress();
    traffic.finish();
    assert_peers_were_never_in_doubt(pair);
}

#[test]
fn with_a_type_of_service() {
    let pair = Pair::start(&rails::settings(PATIENT));
    let [a, b] = &pair.members;
    let plain = a.exchange(b, light_traffic().on_ports_from(4000));
    there_and_back(&pair, a.exchange(b, Plan { tos: 40, ..light_traffic() }));
    plain.finish();
}

#[test]
fn on_ipv6() {
    let pair = Pair::start(&rails::settings(PATIENT));
    let [a, b] = pair.members.each_ref().map(|member| (member.daemon.stack(), member.host.ipv6()));
    there_and_back(&pair, Exchange::start((&a.0, a.1), (&b.0, b.1), light_traffic()));
}

/// That is Linux's default. The address does not return with the interface.
#[test]
fn an_ipv6_address_outlives_an_interface_that_does_not_keep_it() {
    let pair = Pair::start(&rails::settings(PATIENT));
    let [a, b] = pair.members.each_ref().map(|member| (member.daemon.stack(), member.host.ipv6()));
    let traffic = Exchange::start((&a.0, a.1), (&b.0, b.1), light_traffic());
    pair.wait_until_settled_on(0);
    pair.members[0].host.sh("echo 0 >/proc/sys/net/ipv6/conf/eth0/keep_addr_on_down");
    pair.rails.inflict(Fault::InterfaceDown, &pair.members[0], 0);
    pair.wait_until_on(1);
    checks::ping(&a.0, a.1, b.1);
    traffic.wait_for_progress();
    traffic.finish();
}

#[test]
fn a_congested_port_stays_so_through_a_switch_and_its_relief_is_not_lost_in_one() {
    let pair = Pair::settled(PATIENT);
    let [a, b] = &pair.members;
    for (from, to) in [(a, b), (b, a)] {
        let (sender, receiver, target) = (from.bind(4000), to.bind(4000), (to.ip(), 4000));
        let stream = Stream::new(Sizes::Fixed(4096), (from.ip(), 4000), target);
        receiver.set_receive_buffer(32 << 10);
        sender.set_nonblocking(true);
        let mut accepted = 0;
        wait_until("ENOBUFS", || {
            let refusal;
            (accepted, refusal) = stream.send_until_refused(&sender, accepted);
            errno(&refusal) == Some(libc::ENOBUFS)
        });

        pair.rails.while_faulty(Fault::CarrierLost, to, 0, || {
            pair.wait_until_on(1);
            // Other ports work, and the pong is behind the new link's map.
            from.ping(to);
            let (next, refusal) = stream.send_until_refused(&sender, accepted);
            assert_eq!((next, errno(&refusal)), (accepted, Some(libc::ENOBUFS)));
        });
        pair.wait_until_settled_on(0);
        from.ping(to);
        assert!(sender.rds().is_congested(target).unwrap());

        // The map that tells of the relief goes into a path that delivers nothing.
        sender.rds().flush().unwrap();
        pair.rails.while_faulty(Fault::SilentOneWay, from, 0, || {
            let maps = to.daemon.counter("maps_sent");
            receiver.set_receive_buffer(4 << 20);
            stream.receive(&receiver, 0..1);
            wait_until("the relief to be announced", || to.daemon.counter("maps_sent") > maps);
            assert!(sender.rds().is_congested(target).unwrap());
            pair.rails.while_faulty(Fault::CarrierLost, to, 0, || {
                sender.set_nonblocking(false);
                stream.send(&sender, accepted..accepted + 1);
                stream.receive(&receiver, 1..accepted + 1);
                checks::congestion(
                    (&from.daemon.stack(), from.ip()),
                    (&to.daemon.stack(), to.ip()),
                );
            });
        });
        receiver.assert_empty();
        pair.wait_until_settled_on(0);
    }
}

#[test]
fn a_transfer_under_way_is_dropped_and_its_offer_still_works() {
    let pair = Pair::settled(PATIENT);
    let [owner, mover] = &pair.members;
    let (owning, moving) = (owner.bind(4200), mover.bind(4201));
    let source = owning.rds().allocate_region(4096).unwrap();
    source.copy_in(0, &[7; 4096]);
    let offer = source.offer(.., Access::Read).unwrap();
    let mut target = moving.rds().allocate_region(4096).unwrap();
    let read = |target: &_, message: &[u8]| {
        let transfer = Transfer::read(target, .., offer.cookie()).token(1);
        moving.rds().send_transfer(message, transfer, (owner.ip(), 4200)).unwrap();
    };
    let status = || moving.rds().recv_completion().unwrap().status;

    // The request arrives, and the answer does not.
    pair.rails.inflict(Fault::SilentOneWay, mover, 0);
    read(&target, b"dropped");
    wait_until("the answer to be stuck", || {
        let queues = owner.host.sh(&format!("ss -Htn state established dst {}", mover.ip()));
        let unsent = |line: &str| line.split_whitespace().nth(1)?.parse::<usize>().ok();
        queues.lines().any(|line| unsent(line) >= Some(4096))
    });
    pair.rails.inflict(Fault::CarrierLost, owner, 0);
    assert_eq!(status(), Status::Dropped);
    assert_eq!(target.get_mut().unwrap(), [0; 4096]);

    read(&target, b"moved");
    assert_eq!(status(), Status::Success);
    assert_eq!(target.get_mut().unwrap(), [7; 4096]);
    assert_eq!(*owning.rds().recv_in_place().unwrap(), *b"moved");
    owning.assert_empty();
    remote::between(owner.bind(4300).rds(), mover.bind(4301).rds(), |offers| offers.cycles());
    pair.wait_until_on(1);
}

#[test]
fn a_standby_that_fails_is_reported_and_disturbs_nothing() {
    let pair = Pair::settled("timeouts.peer = '1s'");
    let [a, b] = &pair.members;
    let traffic = a.exchange(b, light_traffic());
    pair.rails.while_faulty(Fault::SilentBothWays, a, 1, || {
        pair.wait_for_sessions("the standby to be found dead", |session| {
            let mut spare = session.paths.iter().filter(|it| rail_of(&it.path) == 1);
            spare.all(|it| it.state == PathState::Down && it.last_failure_unix_millis.is_some())
        });
        traffic.wait_for_progress();
    });
    pair.wait_until_settled_on(0);
    pair.wait_for_sessions("round-trip times", |session| {
        session.paths.iter().all(|it| it.round_trip_micros.is_some())
    });
    traffic.finish();
    assert_eq!(pair.counters("path_switches"), [0, 0]);
    assert!(pair.counters("path_failures").iter().all(|&count| count > 0));
}
