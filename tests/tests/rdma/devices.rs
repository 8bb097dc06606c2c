//! Devices that come, go and fail in guest 1, under checked traffic with guest 2.

use std::net::IpAddr;
use std::time::Duration;

use rds_proto::Transport;
use rds_proto::admin::SessionState;
use rds_tests::traffic::{End, Plan, Sizes};
use rds_tests::{Daemon, Endpoint, Lab, Node, checks, scale, sh, wait_for, wait_until};

use crate::support::{ADD_FIRST_HCA, BRIDGE, delete_hca, other, wait_until_served, wait_until_up};

const SETTLING: Duration = Duration::from_millis(50);

#[test]
fn faults_lose_nothing() {
    Lab::guests(2).providers(&["bnxt_re", "irdma"]).nics(2).hcas(0).run(|node| {
        let (local, remote) = (node.ipv4(node.number()), node.ipv4(other(node)));
        let faulty = node.number() == 1;
        if faulty {
            sh(BRIDGE);
        }
        // So that only the faults end links, however slow the guests are.
        let config = "timeouts.peer = '60s'\nrdma.traffic_class = 104";
        let daemon = Daemon::builder().workers(2).config(config).start();
        the_first_hca_appears(&daemon, local, faulty);

        let plan = Plan::endless(2, Sizes::UpTo(48 << 10)).paced(Duration::from_millis(5));
        let mut end = End::bind(&daemon.stack(), local, remote, plan);
        let pinger = daemon.stack().bind((local, 0).into());
        node.barrier("bound");
        end.start();
        if faulty {
            let victim = Victim { daemon: &daemon, end: &end, pinger: &pinger, remote };
            victim.resumes_on("rxe0");
            victim.the_port_goes_down();
            crate::injections::suffer(&victim);
            victim.the_hca_is_replaced();
            // Those of the last status request stay open until the daemon next runs.
            let count = |_| {
                std::thread::sleep(SETTLING);
                daemon.usage().descriptors
            };
            let descriptors = (0..5).map(count).min();
            for _ in 0..scale(1, 20) {
                victim.the_hca_is_replaced();
                wait_until("no descriptor to have leaked", || Some(count(0)) == descriptors);
            }
            victim.the_address_moves(local);
        }
        node.barrier("faults done");
        println!("through device faults: {}", end.finish());
        pinger.assert_empty();
        node.barrier("checked");
        drop((end, pinger));
        too_little_memlock(node, daemon, local, remote);
        crate::injections::an_hca_has_no_guid(node);
        an_hca_cannot_be_opened_at_first(node, local, remote);
    });
}

fn the_first_hca_appears(daemon: &Daemon, local: IpAddr, on_bridge: bool) {
    assert!(daemon.status().devices.is_empty());
    let refusal = daemon.stack().try_bind((local, 0).into()).unwrap_err();
    assert_eq!(refusal.kind(), std::io::ErrorKind::AddrNotAvailable);
    sh("modprobe -a crc32_generic rdma_rxe rdma_ucm");
    sh(if on_bridge { ADD_FIRST_HCA } else { "rdma link add rxe0 type rxe netdev eth0" });
    wait_until_served(daemon, local, "rxe0");
    assert_eq!(daemon.log().matches("no HCA").count(), 1, "{}", daemon.log());
}

pub struct Victim<'a> {
    pub daemon: &'a Daemon,
    pub end: &'a End,
    pub pinger: &'a Endpoint,
    pub remote: IpAddr,
}

