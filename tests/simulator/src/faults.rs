//! What can go wrong, and what each fault excuses according to `docs/guarantees.md`.

use rds_proto::wire::HEADER_BYTES;
use rds_proto::{Host, Transport};
use rdsd_base::{Limits, Policy};
use rdsd_fakes::host;
use rdsd_store::SessionKey;

use crate::clock::{MILLISECOND, Micros, SECOND};
use crate::keys::any_security;
use crate::oracle::{Excuses, Party};
use crate::scenario::{FLOATING_HOST, any_magnitude, any_multipath, modes, once_in, pick};
use crate::world::World;
use crate::{CableEnd, Multipath};

/// Something that is done to a simulation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// A daemon dies between two stores, a few stores from now.
    Crash,
    /// A daemon dies at once.
    Kill,
    /// A daemon gets SIGTERM, and another starts.
    Restart,
    /// A daemon gets SIGSTOP for a while.
    Pause,
    /// A daemon dies together with its descriptor store, and perhaps its host too.
    LoseStore,
    /// A connection breaks, and its two ends find out at different times.
    Cut,
    /// RDMA's connection manager reports a disconnect, ahead of what the queue pair has yet to show.
    Disconnect,
    /// Nothing reaches one end of a connection for a while.
    Freeze,
    /// A host is cut off from all others for a while.
    Isolate,
    /// A host's addresses lose their transport, or get it back.
    ToggleDevice,
    /// An operator resets the links to a peer.
    Reset,
    /// A reload sets low limits.
    LowerLimits,
    /// A reload takes a peer off the allow-list.
    Disallow,
    /// A reload restores the usual settings.
    Restore,
    /// A program, or the kernel's, stops reading for a while.
    StopReader,
    /// A program cancels what it has sent to a destination.
    Cancel,
    /// A program closes its socket, and opens another soon.
    Close,
    /// The floating address leaves its host, goes to another, or both.
    MoveAddress,
    /// A second daemon's links begin to appear under the address of the first host.
    ShareAddress,
    /// A program on one host writes zeros or garbage to the TCP port of another.
    Stray,
    /// A reload moves the addresses of one host, or of all, to the other transport.
    SwitchTransport,
    /// One of a host's rails loses its carrier, or gets it back.
    ToggleCarrier,
    /// One of a host's rails drops everything for a while, one way or both.
    SilenceRail,
    /// An operator drains one of a host's rails, or undoes that.
    ToggleDrain,
    /// A reload changes a host's `paths` and `tcp_fallback`.
    ChangePaths,
    /// A reload changes a host's keys and `security.mode`.
    Rekey,
    /// An operator gives up what is queued for a peer.
    Purge,
}

impl Fault {
    /// Every kind.
    pub const ALL: [Self; 27] = [
        Self::Crash,
        Self::Kill,
        Self::Restart,
        Self::Pause,
        Self::LoseStore,
        Self::Cut,
        Self::Disconnect,
        Self::Freeze,
        Self::Isolate,
        Self::ToggleDevice,
        Self::Reset,
        Self::LowerLimits,
        Self::Disallow,
        Self::Restore,
        Self::StopReader,
        Self::Cancel,
        Self::Close,
        Self::MoveAddress,
        Self::ShareAddress,
        Self::Stray,
        Self::SwitchTransport,
        Self::ToggleCarrier,
        Self::SilenceRail,
        Self::ToggleDrain,
        Self::ChangePaths,
        Self::Rekey,
        Self::Purge,
    ];

