//! What happens when an address changes hands, or a session is forgotten.

use rdsd_base::Decision;
use rdsd_store::layout::MAX_FORMER_PEERS;

use super::*;
use crate::Caller;

/// Message 0 has arrived, and its sender does not know.
fn delivered_without_an_ack() -> ([End; 2], Instant) {
    let (mut ends, now) = linked();
    ends[0].send(0);
    converse(&mut ends, now);
    assert_eq!((ends[1].delivered(), ends[0].unacknowledged()), (vec![0], 1));
    (ends, now)
}

#[test]
fn a_sender_that_gets_its_address_back_repeats_nothing() {
    let (mut ends, now) = delivered_without_an_ack();
    let first = std::mem::replace(&mut ends[0], End::new(4, 1));
    ends[0].send(1);
    relink(&mut ends, now);
    ends[0] = first;
    ends[0].send(2);
    ends[1].crash();
    relink(&mut ends, now);
    assert_eq!((ends[1].delivered(), ends[0].socket.losses.get()), (vec![0, 1, 2], 0));
}

#[test]
fn a_sender_that_reaches_one_address_by_two_outer_ones_is_two_peers() {
    let (mut ends, now) = delivered_without_an_ack();
    ends[0] = End::calling(rdsd_fakes::host(3), 2, 1);
    ends[0].send(1);
    relink(&mut ends, now);
    assert_eq!(ends[1].delivered(), [0, 1], "a new message was taken for a duplicate");
}

#[test]
fn a_forgotten_session_still_knows_a_duplicate() {
    let (mut ends, now) = delivered_without_an_ack();
    assert!(!ends[0].session.erase(|| unreachable!("it has a message")));
    ends[1].forget();
    ends[0].send(1);
    relink(&mut ends, now);
    assert_eq!((ends[1].delivered(), ends[0].socket.losses.get()), (vec![0, 1], 0));
}

#[test]
fn a_peer_that_has_seen_the_last_ack_takes_no_room_among_the_former_peers() {
    let (mut ends, now) = delivered_without_an_ack();
    converse(&mut ends, now + ACK_DELAY);
    converse(&mut ends, now + Timeouts::default().peer / 2);
    ends[1].forget();
    crowd_out_former_peers(&ends[1]);
    assert_eq!(ends[1].storage.former_peers.forgotten_below(), 0);
}

fn crowd_out_former_peers(end: &End) {
    let identities = 1000..1000 + MAX_FORMER_PEERS as u64;
    identities.for_each(|it| end.storage.former_peers.remember(end.session.key, it, 1));
}

#[test]
fn a_sender_that_is_wholly_forgotten_is_told_and_reports_what_it_drops() {
    let (mut ends, now) = delivered_without_an_ack();
    ends[1].forget();
    crowd_out_former_peers(&ends[1]);
    ends[0].send(1);
    relink(&mut ends, now);
    assert_eq!((ends[1].delivered(), ends[0].socket.losses.get()), (vec![0, 1], 1));
}

#[test]
fn stray_bytes_cannot_pass_for_a_kernel_that_has_taken_an_rdsds_place() {
    let (mut ends, now) = linked();
    ends[0].send(0);
    ends[0].frames(now);
    ends[0].link_up(Transport::Tcp, now);
    assert_eq!(ends[0].offer(&(Header::default(), Vec::new()), now), Err(Violation::Handshake));
    relink(&mut ends, now);
    assert_eq!((ends[1].delivered(), ends[0].socket.losses.get()), (vec![0], 0));
}

#[test]
fn a_daemon_that_was_refused_gets_the_address_only_once_its_owner_has_stayed_away() {
    let (mut ends, now) = linked();
    let mut rival = End::new(4, 1);
    rival.link_up(Transport::Tcp, now);
    let caller = Caller::of(&rival.headers(now)[0], true).unwrap();
    assert!(ends[1].session.refuse(caller, &rdsd_base::Capabilities::of_stream()).is_some());

    ends[0] = rival;
    ends[1].crash();
    ends[0].send(7);
    relink(&mut ends, now);
    assert!(matches!(ends[0].check_link(now), Err(LinkError::Decision(Decision::AddressTaken))));
    assert_eq!(ends[1].delivered(), [0; 0]);
    relink(&mut ends, now + Timeouts::default().peer);
    assert_eq!(ends[1].delivered(), [7]);
}
