//! RDMA READ and WRITE through the verbs wrappers: guest 1 offers memory and guest 2 uses it.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use rds_tests::Node;
use rds_verbs::{CmEventKind, Direction, MemoryRegion, RemoteAccess, Transfer, Work};

use crate::peer::Peer;

const BYTES: usize = 20_000;
/// Regions start in the middle of a page.
const SKEW: usize = 123;

fn pattern(index: usize) -> u8 {
    (index % 251) as u8
}

pub fn region(peer: &Peer, remote: RemoteAccess) -> (Arc<MemoryRegion>, Arc<Vec<AtomicU8>>) {
    let memory = Arc::new((0..SKEW + BYTES).map(|_| AtomicU8::new(0)).collect::<Vec<_>>());
    let bytes = NonNull::slice_from_raw_parts(NonNull::from(&memory[SKEW..]).cast(), BYTES);
    // SAFETY: the vector is its owner, and holds only atomics.
    let region = unsafe { MemoryRegion::shared(&peer.domain, bytes, memory.clone(), remote) };
    (Arc::new(region.unwrap()), memory)
}

fn assert_pattern(memory: &[AtomicU8]) {
    let mut bytes = memory[SKEW..].iter().enumerate();
    assert!(bytes.all(|(index, byte)| byte.load(Relaxed) == pattern(index)));
}

pub fn read_and_write(node: &Node) {
    let peer = Peer::new(node.ipv4(node.number()));
    if node.number() == 1 {
        offer(node, &peer)
    } else {
        transfer(node, &peer)
    }
    node.barrier("transfers checked");
}

fn offer(node: &Node, peer: &Peer) {
    let (source, filled) = region(peer, RemoteAccess { read: true, write: false });
    let (target, written) = region(peer, RemoteAccess { read: false, write: true });
    filled[SKEW..].iter().enumerate().for_each(|(index, byte)| byte.store(pattern(index), Relaxed));
    for (name, region) in [("source", &source), ("target", &target)] {
        assert!(region.remote_address() < 1 << 31, "a cookie has 32 bits for an address");
        node.publish(name, &format!("{} {}", region.remote_address(), region.remote_key()));
    }
    let listener = peer.listen();
    node.barrier("offered");
    let mut link = peer.accept(listener.next_request(), &[]);
    assert!(matches!(listener.next_event(), CmEventKind::Established));
    assert_eq!(link.receive(), b"written");
    assert_pattern(&written);
    node.barrier("written");
    node.barrier("refused");
    assert_pattern(&filled);
}

fn transfer(node: &Node, peer: &Peer) {
    let (local, copy) = region(peer, RemoteAccess::default());
    let work = |direction, name| {
        let offer = node.fetch(1, name);
        let (address, key) = offer.split_once(' ').unwrap();
        let (address, key) = (address.parse().unwrap(), key.parse().unwrap());
        Work::Transfer(Transfer::new(direction, local.clone(), 0..BYTES, address, key).unwrap())
    };
    assert!(Transfer::new(Direction::Read, local.clone(), 1..BYTES + 1, 0, 0).is_none());
    node.barrier("offered");
    let mut dial = peer.dial(node.ipv4(1), &[]);
    dial.answer().unwrap();
    let link = dial.confirm();
    link.post(work(Direction::Read, "source"), false);
    // Only the fence keeps this from sending what the READ has not yet brought.
    link.post(work(Direction::Write, "target"), true);
    link.send(&[b"written"], false);
    link.settle().unwrap();
    assert_pattern(&copy);
    node.barrier("written");

    copy.iter().for_each(|byte| byte.store(0, Relaxed));
    link.post(work(Direction::Write, "source"), false);
    assert!(link.settle().unwrap_err().is_remote_access());
    node.barrier("refused");
}
