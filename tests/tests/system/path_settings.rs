//! What `paths` and `tcp_fallback` turn on, and what stays as it was without them.

use rds_tests::rails::{self, BRISK, Fault, PATIENT, Pair, Rails, light_traffic};
use rds_tests::{Daemon, Member, wait_until};

/// Its sockets on the port of paths, listening or connected.
fn path_sockets(member: &Member) -> String {
    member.host.sh("ss -Htn state listening state established 'sport = :16386 or dport = :16386'")
}

#[test]
fn reloads_turn_paths_on_and_off_and_lose_nothing() {
    let pair = Pair::start(BRISK);
    let ([a, b], load) = (&pair.members, pair.load());
    let wait_until_off = || {
        load.wait_for_progress();
        pair.wait_for_sessions("one path", |it| {
            rails::rail_in_use(it) == Some(0) && it.paths.is_empty()
        });
        wait_until("port 16386 to close", || [a, b].map(path_sockets) == ["", ""]);
    };
    assert_eq!([a, b].map(path_sockets), ["", ""]);
    wait_until_off();

    for (first, second) in [(a, b), (b, a)] {
        first.daemon.reload(&rails::settings(PATIENT));
        load.wait_for_progress();
        assert_eq!(path_sockets(second), "");
        second.daemon.reload(&rails::settings(PATIENT));
        pair.wait_until_settled_on(0);

        // The path in use is taken away.
        pair.rails.while_faulty(Fault::CarrierLost, first, 0, || {
            load.wait_for_progress();
            first.daemon.reload(BRISK);
            wait_until("its links to end", || path_sockets(first).is_empty());
        });
        load.wait_for_progress();
        second.daemon.reload(BRISK);
        wait_until_off();
    }

    a.daemon.reload("tcp_fallback = true");
    wait_until("port 16386 to open", || !path_sockets(a).is_empty());
    load.wait_for_progress();
    a.daemon.reload(BRISK);
    wait_until_off();
    load.finish();
    assert_eq!(pair.counters("peer_violations"), [0, 0]);
}

#[test]
fn a_reload_changes_the_order_of_paths() {
    let pair = Pair::settled(PATIENT);
    let [a, b] = &pair.members;
    let traffic = a.exchange(b, light_traffic());
    let reversed = rails::settings(PATIENT).replace(rails::BOTH_RAILS, "paths = ['eth1', 'eth0']");
    pair.members.iter().for_each(|member| member.daemon.reload(&reversed));
    pair.wait_until_settled_on(1);
    traffic.wait_for_progress();
    traffic.finish();
}

#[test]
fn a_peer_without_paths_is_reached_only_at_its_own_address() {
    for [with, without] in [[1, 2], [2, 1]] {
        let rails = Rails::default();
        let member = rails.start(with, Daemon::builder().config(&rails::settings("")));
        let peer = rails.start(without, Daemon::builder().config(BRISK));
        rails.assert_has_only_its_own_path(&member, &peer);
        assert_eq!(path_sockets(&peer), "");
        assert_eq!([&member, &peer].map(|it| it.daemon.counter("peer_violations")), [0, 0]);
    }
}

#[test]
fn a_path_outside_the_allow_list_is_not_used() {
    const RAIL_0_ONLY: &str = "allow_peers = ['198.18.0.0/24']";
    for strict in [0, 1] {
        let pair = Pair::start(&rails::settings(PATIENT));
        let (member, peer) = (&pair.members[strict], &pair.members[1 - strict]);
        member.daemon.reload(&rails::settings(&format!("{PATIENT}{RAIL_0_ONLY}")));
        // The peer would take a call, so it shows whether one is made.
        peer.host.sh("nft 'add table inet calls
                           add chain inet calls in { type filter hook input priority 0; }
                           add rule inet calls in iifname eth1 tcp flags == syn counter'");
        let traffic = member.exchange(peer, light_traffic());
        traffic.wait_for_progress();
        pair.rails.inflict(Fault::CarrierLost, member, 0);
        std::thread::sleep(std::time::Duration::from_millis(300));
        assert_eq!(pair.counters("path_switches"), [0, 0]);
        let calls = peer.host.sh("nft list table inet calls");
        assert!(calls.contains("counter packets 0 "), "{calls}");
        pair.rails.repair(Fault::CarrierLost, member, 0);
        traffic.wait_for_progress();

        member.daemon.reload(&rails::settings(PATIENT));
        pair.wait_until_settled_on(0);
        // A reload also ends a path that is in use.
        pair.rails.inflict(Fault::Drained, peer, 0);
        pair.wait_until_on(1);
        member.daemon.reload(&rails::settings(&format!("{PATIENT}{RAIL_0_ONLY}")));
        pair.wait_until_on(0);
        traffic.wait_for_progress();
        traffic.finish();
    }
}
