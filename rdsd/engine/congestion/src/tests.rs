use rds_proto::client::Verdict;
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
    congestion.await_relief(slot(3));

    assert_eq!(congestion.relieve(host(1), 4001), Relief::default());
    let expected = Relief { sockets: [slot(3)].into(), sessions: [slot(2)].into() };
    assert_eq!(congestion.relieve(host(1), 4000), expected);
    congestion.stall(host(1), 4000);
    assert_eq!(congestion.relieve(host(1), 4000), Relief::default());
}

#[test]
fn a_peers_map_replaces_its_last_and_wakes_waiters_only_if_it_clears_a_port() {
    let (congestion, _) = empty();
    let _ = congestion.replace(host(2), &map_of(&[1]));
    congestion.await_relief(slot(3));
    assert_eq!(congestion.replace(host(2), &map_of(&[1, 64])), Relief::default());
    assert_eq!(congestion.replace(host(2), &map_of(&[65_535])).sockets, [slot(3)].into());
    assert_eq!(congestion.all_congested(), [(host(2), 65_535)]);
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
    let _ = congestion.replace(host(2), &map_of(&[7, 4000]));
    congestion.board().congested_ports.store(0, Relaxed);
    congestion.board().hosts_by_port.iter().for_each(|count| count.store(0, Relaxed));

    let recovered = Congestion::recover(memory).unwrap();
    assert!(is_congested(&recovered, host(1), 4000) && is_congested(&recovered, host(2), 7));
    assert_eq!((recovered.congested_ports(host(1)), recovered.congested_ports(host(2))), (1, 2));
    let foreign = Congestion::recover(zeroed(size_of::<Board>()));
    assert!(matches!(foreign, Err(Damage::BoardLayout)));
}