impl Victim<'_> {
    #[track_caller]
    pub fn resumes_on(&self, device: &str) {
        wait_until_up(self.daemon, self.remote, device, "rdsd");
        checks::ping_from(self.pinger, self.remote);
        self.end.wait_for_progress();
    }

    #[track_caller]
    pub fn stops(&self) {
        wait_until("the link to end", || {
            self.daemon.session(self.remote).expect("the session stays").state != SessionState::Up
        });
    }

    fn the_port_goes_down(&self) {
        sh("ip link set eth0 down");
        wait_until("the port to be down", || {
            self.daemon.status().devices[0].ports[0].state == "down"
        });
        self.stops();
        sh("ip link set eth0 up");
        self.resumes_on("rxe0");
        let log = self.daemon.log();
        assert!(log.contains("port 1 is down") && log.contains("port 1 is up"), "{log}");
        println!("the port went down and up");
    }

    fn the_hca_is_replaced(&self) {
        delete_hca("rxe0");
        self.stops();
        assert!(self.daemon.status().devices.is_empty());
        sh(ADD_FIRST_HCA);
        self.resumes_on("rxe0");
        println!("the HCA was removed and added");
    }

    fn the_address_moves(&self, local: IpAddr) {
        sh("rdma link add rxe1 type rxe netdev eth1");
        // The announcement tells the peer of the new hardware address, as in any failover.
        sh(&format!(
            "echo 1 >/proc/sys/net/ipv4/conf/eth1/arp_notify
             ip addr del {local}/24 dev cable
             ip addr flush dev eth1
             ip addr add {local}/24 dev eth1
             ip link set eth1 address $(cat /sys/class/net/eth1/address)"
        ));
        self.resumes_on("rxe1");
        let errors = self.daemon.counter("link_errors");
        delete_hca("rxe0");
        self.resumes_on("rxe1");
        assert_eq!(self.daemon.counter("link_errors"), errors, "the other HCA's link suffered");
        println!("the address moved to a second HCA");
    }
}

fn too_little_memlock(node: &Node, old: Daemon, local: IpAddr, remote: IpAddr) {
    if node.number() == 1 {
        drop(old);
        let launcher =
            ["prlimit", "--memlock=65536:8388608", "setpriv", "--bounding-set=-ipc_lock"];
        let daemon = Daemon::builder().through(&launcher).start();
        let names_the_cure = |text: &str| {
            text.contains("at least 524288 bytes are needed") && text.contains("LimitMEMLOCK")
        };
        assert!(names_the_cure(&daemon.log()), "{}", daemon.log());
        assert!(daemon.status().problems.iter().any(|text| names_the_cure(text)));

        let socket = daemon.stack().bind((local, 0).into());
        socket.send_to(&[], (remote, 0).into()).expect("sending a ping");
        let session = wait_for("the session to name the cause", || {
            daemon.session(remote).filter(|it| it.last_error.as_deref().is_some_and(names_the_cure))
        });
        assert_eq!(session.transport, Transport::Rdma);
        socket.assert_empty();

        sh(&format!("prlimit --pid {} --memlock=8388608", daemon.status().pid));
        socket.recv_from(&mut [0; 16]).expect("the pong, once the limit is raised");
        assert_eq!(daemon.status().problems, [""; 0]);
    }
    node.barrier("memlock checked");
}

fn an_hca_cannot_be_opened_at_first(node: &Node, local: IpAddr, remote: IpAddr) {
    let has_two = node.number() == 2;
    if has_two {
        sh("rdma link add rxe1 type rxe netdev eth1; chmod 0 /dev/infiniband/uverbs1");
    }
    // Even the file's owner needs the permission, once it has no capability.
    let daemon = Daemon::builder().through(&["setpriv", "--bounding-set=-all"]).start();
    node.barrier("started beside a faulty HCA");
    if has_two {
        let problems = daemon.status().problems;
        assert!(matches!(&problems[..], [it] if it.starts_with("rxe1: skipped")), "{problems:?}");
        checks::ping(&daemon.stack(), local, remote);
        sh("chmod 666 /dev/infiniband/uverbs1");
        wait_until_served(&daemon, node.second_ipv4(2), "rxe1");
        assert_eq!(daemon.status().problems, [""; 0]);
        delete_hca("rxe0");
    }
    node.barrier("the mended HCA is used");
}
