//! What can go wrong, and what each fault excuses according to `docs/guarantees.md`.

use rds_proto::Host;
use rdsd_base::{Limits, Policy};

use crate::CableEnd;
use crate::clock::{MILLISECOND, Micros, SECOND};
use crate::scenario::{any_magnitude, once_in, pick};
use crate::world::World;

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
    /// Nothing reaches one end of a connection for a while.
    Freeze,
    /// A host is cut off from all others for a while.
    Isolate,
    /// A host's address loses its transport, or gets it back.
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
}

impl Fault {
    /// Every kind.
    pub const ALL: [Self; 16] = [
        Self::Crash,
        Self::Kill,
        Self::Restart,
        Self::Pause,
        Self::LoseStore,
        Self::Cut,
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
        world
            .clock
            .trace(format_args!("{self:?} at {} (or program {program}), {span} µs", node.host));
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
            (Self::Freeze, Some(end)) => end.freeze(span),
            (Self::Isolate, _) => {
                world.dialling.isolated_until.insert(node.host, now + span);
                open_ends().for_each(|end| end.freeze_both_ways(span));
            }
            (Self::ToggleDevice, _) if node.is_running() => node.set_has_address(!once_in(rng, 3)),
            (Self::Reset, _) if node.is_running() => {
                let instant = world.clock.instant();
                node.call(|daemon, _| daemon.engine.peers.reset(peer.ip(), instant));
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
            _ => return false,
        }
        true
    }
}

fn lose_store(world: &mut World, index: usize, span: Micros) {
    let node = &mut world.nodes[index];
    let lost = node.host;
    // If the power has failed, its peers find out only later that their links are dead.
    let is_silent = world.rng.bool();
    if is_silent {
        node.ends.iter().filter(|end| !end.own().closed).for_each(|end| end.cut(0, span));
    }
    node.lose_store();
    world.dialling.note_lost_store(lost);
    world.oracle.excuse(|message| message.flow.from.0 == lost || message.flow.to.0 == lost);
    // A kernel does not heed the new incarnation, and sends again what was not acknowledged.
    let kernel = world.kernel.as_ref().map(|kernel| kernel.address);
    world.oracle.allow_repeats(|it| Some(it.flow.from) == kernel && it.flow.to.0 == lost);
    for program in 0..world.programs.len() {
        if world.programs[program].node == index {
            world.close(program, span / 16);
        }
    }
}

fn disallow(world: &mut World, index: usize, peer: Host) {
    let node = &mut world.nodes[index];
    let others = world.addresses.iter().filter(|address| address.0 != peer);
    let allow_peers = others.map(|address| address.0.ip().into()).collect();
    node.reload(Policy { allow_peers, ..node.policy.clone() });
    world.oracle.excuse(|message| message.flow.from.0 == node.host && message.flow.to.0 == peer);
}
