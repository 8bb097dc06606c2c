//! What can go wrong with the first rail of a guest.

use rds_tests::{Node, sh};

use super::FAULTY;
use crate::support::{ADD_FIRST_HCA, BRIDGE, delete_hca};

/// For [`drop_incoming`]. ARP still passes, as when a switch further on has failed.
pub const FIRST_RAIL: &str = "iifname { eth0, cable }";
pub const ROCE: &str = "udp dport 4791";
/// The opcodes of WRITEs and of READ requests.
pub const TRANSFERS: &str = "iifname { eth0, cable } udp dport 4791 @th,64,8 6-12";

/// The interface that has a guest's first address.
pub fn first_interface(node: &Node) -> &'static str {
    if node.number() == FAULTY { "cable" } else { "eth0" }
}

/// Gives a guest its HCAs, and a place for rules that drop packets.
pub fn prepare(node: &Node) {
    inflict(node, BRIDGE);
    sh(&format!(
        "modprobe -a crc32_generic rdma_rxe rdma_ucm
         rdma link add rxe0 type rxe netdev {}
         rdma link add rxe1 type rxe netdev eth1",
        first_interface(node)
    ));
    sh(
        "nft 'add table inet lossy; add chain inet lossy in { type filter hook input priority 0; }'",
    );
}

/// Silently drops the packets that an nftables expression matches.
pub fn drop_incoming(packets: &str) {
    sh(&format!("nft 'add rule inet lossy in {packets} drop'"));
}

pub fn stop_dropping() {
    sh("nft flush chain inet lossy in");
}

/// Runs shell commands in the faulty guest, and does nothing in the other.
pub fn inflict(node: &Node, script: &str) {
    if node.number() == FAULTY {
        sh(script);
    }
}

pub fn remove_hca(node: &Node) {
    if node.number() == FAULTY {
        delete_hca("rxe0");
    }
}

pub fn add_hca(node: &Node) {
    inflict(node, ADD_FIRST_HCA);
}
