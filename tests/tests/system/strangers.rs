//! Scripted peers that have no key, against a daemon that requires one.

use std::net::IpAddr;

use rds::Access;
use rds_proto::wire::{
    Extension, Extensions, FEATURE_KEYS, Header, Hello, Introduction, KeyId, MAP_BYTES, PATH_PORT,
    PathCall, Terms, TransferRequest, Welcome, flag,
};
use rds_tests::keys::KeyFile;
use rds_tests::rails::{PATIENT, Pair};
use rds_tests::scripted_peer::{ScriptedPeer, frame, message};
use rds_tests::{Cluster, Daemon, Member, ip, wait_until};

use crate::support::{MIB, stored_state};

const PORT: u16 = 4000;
const ALL_FEATURES: u32 = 0xff;

fn with(extension: Extension, payload: &[u8]) -> Vec<u8> {
    frame(Header { extensions: Extensions::of([extension]), ..Header::default() }, payload)
}

/// A map that congests every port.
fn opening(hello: Option<Hello>) -> Vec<u8> {
    let extensions = Extensions::of(hello.map(Extension::Hello));
    frame(
        Header { flags: flag::CONGESTION_MAP, extensions, ..Header::default() },
        &[0xff; MAP_BYTES],
    )
}

fn offer_of_keys() -> Vec<u8> {
    opening(Some(Hello { features: ALL_FEATURES | FEATURE_KEYS, incarnation: 77 }))
}

/// The incarnation in the terms of the daemon at `to`, and the name of its key.
fn ask_for_terms(at: &Member, from: IpAddr, to: IpAddr) -> (u64, Vec<KeyId>) {
    let mut stranger = ScriptedPeer::dial(&at.host, from, to);
    stranger.write(&offer_of_keys());
    let terms = Terms::decode(&stranger.read_frame().1).unwrap();
    (terms.incarnation, terms.keys)
}

#[test]
fn a_stranger_changes_nothing_even_at_a_members_address() {
    let key = KeyFile::generate();
    let pair = Pair::settled(&(key.setting("require") + PATIENT));
    let [member, target] = &pair.members;
    let others = [ip("198.18.0.200"), ip("198.18.0.201")];
    member.host.add_addresses(&others);
    let (incarnation, keys) = ask_for_terms(member, others[0], target.ip());
    let (members_incarnation, _) = ask_for_terms(target, target.ip(), member.ip());

    let socket = target.bind(PORT);
    let mut region = socket.rds().allocate_region(4096).unwrap();
    let offer = region.offer(.., Access::Write).unwrap();
    let cookie = offer.cookie();
    let write =
        TransferRequest { writes: true, key: cookie.key(), address: cookie.address(), length: 4 };
    // The member is stopped, so its link does not answer and its message is not acknowledged.
    member.daemon.while_stopped(|| {
        socket.send_to(b"waits", (member.ip(), PORT).into()).unwrap();
        target.daemon.wait_for_unacknowledged(member.ip(), 1);
        let before = target.daemon.session(member.ip()).unwrap();
        let state = stored_state(&target.daemon);
        let ack = before.next_sequence - 1;
        let deeds = [
            frame(Header { ack, ..message(before.expected_sequence + 1, PORT) }, b"forged"),
            with(Extension::TransferRequest(write), b"evil"),
            with(Extension::PathList, &[]),
        ]
        .concat();

        for from in [member.ip(), others[1]] {
            let addresses = [from, target.ip()];
            let hello =
                |features| opening(Some(Hello { features, incarnation: members_incarnation }));
            let terms = Terms {
                addresses,
                incarnation: members_incarnation,
                keys: keys.clone(),
                trouble: None,
                authenticates_only: true,
            };
            let handshake = [
                with(Extension::Introduction, &Introduction { addresses }.encode()),
                with(Extension::Welcome, &Welcome::default().encode()),
            ];
            let named_key = [offer_of_keys(), with(Extension::Terms, &terms.encode())].concat();
            for script in [
                opening(None),
                hello(3),
                [hello(ALL_FEATURES), handshake.concat()].concat(),
                offer_of_keys(),
                [&named_key[..], &with(Extension::Records, &deeds)].concat(),
                named_key,
                with(Extension::Records, &deeds),
            ] {
                let mut stranger = ScriptedPeer::dial(&member.host, from, target.ip());
                stranger.write(&[&script[..], &deeds].concat());
                stranger.wait_for_hang_up();
            }
        }
        // Anyone who has seen a call can repeat it.
        let call = PathCall {
            addresses: [member.ip(), target.ip()].map(Into::into),
            incarnations: [members_incarnation, incarnation],
            tos: 0,
            is_shared: true,
        };
        let unproved = target.daemon.counter("links_unproved");
        let [from, to] = [member, target].map(|it| it.host.ipv4_on(1));
        let mut caller = ScriptedPeer::dial_port(&member.host, from, to, PATH_PORT);
        caller.write(&[call.encode(), opening(None), deeds].concat());
        caller.wait_for_hang_up();
        assert_eq!(target.daemon.counter("links_unproved"), unproved + 1, "the call was not taken");

        let status = target.daemon.status();
        let [after] = &status.sessions[..] else { panic!("{:?}", status.sessions) };
        assert_eq!((after.unacknowledged_messages, after.congested_ports), (1, 0));
        for name in ["links_established", "link_errors", "path_failures", "frames_received"] {
            assert_eq!(after.counters[name], before.counters[name], "{name}");
        }
        assert!(stored_state(&target.daemon) == state, "the stored state has changed");
    });
    socket.assert_empty();
    offer.revoke().unwrap();
    assert!(region.get_mut().unwrap().iter().all(|&byte| byte == 0));
    member.ping(target);
}

