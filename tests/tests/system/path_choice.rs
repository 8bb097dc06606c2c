//! Which of several working paths a session takes: drains, failback and spreading.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use rds_tests::rails::{self, BOTH_RAILS, BRISK, Fault, PATIENT, Pair, light_traffic, rail_of};
use rds_tests::traffic::Exchange;
use rds_tests::{scale, wait_until};

#[track_caller]
fn wait_until_rail_0_shows_as_drained(pair: &Pair) {
    pair.wait_for_sessions("both ends to show the drain", |session| {
        session.paths.iter().all(|it| it.drained == (rail_of(&it.path) == 0))
    });
}

#[test]
fn a_drain_at_either_end_is_obeyed_by_both_and_survives_kill_9() {
    let pair = Pair::settled(PATIENT);
    let ([a, b], load) = (&pair.members, pair.load());
    // One names its interface, and the other its address.
    for (member, target) in [(a, "eth0".to_owned()), (b, b.ip().to_string())] {
        let drained = member.daemon.set_drained(&target, true);
        assert!(drained.contains(&member.ip()) && !drained.contains(&member.host.ipv4_on(1)));
        for victim in [None, Some(a), Some(b)] {
            victim.inspect(|victim| _ = victim.daemon.crash());
            load.wait_for_progress();
            pair.wait_until_settled_on(1);
            wait_until_rail_0_shows_as_drained(&pair);
            assert!(member.daemon.status().drained_addresses.contains(&member.ip()));
        }

        member.daemon.set_drained(&target, false);
        pair.wait_until_settled_on(0);
        assert_eq!(member.daemon.status().drained_addresses, [] as [IpAddr; 0]);
        load.wait_for_progress();
    }
    load.finish();
}

#[test]
fn a_drained_rail_can_be_unplugged_and_is_used_only_if_nothing_else_works() {
    let pair = Pair::settled(PATIENT);
    let [a, b] = &pair.members;
    let traffic = a.exchange(b, light_traffic());
    pair.rails.inflict(Fault::Drained, b, 0);
    pair.wait_until_settled_on(1);
    assert_eq!(pair.counters("path_failures"), [0, 0], "a drain is no failure");
    pair.rails.while_faulty(Fault::InterfaceDown, b, 0, || traffic.wait_for_progress());
    pair.wait_until_settled_on(1);
    assert_eq!(pair.counters("path_switches"), [1, 1]);

    pair.rails.while_faulty(Fault::CarrierLost, a, 1, || {
        pair.wait_until_on(0);
        traffic.wait_for_progress();
    });
    pair.wait_until_settled_on(1);
    traffic.finish();
}

fn pair_that_fails_back_after(wait: Duration) -> (Pair, Exchange) {
    let failback = format!("timeouts.failback = '{}ms'", wait.as_millis());
    let pair = Pair::start(&format!("{BOTH_RAILS}\n{BRISK}{PATIENT}{failback}"));
    let traffic = pair.members[0].exchange(&pair.members[1], light_traffic());
    pair.wait_until_settled_on(0);
    (pair, traffic)
}

/// A busy machine can only lengthen these waits.
#[test]
fn failback_waits_and_twice_as_long_after_another_failure() {
    const WAIT: Duration = Duration::from_millis(500);
    let (pair, traffic) = pair_that_fails_back_after(WAIT);
    for (member, least) in pair.members.iter().zip([WAIT, 2 * WAIT]) {
        pair.rails.inflict(Fault::CarrierLost, member, 0);
        pair.wait_until_on(1);
        let repaired_at = Instant::now();
        pair.rails.repair(Fault::CarrierLost, member, 0);
        pair.wait_until_settled_on(0);
        let waited = repaired_at.elapsed();
        assert!(waited >= least, "failed back after {waited:?}, not {least:?}");
    }
    traffic.finish();
    assert_eq!(pair.counters("path_switches"), [4, 4]);
}

#[test]
fn a_flapping_port_moves_traffic_once() {
    let (pair, traffic) = pair_that_fails_back_after(Duration::from_secs(3));
    for member in pair.members.iter().cycle().take(scale(6, 200)) {
        pair.rails.while_faulty(Fault::CarrierLost, member, 0, || {
            pair.wait_for_sessions("the failure to show", |session| !rails::is_settled(session));
            traffic.wait_for_progress();
        });
        pair.wait_until_settled_on(1);
    }
    traffic.finish();
    assert_eq!(pair.counters("path_switches"), [1, 1]);
}

#[test]
fn sessions_spread_over_paths_of_equal_standing() {
    const SESSIONS: u8 = 8;
    let pair = Pair::start(&format!(
        "paths = ['198.18.0.0/23']\n{BRISK}{PATIENT}timeouts.failback = '10ms'"
    ));
    let [a, b] = &pair.members;
    let locals: Vec<IpAddr> =
        (0..SESSIONS).map(|n| Ipv4Addr::new(198, 18, 0, 10 + n).into()).collect();
    a.add_addresses(&locals);
    let start = |(&local, port)| {
        let plan = light_traffic().paced(Duration::from_millis(10)).on_ports_from(port);
        Exchange::start((&a.daemon.stack(), local), (&b.daemon.stack(), b.ip()), plan)
    };
    let traffic: Vec<_> = locals.iter().zip(4000..).map(start).collect();
    let wait_until_spread = || {
        traffic.iter().for_each(Exchange::wait_for_progress);
        wait_until("each rail to have its share", || {
            let sessions = a.daemon.status().sessions;
            let on =
                |rail| sessions.iter().filter(|it| rails::rail_in_use(it) == Some(rail)).count();
            sessions.iter().all(rails::is_settled)
                && on(0).min(on(1)) >= usize::from(SESSIONS / 2 - 1)
        });
    };
    wait_until_spread();
    pair.rails.while_faulty(Fault::CarrierLost, b, 1, || {
        pair.wait_until_on(0);
        traffic.iter().for_each(Exchange::wait_for_progress);
    });
    wait_until_spread();
    traffic.into_iter().for_each(|traffic| _ = traffic.finish());
}
