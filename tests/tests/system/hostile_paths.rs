//! Bad lists of paths, and strangers on the port of paths, harm no other peer.

use std::io::{ErrorKind, Read};
use std::net::IpAddr;

use rds_proto::wire::{
    Extension, Extensions, FEATURE_HANDSHAKE, FEATURE_PATHS, Header, Hello, Introduction,
    MAP_BYTES, PATH_PORT, PathAddress, PathCall, Welcome, path_flag,
};
use rds_tests::rails::{self, Fault, PATIENT, Rails, light_traffic};
use rds_tests::scripted_peer::{ScriptedPeer, frame, message};
use rds_tests::traffic::Exchange;
use rds_tests::{Daemon, DaemonBuilder, Host, Member, ip, scale, wait_until};

use crate::support::{MIB, is_up, random};

const PORT: u16 = 6000;

/// A daemon with a good peer on two rails, and a host for scripts at a lower address.
struct Scene {
    traffic: Exchange,
    target: Member,
    friend: Member,
    stranger: Host,
    rails: Rails,
}

impl Scene {
    fn start(daemon: DaemonBuilder, more: &str) -> Self {
        let rails = Rails::default();
        let daemon = daemon.config(&rails::settings(&format!("{PATIENT}{more}")));
        let [friend, target] = [199, 200].map(|number| rails.start(number, daemon.clone()));
        let traffic = target.exchange(&friend, light_traffic());
        let scene = Self { traffic, target, friend, stranger: rails.add_host(1), rails };
        scene.wait_for_standby(&scene.friend);
        scene
    }

    #[track_caller]
    fn wait_for_standby(&self, peer: &Member) {
        wait_until("a standby", || {
            self.target.daemon.session(peer.ip()).is_some_and(|it| rails::is_settled(&it))
        });
    }

    /// Connects to the port of paths on rail 1.
    fn call_from(&self, host: &Host) -> ScriptedPeer {
        ScriptedPeer::dial_port(host, host.ipv4_on(1), self.target.host.ipv4_on(1), PATH_PORT)
    }

    /// Goes through the whole handshake, as an rdsd that has paths.
    fn link(&self, incarnation: u64) -> ScriptedPeer {
        let addresses = [self.stranger.ipv4(), self.target.ip()];
        let mut peer = ScriptedPeer::dial(&self.stranger, addresses[0], addresses[1]);
        let hello = Hello { features: FEATURE_HANDSHAKE | FEATURE_PATHS, incarnation };
        peer.exchange_maps(Some(hello), &[0; MAP_BYTES]);
        peer.write(&control_frame(Extension::Introduction, &Introduction { addresses }.encode()));
        peer.write(&control_frame(Extension::Welcome, &Welcome::default().encode()));
        peer
    }

    /// Shows that the friend's links have lasted, and that its standby works.
    #[track_caller]
    fn finish(self) {
        let session = self.target.daemon.session(self.friend.ip()).unwrap();
        let failures = ["link_errors", "path_failures"].map(|name| session.counters[name]);
        assert_eq!(failures, [0, 0], "{session:#?}");
        self.rails.inflict(Fault::CarrierLost, &self.target, 0);
        self.traffic.wait_for_progress();
        self.traffic.finish();
        let peak = self.target.daemon.usage().peak_resident_bytes;
        assert!(peak < 128 * MIB, "the daemon grew to {} MiB", peak / MIB);
    }
}

fn control_frame(extension: Extension, payload: &[u8]) -> Vec<u8> {
    frame(Header { extensions: Extensions::of([extension]), ..Header::default() }, payload)
}

fn list(addresses: &[IpAddr], prefix_bits: u8) -> Vec<u8> {
    let item = |(preference, &address): (u8, &IpAddr)| PathAddress {
        host: address.into(),
        prefix_bits,
        preference,
        flags: path_flag::TCP,
    };
    PathAddress::encode_list(&(0..).zip(addresses).map(item).collect::<Vec<_>>())
}

