//! What several of these tests share.

use std::net::IpAddr;

use rds_proto::Transport;
use rds_proto::admin::SessionState;
use rds_tests::{Daemon, Node, Stack, sh, wait_for, wait_until};

/// On a busy machine an emulated guest stalls for longer than a peer is usually given.
pub const PATIENT: &str = "[timeouts]\npeer = \"60s\"\nconnect = \"60s\"";

/// On some kernels Soft-RoCE never connects again once its interface has been set down. So the
/// HCA sits on a bridge, which loses its carrier when eth0 goes down, as if a cable were pulled.
pub const BRIDGE: &str = "
    ip addr flush dev eth0
    ip link add cable type bridge
    ip link set eth0 master cable
    ip addr add 198.18.0.1/24 dev cable
    ip link set cable up";
pub const ADD_FIRST_HCA: &str = "rdma link add rxe0 type rxe netdev cable";

/// The other guest's number.
pub fn other(node: &Node) -> u8 {
    3 - node.number()
}

/// Gives `interface` further addresses.
pub fn add_addresses(interface: &str, addresses: impl IntoIterator<Item = IpAddr>) {
    let line = |address: IpAddr| match address {
        IpAddr::V4(_) => format!("addr add {address}/24 dev {interface}\n"),
        IpAddr::V6(_) => format!("addr add {address}/64 dev {interface} nodad\n"),
    };
    sh(&format!("ip -batch - <<END\n{}END", addresses.into_iter().map(line).collect::<String>()));
}

/// The kernel waits, and cannot be interrupted, until the daemon has let go.
pub fn delete_hca(name: &str) {
    let mut deletion =
        std::process::Command::new("rdma").args(["link", "delete", name]).spawn().expect("rdma");
    let status = wait_for("`rdma link delete` to finish", || deletion.try_wait().expect("a child"));
    assert!(status.success());
}

/// Waits until the daemon serves `address` on `device`.
#[track_caller]
pub fn wait_until_served(daemon: &Daemon, address: IpAddr, device: &str) {
    wait_until(&format!("{device} to serve {address}"), || {
        let served = daemon.status().addresses.into_iter().find(|it| it.address == address);
        served.is_some_and(|served| served.device.as_deref() == Some(device))
    });
}

/// Waits until the session with `remote` is up on `device`, with a peer of that kind.
#[track_caller]
pub fn wait_until_up(daemon: &Daemon, remote: IpAddr, device: &str, peer: &str) {
    wait_until(&format!("a link to {peer} at {remote} on {device}"), || {
        daemon.session(remote).is_some_and(|session| {
            assert_eq!(session.transport, Transport::Rdma);
            session.state == SessionState::Up
                && session.device.as_deref() == Some(device)
                && session.peer.as_deref() == Some(peer)
        })
    });
}

/// Who sends the first message of a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum First {
    Node(u8),
    Both,
}

/// One message each way, on a session that is new or whose peer has just restarted.
pub fn first_messages(node: &Node, stack: &Stack, local: IpAddr, remote: IpAddr, first: First) {
    const PORT: u16 = 4500;
    let socket = stack.bind((local, PORT).into());
    let send = || socket.send_to(local.to_string().as_bytes(), (remote, PORT).into()).unwrap();
    node.barrier("ready for the first message");
    let waits = first == First::Node(other(node));
    if !waits {
        send();
    }
    let mut buffer = [0; 64];
    let (length, _) = socket.recv_from(&mut buffer).expect("the first message");
    assert_eq!(&buffer[..length], remote.to_string().as_bytes());
    if waits {
        send();
    }
    node.barrier("the first messages arrived");
    socket.assert_empty();
}

/// How many verbs and CM objects of each kind this guest's devices have, in the words of rdma(8).
pub fn resources() -> String {
    sh("rdma resource show")
}
