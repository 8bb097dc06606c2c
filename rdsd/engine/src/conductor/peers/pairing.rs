//! Which paths two lists of addresses make, and in what order. Both ends come to the same result.

use rds_proto::Transport;
use rds_proto::wire::{PathAddress, path_flag};
use rdsd_base::{Decision, Path};

/// How good a path is, apart from its health. Lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Standing {
    pub is_drained: bool,
    is_tcp: bool,
    preference: u16,
}

/// A path that a session may use.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub path: Path,
    pub standing: Standing,
    /// Why it cannot work just now, as far as our own address is concerned.
    pub own_outage: Option<Decision>,
    /// The same for the peer's, as the peer last said.
    pub peers_outage: Option<Decision>,
}

/// The paths between two lists, best first.
pub(super) fn candidates(own: &[PathAddress], peers: &[PathAddress]) -> Vec<Candidate> {
    let mut all = Vec::new();
    for (local, remote) in pairs(own, peers) {
        for (transport, flag) in
            [(Transport::Rdma, path_flag::RDMA), (Transport::Tcp, path_flag::TCP)]
        {
            let outage = |end: PathAddress, [down, no_hca]: [Decision; 2]| {
                let lacks_hca = transport == Transport::Rdma && end.has(path_flag::NO_HCA);
                end.has(path_flag::DOWN).then_some(down).or(lacks_hca.then_some(no_hca))
            };
            all.extend((local.has(flag) && remote.has(flag)).then(|| Candidate {
                path: Path { local: local.host, remote: remote.host, transport },
                standing: Standing {
                    is_drained: local.has(path_flag::DRAINED) || remote.has(path_flag::DRAINED),
                    is_tcp: transport == Transport::Tcp,
                    preference: u16::from(local.preference) + u16::from(remote.preference),
                },
                own_outage: outage(local, [Decision::InterfaceDown, Decision::NoHca]),
                peers_outage: outage(
                    remote,
                    [Decision::PeersInterfaceDown, Decision::PeerHasNoHca],
                ),
            }));
        }
    }
    all.sort_by_key(|&Candidate { path: Path { local, remote, .. }, standing, .. }| {
        (standing, local.min(remote), local.max(remote))
    });
    all
}

/// Joins the session's own addresses, then those that share a subnet, and then the rest in order.
fn pairs(own: &[PathAddress], peers: &[PathAddress]) -> Vec<(PathAddress, PathAddress)> {
    let (Some(&home), Some(&peers_home)) = (own.first(), peers.first()) else { return Vec::new() };
    let are_neighbours = |a: &PathAddress, b: &PathAddress| a.subnet() == b.subnet();
    // An address that both hosts have, such as that of a container bridge, leads nowhere.
    let unique = |list: &[PathAddress], other: &[PathAddress]| -> Vec<PathAddress> {
        let free = list.iter().skip(are_neighbours(&home, &peers_home).into());
        free.filter(|it| other.iter().all(|theirs| theirs.host != it.host)).copied().collect()
    };
    let (mut own, mut peers, mut pairs) =
        (unique(own, peers), unique(peers, own), vec![(home, peers_home)]);
    let mut join = |own: &mut Vec<_>, peers: &mut Vec<_>, fits: &dyn Fn(&_, &_) -> bool| {
        own.retain(|local| {
            let partner = peers.iter().position(|remote| fits(local, remote));
            pairs.extend(partner.map(|index| (*local, peers.remove(index))));
            partner.is_none()
        });
    };
    join(&mut own, &mut peers, &are_neighbours);
    own.retain(|it| *it != home);
    peers.retain(|it| *it != peers_home);
    join(&mut own, &mut peers, &|a, b| a.host.is_ipv4() == b.host.is_ipv4());
    // One host has more addresses on the subnet than the other.
    pairs.extend(
        own.iter().filter(|it| are_neighbours(it, &peers_home)).map(|&it| (it, peers_home)),
    );
    pairs.extend(peers.iter().filter(|it| are_neighbours(&home, it)).map(|&it| (home, it)));
    pairs
}

#[cfg(test)]
mod tests {
    use rds_proto::Host;

    use super::*;

    /// Each address is 198.18.`subnet`.`number`/24, and is preferred to those after it.
    fn list(addresses: &[(u8, u8)], flags: u8) -> Vec<PathAddress> {
        let address = |(&(subnet, number), preference)| {
            let host = Host::new([198, 18, subnet, number].into(), 0);
            PathAddress { host, prefix_bits: 24, preference, flags }
        };
        addresses.iter().zip(0..).map(address).collect()
    }

    /// The paths as their subnets and numbers, once the other end has been seen to agree.
    fn paths(own: &[PathAddress], peers: &[PathAddress]) -> Vec<String> {
        let ours: Vec<_> = candidates(own, peers).iter().map(|it| it.path).collect();
        let mirror =
            |Candidate { path, .. }| Path { local: path.remote, remote: path.local, ..path };
        assert_eq!(ours, Vec::from_iter(candidates(peers, own).into_iter().map(mirror)));
        ours.iter().map(|path| path.to_string().replace("198.18.", "")).collect()
    }

    #[test]
    fn addresses_are_joined_by_subnet_and_the_rest_in_order() {
        let joined = |own, peers| paths(&list(own, path_flag::TCP), &list(peers, path_flag::TCP));
        assert_eq!(
            joined(&[(0, 1), (1, 1), (2, 1)], &[(0, 2), (2, 2), (1, 2)]),
            ["0.1 -> 0.2 over tcp", "1.1 -> 1.2 over tcp", "2.1 -> 2.2 over tcp"]
        );
        assert_eq!(
            joined(&[(0, 1), (1, 1), (9, 9)], &[(4, 2), (9, 9), (5, 2)]),
            ["0.1 -> 4.2 over tcp", "1.1 -> 5.2 over tcp"]
        );
        assert_eq!(
            joined(&[(0, 1), (1, 1)], &[(1, 2), (0, 2)]),
            ["0.1 -> 1.2 over tcp", "0.1 -> 0.2 over tcp", "1.1 -> 1.2 over tcp"]
        );
        assert_eq!(
            joined(&[(0, 1), (0, 3), (1, 1)], &[(0, 2)]),
            ["0.1 -> 0.2 over tcp", "0.3 -> 0.2 over tcp"]
        );
    }

    #[test]
    fn rdma_goes_before_preference_and_a_drain_before_both() {
        let mut own = list(&[(0, 1), (1, 1)], path_flag::RDMA | path_flag::TCP);
        let peers = list(&[(0, 2), (1, 2)], path_flag::RDMA | path_flag::TCP);
        let [rdma_0, rdma_1, tcp_0, tcp_1] = [(0, "rdma"), (1, "rdma"), (0, "tcp"), (1, "tcp")]
            .map(|(subnet, transport)| format!("{subnet}.1 -> {subnet}.2 over {transport}"));
        assert_eq!(paths(&own, &peers), [&*rdma_0, &rdma_1, &tcp_0, &tcp_1]);
        own[0].flags |= path_flag::DRAINED;
        assert_eq!(paths(&own, &peers), [rdma_1, tcp_1, rdma_0, tcp_0]);
    }
}
