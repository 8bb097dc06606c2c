//! The hosts and programs with which a scenario begins.

use fastrand::Rng;
use rdsd_fakes::host;
use rdsd_store::Uid;

use crate::dialling::Dialling;
use crate::program::Program;
use crate::scenario::{FLOATING_HOST, Scenario, pick};
use crate::{Clock, Node};

/// The addresses behind NAT. They sort as the public one does, since on TCP the lower end dials.
const PRIVATE_HOSTS: [u8; 2] = [48, 49];

/// Node `n` has the address 50 + 10 `n`, and its second is the next.
pub fn start_nodes(
    scenario: &Scenario,
    dialling: &mut Dialling,
    clock: &Clock,
    rng: &mut Rng,
) -> Vec<Node> {
    let mut seeds = rng.fork();
    let mut start =
        |host| Node::new(host, scenario.transport, scenario.policy(), clock, seeds.fork());
    let mut nodes = Vec::new();
    for number in (0..scenario.nodes).map(|n| 50 + 10 * n) {
        let mut node = start(host(number));
        node.multipath = scenario.multipath;
        if let Some(detour) = scenario.second_address_detour {
            node.hosts.insert(host(number + 1));
            dialling.detours.insert(host(number + 1), detour);
        }
        if scenario.has_floating_address && nodes.is_empty() {
            node.hosts.insert(host(FLOATING_HOST));
        }
        nodes.push(node);
    }
    if scenario.has_nat {
        nodes[0].nat.private = host(PRIVATE_HOSTS[0]);
    }
    if scenario.has_second_daemon {
        let mut node = start(nodes[0].host);
        node.is_second_daemon = true;
        // It may even know itself by the same address as the first does.
        node.nat.private = pick(rng, &[host(PRIVATE_HOSTS[1]), nodes[0].nat.private]);
        nodes.push(node);
    }
    nodes.iter_mut().for_each(Node::announce_addresses);
    nodes
}

pub fn place_programs(scenario: &Scenario, nodes: &[Node], rng: &mut Rng) -> Vec<Program> {
    let (floating, mut programs) = (host(FLOATING_HOST), Vec::new());
    for (index, node) in nodes.iter().enumerate() {
        let hosts = node.hosts.iter().filter(|&&host| host != floating).cycle();
        for (number, &host) in (0..scenario.programs_per_node).zip(hosts) {
            let user = Uid(1000 + u32::from(number % 2));
            programs.push(Program::new(index, (host, 4000 + number), user));
        }
        if scenario.has_floating_address && !node.is_second_daemon {
            let port = pick(rng, &[4100, 4100, 4100, 4101]);
            programs.push(Program::new(index, (floating, port), Uid(1000)));
        }
    }
    programs
}
