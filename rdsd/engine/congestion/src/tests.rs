use std::sync::atomic::Ordering::Relaxed;

use rds_proto::client::{BOARD_HOSTS, Verdict, port_class};
use rds_proto::wire::CongestionMap;
use rdsd_fakes::{host, zeroed};
use rdsd_store::Slot;

use super::*;

fn empty() -> (Congestion, Memory) {
    let memory = zeroed(size_of::<Board>());
    (Congestion::create(memory.clone()), memory)
}

fn map_of(ports: &[u16]) -> [u8; MAP_BYTES] {
    let mut map = CongestionMap::default();
    ports.iter().for_each(|&port| map.set(port));
    map.0
}

fn slot<S: Slot>(index: usize) -> S {
    S::new(index).unwrap()
}

fn is_congested(congestion: &Congestion, host: Host, port: u16) -> bool {
    congestion.board().check(host, port) != Verdict::Clear
}

#[test]
fn a_stall_concerns_one_port_of_one_host() {
    let (congestion, _) = empty();
    congestion.stall(host(1), 4000);
    assert!(is_congested(&congestion, host(1), 4000));
    assert!(!is_congested(&congestion, host(1), 4001) && !is_congested(&congestion, host(2), 4000));
    let _ = congestion.relieve(host(1), 4000);
    assert!(!is_congested(&congestion, host(1), 4000));
}

#[test]
fn a_relief_names_once_those_who_wait_and_those_who_were_told() {
    let (congestion, _) = empty();
    congestion.write_map(host(1), slot(1), &mut Vec::new());
    let (stall, mut map) = (congestion.stall(host(1), 4000), Vec::new());
    assert_eq!(congestion.write_map(host(1), slot(2), &mut map), stall);
    assert_eq!(map, map_of(&[4000]));
    congestion.await_relief((slot(3), None), 1 << port_class(4000));

    assert_eq!(congestion.relieve(host(1), 4001), Relief::default());
    let expected = Relief { sockets: [slot(3)].into(), sessions: [slot(2)].into() };
    assert_eq!(congestion.relieve(host(1), 4000), expected);
    congestion.stall(host(1), 4000);
    assert_eq!(congestion.relieve(host(1), 4000), Relief::default());
}

fn congested(congestion: &Congestion, host: Host) -> Vec<u16> {
    (0..=u16::MAX).filter(|&port| is_congested(congestion, host, port)).collect()
}

#[test]
fn a_peers_map_replaces_its_last_and_wakes_waiters_only_if_it_clears_a_port() {
    let (congestion, _) = empty();
    let replace = |ports: &[u16]| congestion.replace(host(2), slot(0), &map_of(ports));
    let _ = replace(&[1]);
    congestion.await_relief((slot(3), None), 1 << 1);
    assert_eq!(replace(&[1, 64]), Relief::default());
    assert_eq!(replace(&[65_535]).sockets, [slot(3)].into());
    assert_eq!(congested(&congestion, host(2)), [65_535]);
}

#[test]
fn a_busy_port_does_not_wake_those_who_wait_for_another() {
    let (congestion, _) = empty();
    congestion.stall(host(1), 4000);
    congestion.await_relief((slot(3), None), 1 << port_class(4000));
    for busy in [4001, 4064, 4064] {
        congestion.stall(host(1), busy);
        congestion.await_relief((slot(4), None), 1 << port_class(busy));
        assert_eq!(congestion.relieve(host(1), busy).sockets, [slot(4)].into());
    }
    assert_eq!(congestion.relieve(host(1), 4000).sockets, [slot(3)].into());
}

#[test]
fn a_map_belongs_to_its_link_and_outlives_it_only_until_another_comes() {
    let (congestion, _) = empty();
    let replace =
        |session, ports: &[u16]| congestion.replace(host(2), slot(session), &map_of(ports));
    let _ = (replace(0, &[7]), replace(1, &[8]), replace(1, &[]));
    assert_eq!(congested(&congestion, host(2)), [7]);
    let _ = (replace(1, &[9]), congestion.outdate(host(2), slot(0)));
    assert_eq!(congested(&congestion, host(2)), [9]);
    let _ = congestion.outdate(host(2), slot(1));
    assert_eq!(congested(&congestion, host(2)), [9]);
    let _ = replace(0, &[]);
    assert_eq!(congested(&congestion, host(2)), [0; 0]);
}

