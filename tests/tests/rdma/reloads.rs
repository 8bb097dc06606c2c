//! Reloads that move both ends between RDMA and TCP, under checked traffic.

use std::time::Duration;

use rds_proto::Transport;
use rds_proto::admin::SessionState;
use rds_tests::traffic::{End, Plan, Sizes};
use rds_tests::{Daemon, Node, scale, wait_until};

use crate::support::{PATIENT, other};

const TYPES_OF_SERVICE: [u8; 3] = [0, 32, 64];

/// RDMA has a link for each type of service, and TCP has one for all.
pub fn change_the_transport(node: &Node) {
    let daemon = Daemon::builder().config(PATIENT).start();
    let (local, remote) = (node.ipv4(node.number()), node.ipv4(other(node)));
    let mut ends = TYPES_OF_SERVICE.map(|tos| {
        let plan = Plan::endless(1, Sizes::UpTo(8 << 10)).paced(Duration::from_millis(10));
        let plan = Plan { tos, ..plan }.on_ports_from(4000 + u16::from(tos));
        End::bind(&daemon.stack(), local, remote, plan)
    });
    node.barrier("bound for reloads");
    ends.iter_mut().for_each(End::start);

    let runs_on = |transport, types: &[u8]| {
        wait_until(&format!("links on {transport} for {types:?}"), || {
            ends.iter().for_each(|end| _ = end.totals());
            let sessions = daemon.status().sessions.into_iter();
            let up = sessions.filter(|it| it.state == SessionState::Up);
            up.map(|it| (it.transport, it.tos)).eq(types.iter().map(|&tos| (transport, tos)))
        });
        // More than can have been waiting at the sockets, which are read at once.
        (0..10).for_each(|_| ends.iter().for_each(End::wait_for_progress));
        node.barrier(&format!("traffic runs on {transport}"));
    };
    // Messages pile up while the two ends disagree.
    let reload = |first, tcp: &str| {
        for turn in [first, 3 - first] {
            if node.number() == turn {
                daemon.reload(&format!("tcp = [{tcp}]\n{PATIENT}"));
            }
            node.barrier("one end has reloaded");
        }
    };
    runs_on(Transport::Rdma, &TYPES_OF_SERVICE);
    for first in [1, 2].repeat(scale(1, 5)) {
        reload(first, "'eth0'");
        runs_on(Transport::Tcp, &[0]);
        reload(first, "");
        runs_on(Transport::Rdma, &TYPES_OF_SERVICE);
    }
    ends.iter_mut().for_each(|end| println!("across reloads: {}", end.finish()));
    assert_eq!(daemon.counter("restart_dropped"), 0, "{}", daemon.log());
    node.barrier("reloads checked");
}