    /// Does it to some node or program of `world`. Says whether there was anything to do it to.
    pub(crate) fn inflict(self, world: &mut World) -> bool {
        let (index, program) =
            (world.rng.usize(..world.nodes.len()), world.rng.usize(..world.programs.len()));
        let (span, now) = (any_magnitude(&mut world.rng, 10 * SECOND), world.clock.now());
        let ((peer, port), rng) = (pick(&mut world.rng, &world.addresses), &mut world.rng);
        let node = &mut world.nodes[index];
        let open_ends = || node.ends.iter().filter(|end| !end.own().closed);
        let end: Option<CableEnd> = rng.choice(open_ends().collect::<Vec<_>>()).cloned();
        world.clock.trace(format_args!("{self:?} at node {index} or program {program}, {span} µs"));
        match (self, end) {
            (Self::Crash, _) if node.fatal_step.is_none() => {
                node.fatal_step = Some(any_magnitude(rng, 256));
            }
            (Self::Kill, _) if node.daemon.is_some() => node.kill(),
            (Self::Restart, _) if node.is_running() => node.restart(),
            (Self::Pause, _) if node.is_running() => node.resumes_at = now + span,
            // It excuses so much that little would be left to check if it were as common as the rest.
            (Self::LoseStore, _) if once_in(rng, 4) => lose_store(world, index, span),
            (Self::Cut, Some(end)) => end.cut(any_magnitude(rng, MILLISECOND), span),
            (Self::Disconnect, _) if node.is_running() => return node.report_disconnect(),
            (Self::Freeze, Some(end)) => end.freeze(span),
            (Self::Isolate, _) => world.isolate(index, span),
            (Self::ToggleDevice, _) if node.is_running() => {
                node.has_device = !once_in(rng, 3);
                node.announce_addresses();
            }
            (Self::Reset, _) if node.is_running() => {
                let instant = world.clock.instant();
                node.call(|daemon, _| {
                    daemon.engine.peers.reset(|key| key.remote.ip() == peer.ip(), instant)
                });
            }
            (Self::LowerLimits, _) if node.is_running() => {
                let mut bytes = || pick(rng, &[64 << 10, 256 << 10, 2 << 20]);
                let limits = Limits {
                    send_bytes: 2 * bytes(),
                    send_bytes_per_user: bytes(),
                    overflow_bytes: 2 * bytes(),
                    overflow_bytes_per_user: bytes(),
                    region_bytes_per_user: bytes(),
                    sessions: pick(rng, &[1, 2, 100]),
                    sockets: pick(rng, &[2, 100]),
                    handshakes: pick(rng, &[1, 100]),
                    ..Limits::default()
                };
                node.reload(Policy { limits, ..node.policy.clone() });
            }
            (Self::Disallow, _) if node.is_running() && peer != node.host => {
                disallow(world, index, peer);
            }
            (Self::Restore, _) if node.is_running() => node.reload(world.scenario.policy()),
            (Self::StopReader, _) => match &mut world.kernel {
                Some(kernel) if once_in(rng, 3) => kernel.congest(span),
                _ => world.programs[program].reader_resumes_at = now + span,
            },
            (Self::Cancel, _) if world.programs[program].is_bound() => {
                world.programs[program].cancels.push((peer, port));
            }
            (Self::Close, _) if world.programs[program].is_bound() => {
                world.close(program, span / 16)
            }
            (Self::MoveAddress, _) if !node.is_second_daemon && !node.is_paused() => {
                let to = (!once_in(rng, 4)).then_some(index);
                let from = world.owner(host(FLOATING_HOST));
                if from == to || from.is_some_and(|from| world.nodes[from].is_paused()) {
                    return false;
                }
                move_address(world, to, span);
            }
            (Self::ShareAddress, _) if !world.dialling.is_nat_open => {
                world.dialling.is_nat_open = true;
                world.oracle.news.may_have_restarts = true;
            }
            (Self::Stray, _) if !node.hosts.contains(&peer) => {
                let (local, remote) = (node.host.min(peer), node.host.max(peer));
                // Where no rdsd has spoken yet, it passes for a kernel.
                world.oracle.news.may_have_restarts = true;
                let mut bytes = vec![0; HEADER_BYTES];
                if once_in(rng, 3) {
                    bytes.resize(rng.usize(1..200), 0);
                    rng.fill(&mut bytes);
                }
                return world.stray(SessionKey { local, remote, tos: 0 }, bytes, span);
            }
            (Self::SwitchTransport, _) if !node.is_paused() => {
                let is_tcp = node.transport == Transport::Tcp;
                let transport = if is_tcp { Transport::Rdma } else { Transport::Tcp };
                let chosen = if once_in(rng, 3) { index..index + 1 } else { 0..world.nodes.len() };
                for node in world.nodes[chosen].iter_mut().filter(|node| !node.is_paused()) {
                    node.transport = transport;
                    node.announce_addresses();
                }
            }
            (Self::ToggleCarrier, _) if !node.is_paused() => {
                let rail = rng.usize(..2);
                let has_carrier = !node.carriers[rail] || once_in(rng, 2);
                world.set_carrier(index, rail, has_carrier);
            }
            (Self::SilenceRail, _) => {
                let (rail, both_ways) = (rng.usize(..2), rng.bool());
                world.silence_rail(index, rail, span, both_ways);
            }
            (Self::ToggleDrain, _) if node.is_running() => node.drain(rng.usize(..2), rng.bool()),
            (Self::ChangePaths, _) if !node.is_paused() => {
                node.multipath =
                    if once_in(rng, 4) { Multipath::default() } else { any_multipath(rng) };
                node.announce_addresses();
            }
            (Self::Rekey, _) if node.is_running() => {
                let security = any_security(rng, modes(world.kernel.is_some()));
                node.reload(Policy { security, ..node.policy.clone() });
            }
            (Self::Purge, _) if node.is_running() => purge(world, index, peer),
            _ => return false,
        }
        true
    }
}

