//! The daemon knows the host's addresses as the kernel does, at the moment of the call.

use std::net::{IpAddr, TcpListener};

use rds_proto::client::{Refusal, Request};
use rds_proto::wire::TCP_PORT;
use rds_tests::raw_client::RawClient;
use rds_tests::{Daemon, Host, Interface, Network, checks, ip, scale, wait_until};

fn bind(daemon: &Daemon, address: IpAddr) -> Result<(), Refusal> {
    RawClient::attach(&daemon.socket_path()).try_bind((address, 0).into())
}

#[test]
fn an_interface_has_its_addresses_whatever_their_labels() {
    let (_network, [host]) = Network::with_hosts();
    host.sh("ip addr add 198.18.0.11/24 dev eth0 label eth0:1
             ip addr add 198.18.0.12 peer 198.18.0.99 dev eth0 label eth0x");
    let addresses = ["198.18.0.1", "198.18.0.11", "198.18.0.12", "198.18.0.99"].map(ip);
    for (item, expected) in [
        ("eth0", [true, true, true, false]),
        ("eth0:1", [false, true, false, false]),
        ("eth0x", [false, false, true, false]),
    ] {
        let daemon = Daemon::builder().on(&host).tcp(item).start();
        assert_eq!(addresses.map(|address| bind(&daemon, address).is_ok()), expected, "{item}");
        assert!(!daemon.log().contains("WARN"), "{}", daemon.log());
    }
}

#[test]
fn a_bind_or_a_first_send_sees_the_change_just_before_it() {
    let (_network, [host]) = Network::with_hosts();
    let daemon = Daemon::builder().on(&host).tcp("eth0").start();
    let eth0 = host.enter(|| Interface::named("eth0"));
    let path = daemon.socket_path();
    for (loopback, address) in [("127.0.0.1", "198.18.7.7"), ("::1", "fd00:77::7")] {
        let (loopback, address) = (ip(loopback), ip(address));
        // From loopback, only this host can be reached.
        let (sender, route) = (
            RawClient::bind(&path, (loopback, 0).into()),
            Request::Route { host: address.into(), tos: 0 },
        );
        for _ in 0..scale(20, 2000) {
            let [early, late] = [(); 2].map(|()| RawClient::attach(&path));
            eth0.add(address);
            assert_eq!(early.try_bind((address, 0).into()), Ok(()), "{address}");
            eth0.remove(address);
            assert_eq!(late.try_bind((address, 0).into()), Err(Refusal::NotLocal), "{address}");
            eth0.add(address);
            assert_eq!(sender.request(route), Ok(()), "{address}");
            eth0.remove(address);
            assert_eq!(sender.request(route), Err(Refusal::Unreachable), "{address}");
        }
    }
}

#[test]
fn a_tentative_address_cannot_be_bound_until_it_has_passed() {
    let (host, address) = (Host::isolated(), ip("fd00:77::7"));
    // With no carrier, duplicate address detection cannot begin.
    host.sh(&format!(
        "ip link add eth0 type veth peer name far; ip link set eth0 up
         echo 10 >/proc/sys/net/ipv6/neigh/eth0/retrans_time_ms
         echo 0 >/proc/sys/net/ipv6/conf/eth0/router_solicitation_delay
         ip addr add {address}/64 dev eth0"
    ));
    let daemon = Daemon::builder().on(&host).tcp(address).start();
    assert_eq!(bind(&daemon, address), Err(Refusal::NotLocal));
    assert!(daemon.status().problems.concat().contains("fd00:77::7 is tentative"));
    host.sh("ip link set far up");
    wait_until("the kernel to allow it", || host.enter(|| TcpListener::bind((address, 0)).is_ok()));
    assert_eq!(bind(&daemon, address), Ok(()));
    assert_eq!(daemon.status().problems, [""; 0]);
}

#[test]
fn what_is_not_there_yet_is_a_warning_and_is_served_when_it_comes() {
    let (_network, [host, other]) = Network::with_hosts();
    let (floating, late) = (ip("198.18.0.50"), ip("198.18.9.1"));
    let daemon = Daemon::builder().on(&host).tcp(floating).tcp("late").supervised().start();
    for text in [daemon.status().problems.concat(), daemon.log()] {
        assert!(text.contains("198.18.0.50 is not") && text.contains("\"late\""), "{text}");
    }
    host.add_addresses(&[floating]);
    host.sh(&format!("ip link add late type veth peer name far; ip addr add {late}/24 dev late"));
    assert_eq!([floating, late].map(|address| bind(&daemon, address)), [Ok(()); 2]);
    assert_eq!(daemon.status().problems, [""; 0]);
    let peer = Daemon::builder().on(&other).tcp("eth0").start();
    checks::ping(&peer.stack(), other.ipv4(), floating);
}

#[test]
fn a_taken_port_still_stops_a_first_start() {
    let (_network, [host]) = Network::with_hosts();
    let _rival = host.enter(|| TcpListener::bind((host.ipv4(), TCP_PORT)).unwrap());
    let mut daemon = Daemon::builder().on(&host).tcp("late").tcp("eth0").spawn();
    assert_eq!(daemon.process.wait().code(), Some(1));
    assert!(daemon.log().contains("ERROR cannot listen on TCP 198.18.0.1"), "{}", daemon.log());
}
