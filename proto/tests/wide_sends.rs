//! Wide SENDs: their fragments, and the grants that allow them.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use rds_proto::wire::*;

fn header(sequence: u64, length: usize) -> Header {
    Header { sequence, length: length as u32, source_port: 1, ..Header::default() }
}

fn fragment(sequence: u64, length: usize, body: &[u8]) -> Vec<u8> {
    [&header(sequence, length).encode_with_checksum()[..], body].concat()
}

fn unpack(reassembler: &mut Reassembler, send: &[u8]) -> Result<Vec<Vec<u8>>, Violation> {
    let mut payloads = Vec::new();
    let flow = reassembler.unpack(send, true, &mut Widening::default(), |_, payload| {
        payloads.push(payload.to_vec());
        Ok(ControlFlow::Continue(()))
    })?;
    assert!(flow.is_continue());
    Ok(payloads)
}

#[test]
fn only_a_wide_receive_may_hold_several_frames() {
    let send = [fragment(1, 3, b"one"), fragment(2, 3, b"two")].concat();
    assert_eq!(unpack(&mut Reassembler::default(), &send).unwrap(), [b"one", b"two"]);
    let ordinary = Reassembler::default()
        .unpack(&send, false, &mut Widening::default(), |_, _| panic!("a frame was delivered"));
    assert_eq!(ordinary, Err(Violation::FragmentLength { got: 54, expected: 3 }));
}

#[test]
fn unpacking_notes_a_grant_and_stops_where_the_sink_refuses() {
    let grant = WideGrant { first: 10, count: 2, bytes: 9000 };
    let send =
        [grant.header().encode().to_vec(), fragment(1, 0, &[]), fragment(2, 0, &[])].concat();
    let (mut widening, mut offered) = (Widening::default(), Vec::new());
    let flow = Reassembler::default().unpack(&send, true, &mut widening, |header, _| {
        offered.push(header.sequence);
        Ok(if header.sequence == 1 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    });
    assert_eq!((flow, offered), (Ok(ControlFlow::Break(())), vec![0, 1]));
    assert_eq!(widening.peers_grant(), grant);
}

#[test]
fn messages_survive_any_allowed_cutting() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut reassembler, mut send) = (Reassembler::default(), Vec::new());
    let (mut sent, mut received) = (Vec::new(), Vec::new());
    for sequence in 1..300 {
        let mut payload = vec![0; random.usize(0..=8) * 4096 + random.usize(0..=1) * 100];
        random.fill(&mut payload);
        let mut rest = &payload[..];
        loop {
            let body = rest.split_off(..rest.len().min(random.usize(1..=8) * 4096)).unwrap();
            send.extend(fragment(sequence, payload.len(), body));
            if !rest.is_empty() || random.bool() {
                received.extend(unpack(&mut reassembler, &std::mem::take(&mut send)).unwrap());
            }
            if rest.is_empty() {
                break;
            }
        }
        sent.push(payload);
    }
    if !send.is_empty() {
        received.extend(unpack(&mut reassembler, &send).unwrap());
    }
    assert!(received == sent);
}

#[test]
fn a_wide_send_that_ends_off_a_boundary_is_named() {
    let fault = |send: Vec<u8>| unpack(&mut Reassembler::default(), &send).unwrap_err();
    let length = |got, expected| Violation::FragmentLength { got, expected };
    assert_eq!(fault(fragment(1, 20_000, &[0; 4097])), length(4097, 8192));
    assert_eq!(fault(fragment(1, 5000, &[0; 4097])), length(4097, 5000));
    assert_eq!(fault(fragment(1, 5000, &[])), length(0, 4096));
    assert_eq!(fault(fragment(1, 5000, &[0; 5001])), Violation::ShortFrame(1));
}

#[test]
fn a_grant_covers_exactly_its_numbers_and_never_narrows() {
    let grant = WideGrant { first: 10, count: 2, bytes: 9000 };
    assert_eq!([9, 10, 11, 12].map(|n| grant.room_bytes(n)), [4144, 9000, 9000, 4144]);
    assert_eq!(WideGrant { bytes: 0, ..grant }.room_bytes(10), 4144);
    assert_eq!(WideGrant { first: u64::MAX, ..grant }.room_bytes(0), 4144);
}

fn greeted(features: u32) -> Widening {
    let hello = Extension::Hello(Hello { features, incarnation: 2 });
    let mut widening = Widening::default();
    widening.handle_frame(&Header { extensions: Extensions::of([hello]), ..Header::default() });
    widening
}

#[test]
fn only_large_frames_from_a_peer_that_understands_earn_a_grant() {
    let earns = |mut widening: Widening, header: Header| {
        (0..1000).any(|_| {
            widening.handle_frame(&header);
            widening.handle_send()
        })
    };
    let large = header(1, 4096);
    assert!(earns(greeted(FEATURE_WIDE_SENDS), large));
    assert!(!earns(Widening::default(), large), "a kernel");
    assert!(!earns(greeted(FEATURE_PACKING), large));
    assert!(!earns(greeted(FEATURE_WIDE_SENDS), header(1, 1000)));
    assert!(earns(greeted(FEATURE_WIDE_SENDS), Header { flags: flag::PACKED, ..large }));
}

/// Grants come late or not at all, and the receiver posts ahead by any amount.
#[test]
fn no_send_is_longer_than_its_receive() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut receiver, mut sender) = (greeted(FEATURE_WIDE_SENDS), Widening::default());
    let (mut posted, mut sends, mut grants) = (VecDeque::new(), VecDeque::new(), VecDeque::new());
    let (mut next_receive, mut next_send, mut wide_sends, mut length) = (0, 0, 0, 0);
    for _ in 0..20_000 {
        if random.u32(..200) == 0 {
            length = 4096 - length;
        }
        while sends.len() < random.usize(..64) {
            sends.push_back(sender.peers_grant().room_bytes(next_send));
            next_send += 1;
        }
        while posted.len() < random.usize(..400) {
            posted.push_back(if receiver.is_promised(next_receive) { WIDE_BYTES } else { 4144 });
            next_receive += 1;
        }
        for _ in 0..random.usize(..8).min(sends.len()).min(posted.len()) {
            let (send_bytes, room_bytes) = (sends.pop_front(), posted.pop_front());
            assert!(send_bytes <= room_bytes);
            wide_sends += u64::from(send_bytes == Some(WIDE_BYTES));
            receiver.handle_frame(&header(1, length));
            if receiver.handle_send() && random.u32(..4) != 0 {
                grants.push_back(receiver.grant(next_receive));
            }
        }
        if let Some(grant) = random.bool().then(|| grants.pop_front()).flatten() {
            sender.handle_frame(&grant.header());
        }
    }
    assert!((next_send / 10..next_send * 9 / 10).contains(&wide_sends), "{wide_sends}/{next_send}");
}