pub(crate) fn lose_store(world: &mut World, index: usize, span: Micros) {
    let node = &mut world.nodes[index];
    let (party, lost) = (Party::Node(index), node.hosts.clone());
    // If the power has failed, its peers find out only later that their links are dead.
    let is_silent = world.rng.bool();
    if is_silent {
        node.cut_links(span);
    }
    node.lose_store();
    world.dialling.paths.note_lost_store(party);
    let oracle = &mut world.oracle;
    oracle.news.may_have_restarts = true;
    oracle.excuse(Excuses::DROPPED, |it| it.flow.sender == party || lost.contains(&it.flow.to.0));
    // A kernel does not heed the new incarnation, and sends again what was not acknowledged.
    oracle.allow_repeats(|it| it.flow.sender == Party::Kernel && lost.contains(&it.flow.to.0));
    for program in 0..world.programs.len() {
        if world.programs[program].node == index {
            world.close(program, span / 16);
        }
    }
}

pub(crate) fn purge(world: &mut World, index: usize, peer: Host) {
    let (way, node) = ((Party::Node(index), peer), &mut world.nodes[index]);
    world.oracle.excuse(Excuses::DROPPED, |it| (it.flow.sender, it.flow.to.0) == way);
    let peer = node.nat.inward(peer).ip();
    node.call(|daemon, _| daemon.engine.purge(peer));
}

fn disallow(world: &mut World, index: usize, peer: Host) {
    let node = &mut world.nodes[index];
    let others = world.addresses.iter().filter(|address| address.0 != peer);
    let allow_peers = others.map(|address| node.nat.inward(address.0).ip().into()).collect();
    node.reload(Policy { allow_peers, ..node.policy.clone() });
    let way = (Party::Node(index), peer);
    world.oracle.excuse(Excuses::DROPPED, |it| (it.flow.sender, it.flow.to.0) == way);
}

/// Takes the floating address from its host, whose peers find their links dead after `span`, and
/// gives it to the node `to`.
pub(crate) fn move_address(world: &mut World, to: Option<usize>, span: Micros) {
    let floating = host(FLOATING_HOST);
    world.oracle.news.may_have_restarts = true;
    if let Some(from) = world.owner(floating) {
        world.clock.trace(format_args!("{floating} leaves node {from}"));
        world.nodes[from].hosts.remove(&floating);
        world.nodes[from].announce_addresses();
        world.dialling.paths.note_departure(floating, span);
        world.oracle.excuse(Excuses::DROPPED, |it| it.flow.to.0 == floating);
    }
    let Some(to) = to else { return };
    world.clock.trace(format_args!("{floating} comes to node {to}"));
    world.nodes[to].hosts.insert(floating);
    world.nodes[to].announce_addresses();
    let way = (Party::Node(to), floating);
    world.oracle.allow_settling(|it| (it.flow.sender, it.flow.to.0) == way);
    let bound = world.programs.iter().filter(|it| it.node == to && it.is_bound());
    let bound: Vec<_> = bound.map(|it| it.address).collect();
    world
        .oracle
        .excuse(Excuses::ANY, |it| it.flow.to.0 == floating && !bound.contains(&it.flow.to));
}
