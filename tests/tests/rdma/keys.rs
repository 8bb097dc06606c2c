//! Cluster keys on queue pairs: between two daemons, and against a scripted stranger.

use rds::Access;
use rds_proto::admin::LinkSecurity::{Authenticated, Encrypted};
use rds_proto::wire::PrivateData;
use rds_tests::keys::{KeyFile, wait_for_problem, wait_for_security};
use rds_tests::traffic::{self, Plan};
use rds_tests::{Daemon, Node, remote};
use rds_verbs::{Direction, RemoteAccess, Transfer, Work};

use crate::peer::Peer;
use crate::support::{PATIENT, other};

const PORT: u16 = 4600;

fn shared_key(node: &Node) -> KeyFile {
    if node.number() == 1 {
        node.publish("key", KeyFile::generate().text().lines().last().unwrap());
    }
    KeyFile::holding(&node.fetch(1, "key"))
}

/// Each link carries messages and transfers. Only one in the clear lets the HCA make those.
pub fn between_members(node: &Node) {
    let key = shared_key(node);
    let configuration =
        |rdma| format!("{}security.rdma = '{rdma}'\n{PATIENT}", key.setting("auto"));
    let daemon = Daemon::builder().workers(2).config(&configuration("encrypt")).start();
    let (local, remote) = (node.ipv4(node.number()), node.ipv4(other(node)));
    for (setting, security) in [("encrypt", Encrypted), ("authenticate", Authenticated)] {
        daemon.reload(&configuration(setting));
        node.barrier("keys are set");
        traffic::between_nodes(node, &daemon.stack(), local, remote, Plan::mixed(1, 10));
        wait_for_security(&daemon, remote, security);
        let socket = daemon.stack().bind((local, PORT).into());
        let received = daemon.counter("completions");
        node.barrier("bound for transfers");
        if node.number() == 1 {
            let mut owner = remote::Owner::new(socket.rds(), (remote, PORT).into());
            assert!(owner.transfer(true, 256 << 10) && owner.transfer(false, 5000));
            let is_copied = daemon.counter("completions") - received >= 64;
            assert_eq!(is_copied, security == Encrypted);
        } else {
            remote::serve(socket.rds());
        }
        node.barrier("transferred");
    }
}

/// A stranger that has a cookie gets a queue pair, and can do nothing with it.
pub fn against_a_stranger(node: &Node) {
    let (daemons, strangers) = (node.ipv4(1), node.ipv4(2));
    if node.number() == 1 {
        let key = KeyFile::generate();
        let configuration =
            format!("{}security.rdma = 'authenticate'\n{PATIENT}", key.setting("auto"));
        let daemon = Daemon::builder().config(&configuration).start();
        let socket = daemon.stack().bind((daemons, PORT).into());
        let mut region = socket.rds().allocate_region(4096).unwrap();
        region.get_mut().unwrap().fill(7);
        let offer = region.offer(.., Access::ReadWrite).unwrap();
        node.publish(
            "guarded offer",
            &format!("{} {}", offer.cookie().address(), offer.cookie().key()),
        );
        node.barrier("the stranger has tried");
        wait_for_problem(&daemon, "the peer offers no cluster key");
        assert!(daemon.status().sessions.is_empty());
        offer.revoke().unwrap();
        return assert!(region.get_mut().unwrap().iter().all(|&byte| byte == 7));
    }
    let (peer, cookie) = (Peer::new(strangers), node.fetch(1, "guarded offer"));
    let (address, key) = cookie.split_once(' ').unwrap();
    let (local, _memory) = crate::verbs::region(&peer, RemoteAccess::default());
    for direction in [Some(Direction::Read), Some(Direction::Write), None] {
        let mut dial = peer.dial(daemons, &PrivateData::request(strangers, daemons, 0).encode());
        dial.answer().expect("the daemon accepts");
        let link = dial.confirm();
        let Some(direction) = direction else {
            crate::scripted::send_map(link);
            dial.wait_for_the_end();
            continue;
        };
        let (address, key) = (address.parse().unwrap(), key.parse().unwrap());
        let transfer = Transfer::new(direction, local.clone(), 0..64, address, key).unwrap();
        link.post(Work::Transfer(transfer), false);
        assert!(link.settle().is_err(), "a stranger's {direction:?} has succeeded");
    }
    node.barrier("the stranger has tried");
}
