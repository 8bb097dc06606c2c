//! A floating address goes to its new host, although the old one answers on another rail.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use rds_proto::admin::Session;
use rds_tests::rails::{self, Fault, Rails};
use rds_tests::traffic::{Sizes, Stream};
use rds_tests::{Daemon, Endpoint, Member, checks, wait_until};

const FLOATING: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 100));
const SERVICE: SocketAddr = SocketAddr::new(FLOATING, 5000);

/// A peer that has a session with the address at its old host, and a standby on rail 1.
struct Scene {
    client: Endpoint,
    old_service: Endpoint,
    old: Member,
    new: Member,
    peer: Member,
    rails: Rails,
}

impl Scene {
    /// The lower address dials, so the floating one gets each role.
    fn with_a_peer_on_either_side() -> impl Iterator<Item = Self> {
        [3, 200].into_iter().map(|number| {
            let rails = Rails::default();
            let daemon = Daemon::builder().config(&rails::settings("timeouts.peer = '1s'"));
            let [old, new, peer] = [1, 2, number].map(|number| rails.start(number, daemon.clone()));
            old.add_addresses(&[FLOATING]);
            let (client, old_service) = (peer.bind(5000), old.daemon.stack().bind(SERVICE));
            let scene = Self { client, old_service, old, new, peer, rails };
            scene.exchange(&scene.old_service, 0);
            scene.wait_for_session("a standby", rails::is_settled);
            scene
        })
    }

    #[track_caller]
    fn wait_for_session(&self, what: &str, holds: impl Fn(&Session) -> bool) {
        wait_until(what, || self.peer.daemon.session(FLOATING).is_some_and(|it| holds(&it)));
    }

    /// Sends 20 messages each way, and waits for their acks.
    #[track_caller]
    fn exchange(&self, service: &Endpoint, first: u64) {
        for (from, to) in [(&self.client, service), (service, &self.client)] {
            let [source, target] = [from, to].map(|socket| socket.rds().local_addr().unwrap());
            let stream = Stream::new(Sizes::UpTo(4096), source, target);
            stream.send(from, first..first + 20);
            stream.receive(to, first..first + 20);
            from.rds().flush().unwrap();
        }
    }

    /// Gives the address to the new host, and shows that the peer follows it on both rails.
    #[track_caller]
    fn move_address(&self) -> Endpoint {
        self.new.add_addresses(&[FLOATING]);
        let service = self.new.daemon.stack().bind(SERVICE);
        self.peer.host.sh("ip neigh flush all");
        self.wait_for_session("the new host", |session| {
            let of_new_host = |remote| remote == self.new.host.ipv4_on(1);
            rails::rail_in_use(session) == Some(0)
                && session.paths.iter().any(|it| of_new_host(it.path.remote))
        });
        self.exchange(&service, 100);
        service
    }

    #[track_caller]
    fn assert_fails_over_to_the_new_host(&self, service: &Endpoint) {
        self.wait_for_session("a standby", rails::is_settled);
        self.rails.inflict(Fault::CarrierLost, &self.peer, 0);
        self.exchange(service, 200);
        let path = self.peer.daemon.session(FLOATING).unwrap().path.unwrap();
        assert_eq!(path.remote, self.new.host.ipv4_on(1));
        [&self.client, &self.old_service, service].into_iter().for_each(Endpoint::assert_empty);
    }
}

#[test]
fn the_old_host_removes_the_address() {
    for scene in Scene::with_a_peer_on_either_side() {
        scene.old.remove_address(FLOATING);
        scene.wait_for_session("every path to end", |it| rails::rail_in_use(it).is_none());
        // This waits for an owner, and must not reach the old one by rail 1.
        let waiting = scene.peer.bind(0);
        waiting.send_to(&[], (FLOATING, 0).into()).unwrap();
        let service = scene.move_address();
        waiting.recv_from(&mut []).expect("the pong");
        assert_eq!(scene.old.daemon.counter("pings_received"), 0);
        scene.assert_fails_over_to_the_new_host(&service);
    }
}

#[test]
fn the_old_host_keeps_the_address_on_an_interface_that_is_down() {
    for scene in Scene::with_a_peer_on_either_side() {
        scene.rails.inflict(Fault::InterfaceDown, &scene.old, 0);
        scene.exchange(&scene.old_service, 20);
        let service = scene.move_address();

        // The old host has cause to call on rail 1, and must not win the session back.
        scene.old_service.send_to(b"stale", (scene.peer.ip(), 5000).into()).unwrap();
        let redials = scene.old.daemon.counter("redials");
        wait_until("the old host to call", || scene.old.daemon.counter("redials") > redials + 2);
        checks::ping(&scene.peer.daemon.stack(), scene.peer.ip(), FLOATING);
        assert_eq!(scene.old.daemon.counter("pings_received"), 0);
        scene.assert_fails_over_to_the_new_host(&service);
    }
}