#[test]
fn a_bad_list_drops_the_link_and_is_counted() {
    let scene = Scene::start(Daemon::builder(), "");
    let (daemon, receiver) = (&scene.target.daemon, scene.target.bind(PORT));
    let [own, spare] = [0, 1].map(|rail| scene.stranger.ipv4_on(rail));
    let sound = list(&[own, spare], 24);
    let too_many: Vec<_> = (0..9).map(|third| scene.stranger.ipv4_on(third)).collect();
    let cases = [
        ("cut short", sound[..sound.len() - 1].to_vec()),
        ("too long", list(&too_many, 24)),
        ("repeated", list(&[own, spare, spare], 24)),
        ("multicast", list(&[own, ip("224.0.0.1")], 24)),
        ("loopback", list(&[own, ip("127.0.0.1")], 24)),
        ("a long prefix", list(&[own, spare], 33)),
        ("another's", list(&[scene.friend.ip(), spare], 24)),
    ];
    for (count, (cause, bad)) in (1..).zip(cases) {
        // A sound list is taken, which shows that the script is sound.
        let mut peer = scene.link(1000 + count);
        peer.write(&control_frame(Extension::PathList, &sound));
        peer.write(&frame(message(1, PORT), b"sound"));
        assert_eq!(receiver.recv_from(&mut [0; 16]).unwrap().0, 5);
        wait_until("its second path", || {
            daemon.session(own).unwrap().paths.iter().any(|it| it.path.remote == spare)
        });

        peer.write(&control_frame(Extension::PathList, &bad));
        peer.write(&frame(message(2, PORT), b"too late"));
        peer.wait_for_hang_up();
        wait_until(cause, || daemon.counter("peer_violations") == count);
        wait_until("the link to end", || !is_up(daemon, own));
        receiver.assert_empty();
    }
    assert!(daemon.log().contains("list of paths"), "{}", daemon.log());
    scene.finish();
}

/// Some come from the very address that the standby has.
#[test]
fn garbage_silence_and_false_calls_are_hung_up_on() {
    let scene = Scene::start(Daemon::builder(), "timeouts.connect = '1s'");
    let (daemon, hosts) = (&scene.target.daemon, [&scene.stranger, &scene.friend.host]);
    let addresses = [scene.friend.ip(), scene.target.ip()].map(Into::into);
    let false_call = PathCall { addresses, incarnations: [5, 6], tos: 0, is_shared: true }.encode();
    let mut waiting = Vec::new();
    for host in hosts {
        for bytes in [&[][..], &false_call[..10], &false_call] {
            let mut caller = scene.call_from(host);
            caller.write(bytes);
            waiting.push(caller);
        }
    }

    let (mut random, count) = (random(), scale(40, 2000));
    for host in hosts.into_iter().cycle().take(count) {
        let mut garbage = vec![0; random.usize(PathCall::BYTES..5000)];
        random.fill(&mut garbage);
        let mut caller = scene.call_from(host);
        caller.write(&garbage);
        caller.wait_for_hang_up();
    }
    wait_until("each to be counted", || daemon.counter("peer_violations") >= count as u64);
    waiting.into_iter().for_each(ScriptedPeer::wait_for_hang_up);
    assert_eq!(daemon.status().sessions.len(), 1);
    scene.finish();
}

#[test]
fn silent_callers_are_limited() {
    // They may have one descriptor in 64.
    const LIMIT: usize = 16;
    let daemon = Daemon::builder().through(&["prlimit", "--nofile=1024"]);
    let scene = Scene::start(daemon, "timeouts.connect = '10min'");
    let daemon = &scene.target.daemon;
    let before = daemon.usage().descriptors;
    let silent: Vec<_> = (0..200).map(|_| scene.call_from(&scene.stranger)).collect();
    let is_open = |peer: &&ScriptedPeer| {
        peer.0.set_nonblocking(true).unwrap();
        (&peer.0).read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    };
    wait_until("the rest to be dropped", || silent.iter().filter(is_open).count() <= LIMIT);
    // Two link-local addresses may have got their two listeners each meanwhile.
    let most = before + LIMIT + 4;
    wait_until("their descriptors to be closed", || daemon.usage().descriptors <= most);

    // A daemon speaks at once, and so gets past those that remain.
    let newcomer = scene.rails.start(2, Daemon::builder().config(&rails::settings("")));
    newcomer.ping(&scene.target);
    scene.wait_for_standby(&newcomer);
    drop(newcomer);
    scene.finish();
}
