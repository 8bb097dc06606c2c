//! What happens when a port has no room.

use std::time::Duration;

use rdsd_base::Decision;
use rdsd_store::layout::Account;
use rdsd_store::{Allowance, Exhausted, Uid};

use super::rig::{OTHER_PORT, USER};
use super::*;

/// Long enough for every timer of flow control.
const PAUSE: Duration = Duration::from_millis(100);

fn parked_ports(end: &End) -> Vec<u16> {
    Vec::from_iter(end.socket.parked_ports.borrow().clone())
}

/// Messages 0 and 2 are parked, and 1 has passed them.
fn held() -> ([End; 2], Instant) {
    let (mut ends, now) = linked();
    ends[1].socket.is_full.set(true);
    [(PORT, 0), (OTHER_PORT, 1), (PORT, 2)].into_iter().for_each(|it| ends[0].send_to(it.0, it.1));
    converse(&mut ends, now);
    converse(&mut ends, now + PAUSE);
    (ends, now + PAUSE)
}

#[test]
fn a_full_port_holds_up_no_other_and_frees_the_send_buffer() {
    let (mut ends, now) = held();
    assert_eq!((ends[1].delivered(), parked_ports(&ends[0])), (vec![1], vec![PORT]));
    assert_eq!((ends[0].socket.credited.get(), ends[0].unacknowledged()), (3, 2));

    ends[0].send(3);
    ends[1].socket.is_full.set(false);
    converse(&mut ends, now + PAUSE);
    assert_eq!((ends[1].delivered(), parked_ports(&ends[0])), (vec![1, 0, 2, 3], vec![]));
    assert_eq!((ends[0].socket.credited.get(), ends[0].unacknowledged()), (4, 0));
}

#[test]
fn a_parked_message_is_paid_for_by_its_sender_alone() {
    let ((mut ends, now), other) = (linked(), rdsd_store::Principal::User(Uid(2)));
    ends[1].socket.is_full.set(true);
    ends[0].send_as(other, OTHER_PORT, 0);
    ends[0].send(1);
    converse(&mut ends, now);
    converse(&mut ends, now + PAUSE);
    // Only an account that holds nothing may go beyond its budget.
    let pool = &ends[0].storage.pool;
    let ask = |user| pool.check((Account::Send(user), Allowance::Whole), 0, 1 << 24);
    let pays = |user| ask(user) == Err(Exhausted::Account);
    assert_eq!((pays(USER), pays(other)), (true, false));
}

#[test]
fn parked_messages_keep_their_order_through_crashes_and_new_holds() {
    let (mut ends, now) = held();
    for name in 3..6 {
        ends[0].send(name);
        ends[0].crash();
        relink(&mut ends, now);
    }
    ends[1].socket.is_full.set(false);
    converse(&mut ends, now + PAUSE);
    assert_eq!(ends[1].delivered(), [1, 0, 2, 3, 4, 5]);
}

#[test]
fn a_cancel_reaches_parked_messages() {
    let (mut ends, now) = held();
    assert_eq!((ends[0].cancel(PORT), ends[0].unacknowledged()), (2, 0));
    ends[1].socket.is_full.set(false);
    converse(&mut ends, now + PAUSE);
    assert_eq!((ends[1].delivered(), parked_ports(&ends[0])), (vec![1], vec![]));
    assert_eq!(ends[0].socket.losses.get(), 0);
}

#[test]
fn from_a_peer_that_cannot_park_nothing_is_taken_until_a_reset_brings_it_again() {
    let (mut end, now) = (End::new(2, 1), start_time());
    greeted_by_kernel(&mut end, Transport::Rdma, now);
    for (name, is_full) in [(1, true), (2, false)] {
        end.socket.is_full.set(is_full);
        end.receive(&from_kernel(name.into(), flag::ACK_REQUIRED, name), now);
        assert_eq!(end.headers(now), [Header::default()]);
        let is_reset = matches!(end.check_link(now), Err(LinkError::Decision(Decision::Resend)));
        assert_eq!(is_reset, !is_full);
    }
    greeted_by_kernel(&mut end, Transport::Rdma, now);
    (1..=2).for_each(|name| end.receive(&from_kernel(name.into(), flag::RETRANSMITTED, name), now));
    assert_eq!(end.delivered(), [1, 2]);
}