#[test]
fn the_sockets_of_a_departed_address_do_not_speak_for_its_new_owner_or_it_for_them() {
    let (congestion, _) = empty();
    congestion.stall(host(1), 7);
    let _ = congestion.set_departed([host(1)].into());
    let _ = congestion.replace(host(1), slot(0), &map_of(&[8]));
    assert_eq!(congested(&congestion, host(1)), [8]);

    let mut map = Vec::new();
    let _ = congestion.set_departed([].into());
    congestion.write_map(host(1), slot(1), &mut map);
    assert_eq!(map, map_of(&[7]));
    let _ = (congestion.outdate(host(1), slot(0)), congestion.forget_outdated(|_| true));
    assert_eq!(congested(&congestion, host(1)), [7]);
}

#[test]
fn a_stall_has_lasted_once_a_whole_review_has_seen_no_newer_one() {
    let (congestion, _) = empty();
    congestion.stall(host(1), 4000);
    assert_eq!(congestion.lasting_stalls(), [].into());
    let second = congestion.stall(host(1), 4001);
    assert_eq!(congestion.lasting_stalls(), [].into());
    assert_eq!(congestion.lasting_stalls(), [(host(1), second)].into());
}

#[test]
fn hosts_that_come_and_go_never_fill_the_board() {
    let (congestion, _) = empty();
    for number in 0..2 * BOARD_HOSTS as u32 {
        let host = Host::from(std::net::IpAddr::from((0x0a00_0000 + number).to_be_bytes()));
        congestion.stall(host, 4000);
        assert!(is_congested(&congestion, host, 4000), "{host}");
        let _ = congestion.relieve(host, 4000);
    }
}

#[test]
fn recovery_trusts_the_maps_and_counts_again() {
    let (congestion, memory) = empty();
    congestion.stall(host(1), 4000);
    let _ = congestion.replace(host(2), slot(0), &map_of(&[7, 4000]));
    congestion.board().congested_ports.store(0, Relaxed);
    congestion.board().hosts_by_port.iter().for_each(|count| count.store(0, Relaxed));

    let recovered = Congestion::recover(memory, BTreeMap::new()).unwrap();
    assert!(is_congested(&recovered, host(1), 4000) && is_congested(&recovered, host(2), 7));
    assert_eq!((recovered.congested_ports(host(1)), recovered.congested_ports(host(2))), (1, 2));
    let foreign = Congestion::recover(zeroed(size_of::<Board>()), BTreeMap::new());
    assert!(matches!(foreign, Err(Damage::BoardLayout)));
}

#[test]
fn a_session_that_has_lost_its_link_marks_its_parked_ports_only_until_another_brings_a_map() {
    let (congestion, _) = empty();
    let _ = congestion.replace(host(1), slot(1), &map_of(&[]));
    let _ = congestion.set_parked((host(1), 4000), slot(1), true);
    let _ = congestion.outdate(host(1), slot(1));
    assert!(is_congested(&congestion, host(1), 4000));
    let _ = congestion.replace(host(1), slot(2), &map_of(&[]));
    assert!(!is_congested(&congestion, host(1), 4000));
    let _ = congestion.replace(host(1), slot(1), &map_of(&[]));
    assert!(is_congested(&congestion, host(1), 4000));
}

#[test]
fn each_board_shows_the_shared_addresses_and_its_own_loopback() {
    let (congestion, memory) = empty();
    let ([early, late], loopback) =
        (["a", "b"].map(TenantId::of), Host::from(std::net::IpAddr::from([127, 0, 0, 1])));
    let boards = [early, late].map(|tenant| (tenant, zeroed(size_of::<Board>())));
    let _ = congestion.add_board(early, boards[0].1.clone());
    congestion.stall(loopback, 1000);
    congestion.stall(early.loopback(loopback), 2000);
    let _ = congestion.replace(host(2), slot(0), &map_of(&[3000]));
    let _ = congestion.add_board(late, boards[1].1.clone());
    let shown = |memory: &Memory| {
        let places = [(loopback, 1000), (loopback, 2000), (host(2), 3000)];
        places.map(|(host, port)| {
            memory.bytes().overlay::<Board>(0).check(host, port) != Verdict::Clear
        })
    };
    let all = || [&memory, &boards[0].1, &boards[1].1].map(shown);
    assert_eq!(all(), [[true, false, true], [false, true, true], [false, false, true]]);
    let _ = congestion.redraw_tenants(true);
    assert_eq!(all(), [[true, false, true]; 3]);
    let _ = congestion.redraw_tenants(false);

    // After a crash only what is claimed again stays, and whoever waited for the rest is woken.
    let recovered = Congestion::recover(memory.clone(), boards.clone().into()).unwrap();
    recovered.await_relief((slot(3), Some(early)), 1 << port_class(2000));
    assert_eq!(recovered.redraw_tenants(false).sockets, [slot(3)].into());
    let _ = recovered.remove_board(late);
    assert_eq!(all(), [[true, false, true], [false, false, true], [false; 3]]);
}