#[test]
fn a_flood_of_handshakes_neither_keeps_a_member_out_nor_grows_the_daemon() {
    let key = KeyFile::generate();
    // No handshake ends by itself.
    let configuration =
        key.setting("require") + "limits.handshakes = 64\ntimeouts.connect = '10min'";
    let cluster = Cluster::<3>::start(Daemon::builder().config(&configuration));
    let [lower, target, higher] = &cluster.members;
    let mut sources: Vec<_> = (100..200).map(|last| ip(&format!("198.18.0.{last}"))).collect();
    lower.host.add_addresses(&sources);
    sources.push(lower.ip());
    let endless = Header { length: MIB as u32, flags: flag::CONGESTION_MAP, ..Header::default() };
    let scripts =
        [vec![], vec![0; 47], offer_of_keys(), [&endless.encode()[..], &[0; 60_000]].concat()];
    let before = target.daemon.usage();

    let mut strangers = std::collections::VecDeque::new();
    for (round, (&from, script)) in
        (0..1600).zip(sources.iter().cycle().zip(scripts.iter().cycle()))
    {
        let mut stranger = ScriptedPeer::dial(&lower.host, from, target.ip());
        stranger.write(script);
        strangers.push_back(stranger);
        strangers.drain(..strangers.len().saturating_sub(300));
        if round % 400 == 399 {
            for member in [lower, higher] {
                member.ping(target);
                member.daemon.reset(target.ip());
            }
        }
    }
    wait_until("the flood to be taken in", || target.daemon.counter("quota_hits") > 1000);
    let after = target.daemon.usage();
    assert!(after.descriptors <= before.descriptors + 64 + 16, "{after:?}");
    assert!(after.peak_resident_bytes <= before.resident_bytes + 16 * MIB, "{before:?} {after:?}");
    assert_eq!(target.daemon.status().sessions.len(), 2);
}

#[test]
fn silent_connections_take_few_descriptors_under_prefer() {
    let key = KeyFile::generate();
    let configuration =
        key.setting("prefer") + "limits.handshakes = 16\ntimeouts.connect = '10min'";
    let cluster = Cluster::<2>::start(Daemon::builder().config(&configuration));
    let [lower, target] = &cluster.members;
    let before = target.daemon.usage().descriptors;
    let dial = |_| ScriptedPeer::dial(&lower.host, lower.ip(), target.ip());
    let _silent: Vec<_> = (0..200).map(dial).collect();
    wait_until("all to be taken in", || target.daemon.counter("quota_hits") >= 200 - 16);
    assert!(target.daemon.usage().descriptors <= before + 16 + 8);
    lower.ping(target);
}
