//! A cluster in which a test says what happens, for promises that faults at random would excuse.
//!
//! The seed still chooses the transport, the cables, the threads and every step. The oracle and the
//! audits apply as in any other simulation.

use std::ops::Range;

use rds_proto::client::Status;
use rds_proto::{Host, Transport};
use rdsd_base::Policy;
use rdsd_fakes::host;
use rdsd_store::{SessionKey, Uid};

use crate::clock::{Micros, SECOND};
use crate::oracle::{Address, Excuses, Party};
use crate::program::{Cue, Heard, PeerOptions, Program};
use crate::scenario::{FLOATING_HOST, Scenario};
use crate::world::World;
use crate::{Fault, Multipath, Node, Quality};

/// The cluster of a [`Stage`].
#[derive(Clone, Default)]
pub struct Setting {
    /// How many hosts there are. They are numbered from 0, and [`Node::host`] is the address of each.
    pub nodes: u8,
    /// Whether the first has a private address, to which NAT forwards its public one.
    pub has_nat: bool,
    /// Whether one more, which comes last, is behind the public address of the first.
    pub has_second_daemon: bool,
    /// If set, each host also has the next address, the way to which takes this much longer.
    pub second_address_detour: Option<Micros>,
    /// The last byte of a kernel's address, if there is to be one.
    pub kernel: Option<u8>,
    /// The transport, if the seed is not to choose it.
    pub transport: Option<Transport>,
    /// The kernel's, if it is another.
    pub kernel_transport: Option<Transport>,
    /// Whether the kernel takes links on both.
    pub kernel_has_both: bool,
    /// The `paths` and `tcp_fallback` of every daemon.
    pub multipath: Multipath,
    /// The cables, if the seed is not to choose them.
    pub quality: Option<Quality>,
    /// The types of service that sockets choose from, if not 0.
    pub types_of_service: Option<&'static [u8]>,
    /// The policy of every daemon.
    pub policy: Policy,
}

/// Names a program on a [`Stage`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Actor(usize);

/// A simulation without faults or traffic of its own.
pub struct Stage(World);

impl Stage {
    /// Plays `scene` with each of `seeds`, and then checks that nothing is left behind. If `replay`
    /// names a seed, that is played alone and each event is printed.
    pub fn play(seeds: Range<u64>, replay: Option<u64>, setting: &Setting, scene: fn(&mut Self)) {
        for seed in replay.map_or(seeds, |seed| seed..seed + 1) {
            println!("seed {seed}");
            let mut stage = Self::new(seed, replay.is_some(), setting);
            scene(&mut stage);
            stage.0.clean_up();
        }
    }

    fn new(seed: u64, traces: bool, setting: &Setting) -> Self {
        let mut world = World::new(seed, traces, |rng| {
            let chosen = Scenario::quiet(rng);
            let transport = setting.transport.unwrap_or(chosen.transport);
            Scenario {
                nodes: setting.nodes,
                has_nat: setting.has_nat,
                kernel: setting.kernel,
                messages: 0,
                has_second_daemon: setting.has_second_daemon,
                second_address_detour: setting.second_address_detour,
                transport,
                kernel_transport: setting.kernel_transport.unwrap_or(transport),
                multipath: setting.multipath,
                quality: setting.quality.unwrap_or(chosen.quality),
                types_of_service: setting.types_of_service.unwrap_or(&[0]),
                timeouts: setting.policy.timeouts,
                security: setting.policy.security.clone(),
                ..chosen
            }
        });
        world.nodes.iter_mut().for_each(|node| node.reload(setting.policy.clone()));
        world.kernel.iter_mut().for_each(|it| it.has_both_transports = setting.kernel_has_both);
        Self(world)
    }

    /// One of the hosts.
    pub fn node(&self, node: usize) -> &Node {
        &self.0.nodes[node]
    }

    /// A number below `bound`, from the seed.
    pub fn random(&mut self, bound: u64) -> u64 {
        self.0.rng.u64(..bound)
    }

    /// Starts a program with buffers of `buffer_bytes`, and waits until it has bound `address`.
    pub fn start(&mut self, node: usize, address: Address, user: u32, buffer_bytes: u32) -> Actor {
        self.start_with(node, address, (user, buffer_bytes), PeerOptions::default())
    }

    /// The same, with these options.
    pub fn start_with(
        &mut self,
        node: usize,
        address: Address,
        (user, buffer_bytes): (u32, u32),
        options: PeerOptions,
    ) -> Actor {
        let mut program = Program::new(node, address, Uid(user));
        (program.buffer_bytes, program.options) = (Some(buffer_bytes), options);
        self.0.programs.push(program);
        self.0.addresses.push(address);
        let actor = Actor(self.0.programs.len() - 1);
        self.finish(actor, SECOND);
        actor
    }

    /// Has a program send `count` messages of `length` bytes, after those that it is to send already.
    pub fn send(&mut self, actor: Actor, to: Address, count: usize, length: usize) {
        if !self.0.addresses.contains(&to) {
            self.0.addresses.push(to);
        }
        self.cue(actor, Cue::Send(to, length), count);
    }

    /// Has a program do something `count` times, after what it is to do already.
    pub fn cue(&mut self, actor: Actor, cue: Cue, count: usize) {
        self.0.programs[actor.0].script.extend(std::iter::repeat_n(cue, count));
    }

    /// Runs until a program has done all that it is to do, and all that it has sent is settled.
    pub fn finish(&mut self, actor: Actor, patience: Micros) {
        let deadline = self.0.clock.now() + patience;
        while let Some(what) = self.0.programs[actor.0].unfinished() {
            assert!(self.0.has_time(deadline), "{actor:?} still waits for {what}");
            self.0.step();
        }
    }

    /// Has it send those before anything else runs. There must be room for them.
    pub fn send_at_once(&mut self, actor: Actor, to: Address, count: usize, length: usize) {
        self.send(actor, to, count, length);
        while !self.0.programs[actor.0].script.is_empty() {
            assert!(self.0.step_program(actor.0, true), "{actor:?} has no room to send");
        }
    }

    /// Has the kernel say that it has used a program's offer, and waits until the program has read that.
    pub fn use_offer_from_kernel(&mut self, actor: Actor) {
        let to = self.0.programs[actor.0].address;
        self.send_from_kernel(to, 8);
        let key = self.0.offers[&to].cookie.key();
        self.0.kernel.as_mut().expect("there is a kernel").name_key(to.0, key);
        self.run_until("it is lost", 10 * SECOND, |it| it.arrivals_from_kernel(actor) > 0);
    }

    /// Stops a program's reader, or lets it go on.
    pub fn set_reading(&mut self, actor: Actor, reads: bool) {
        self.0.programs[actor.0].reader_resumes_at = if reads { 0 } else { Micros::MAX };
    }

    /// Has a program close its socket for good.
    pub fn end(&mut self, actor: Actor) {
        self.0.programs[actor.0].is_wanted = false;
        self.0.close(actor.0, 0);
    }

    /// Takes [`FLOATING_HOST`] from the host that has it, if any does, and gives
    /// it to another if one is named.
    pub fn move_address(&mut self, to: Option<usize>) {
        let span = self.random(SECOND);
        crate::faults::move_address(&mut self.0, to, span);
    }

    /// Gives [`FLOATING_HOST`] to a host although one without a carrier still has it. What has been
    /// sent there so far may go to either.
    pub fn take_over_address(&mut self, node: usize) {
        self.0.nodes[node].hosts.insert(host(FLOATING_HOST));
        self.0.nodes[node].announce_addresses();
        self.0.oracle.excuse(Excuses::ANY, |it| it.flow.to.0 == host(FLOATING_HOST));
    }

    /// Gives one of a host's rails a carrier, or takes that away.
    pub fn set_carrier(&mut self, node: usize, rail: usize, has_carrier: bool) {
        self.0.set_carrier(node, rail, has_carrier);
    }

    /// Has one of a host's rails drop all that comes to it for `span`, and perhaps all that leaves too.
    pub fn silence_rail(&mut self, node: usize, rail: usize, span: Micros, both_ways: bool) {
        self.0.silence_rail(node, rail, span, both_ways);
    }

    /// Has the operator drain one of a host's rails, or undo that.
    pub fn drain(&mut self, node: usize, rail: usize, is_drained: bool) {
        self.0.nodes[node].drain(rail, is_drained);
    }

    /// Takes a host's HCA away, or gives it back. What is on its way to a kernel may be dropped.
    pub fn set_hca(&mut self, node: usize, has_hca: bool) {
        let World { nodes, oracle, kernel, .. } = &mut self.0;
        if !has_hca {
            let on_hca = nodes[node].ends.iter().filter(|end| end.transport() == Transport::Rdma);
            on_hca.for_each(|end| end.cut(0, 0));
            oracle.excuse(Excuses::DROPPED, |it| kernel.iter().any(|k| k.address == it.flow.to));
        }
        nodes[node].has_device = has_hca;
        nodes[node].announce_addresses();
    }

    /// Has the kernel send a message of `length` bytes.
    pub fn send_from_kernel(&mut self, to: Address, length: usize) {
        let (from, world) = (self.kernel_address(), &mut self.0);
        let destination = world.destination(Party::Kernel, from.0, to);
        let kernel = world.kernel.as_mut().expect("there is a kernel");
        kernel.quota += 1;
        kernel.send(destination, length, &mut world.oracle);
    }

    /// The address of the kernel's socket.
    pub fn kernel_address(&self) -> Address {
        self.0.kernel.as_ref().expect("there is a kernel").address
    }

    /// How many messages the kernel has read.
    pub fn reads_by_kernel(&self) -> usize {
        self.0.kernel.as_ref().map_or(0, |kernel| kernel.reads)
    }

    /// How many of the kernel's messages a program has read.
    pub fn arrivals_from_kernel(&self, reader: Actor) -> usize {
        self.0.programs[reader.0].reads_from.get(&self.kernel_address()).copied().unwrap_or(0)
    }

    /// Lets the daemon that shares an address reach the others.
    pub fn open_nat(&mut self) {
        self.0.dialling.is_nat_open = true;
    }

    /// Has something at `from` write `bytes` to the TCP port of `to`, and close after `span`.
    pub fn stray(&mut self, from: Host, to: Host, bytes: Vec<u8>, span: Micros) {
        let key = SessionKey { local: from, remote: to, tos: 0 };
        assert!(self.0.stray(key, bytes, span), "the connection was not accepted");
    }

    /// Cuts a host off for `span`.
    pub fn isolate(&mut self, node: usize, span: Micros) {
        self.0.isolate(node, span);
    }

    /// Tells a host's daemon that the peer has disconnected its latest queue pair.
    pub fn report_disconnect(&mut self, node: usize) {
        assert!(self.0.nodes[node].report_disconnect(), "it has no queue pair");
    }

    /// Has a host's present queue pairs take `span` to show that a transfer was refused.
    pub fn delay_refusals(&mut self, node: usize, span: Micros) {
        self.0.nodes[node].ends.iter().for_each(|end| end.own().refusal_delay = span);
    }

    /// Lets nothing pass on a host's links for `span`.
    pub fn freeze_links(&mut self, node: usize, span: Micros) {
        self.0.nodes[node].ends.iter().for_each(|end| end.freeze_both_ways(span));
    }

    /// Stops a host's daemon for `span`.
    pub fn pause(&mut self, node: usize, span: Micros) {
        self.0.nodes[node].resumes_at = self.0.clock.now() + span;
    }

    /// Keeps a host's conductor from running for `span`, while its workers go on.
    pub fn hold_up_conductor(&mut self, node: usize, span: Micros) {
        self.0.nodes[node].conductor_resumes_at = self.0.clock.now() + span;
    }

    /// Kills a host's daemon, whose peers find their links dead only after `span`.
    pub fn restart_unnoticed(&mut self, node: usize, span: Micros) {
        self.0.nodes[node].cut_links(span);
        self.0.nodes[node].kill();
    }

    /// Ends a host's daemon together with its descriptor store. Its programs open new sockets.
    pub fn lose_store(&mut self, node: usize) {
        let span = self.random(SECOND);
        crate::faults::lose_store(&mut self.0, node, span);
    }

    /// Has a reload move a host's addresses to `transport`.
    pub fn set_transport(&mut self, node: usize, transport: Transport) {
        self.0.nodes[node].transport = transport;
        self.0.nodes[node].announce_addresses();
    }

    /// Has a reload change a host's `paths` and `tcp_fallback`.
    pub fn set_multipath(&mut self, node: usize, multipath: Multipath) {
        self.0.nodes[node].multipath = multipath;
        self.0.nodes[node].announce_addresses();
    }

    /// Has a host's daemon reload its policy.
    pub fn reload(&mut self, node: usize, policy: Policy) {
        self.0.nodes[node].reload(policy);
    }

    /// Has the operator of a host give up what is queued for `peer`.
    pub fn purge(&mut self, node: usize, peer: Host) {
        crate::faults::purge(&mut self.0, node, peer);
    }

    /// Takes what a program that wants events has read since the last call.
    pub fn take_heard(&mut self, actor: Actor) -> Vec<Heard> {
        std::mem::take(&mut self.0.programs[actor.0].heard)
    }

    /// Has a program cancel what it has sent to an address.
    pub fn cancel(&mut self, actor: Actor, to: Address) {
        self.0.programs[actor.0].cancels.push(to);
    }

    /// Takes `steps` steps, with `faults` at random among them.
    pub fn suffer(&mut self, faults: &[Fault], steps: u64) {
        self.0.scenario.faults = faults.to_vec();
        (0..steps).for_each(|_| self.0.step_with_faults());
    }

    /// Undoes those faults and the setting's limits, and waits for all that is promised.
    pub fn calm(&mut self) {
        self.0.calm();
    }

    /// Lets `span` pass.
    pub fn run_for(&mut self, span: Micros) {
        let until = self.0.clock.now() + span;
        self.0.alarm_at = until;
        self.run_until("time stands still", Micros::MAX / 2, |it| it.0.clock.now() >= until);
    }

    /// Runs until `is_done`. Panics with `failure` if that takes longer than `patience`.
    pub fn run_until(&mut self, failure: &str, patience: Micros, is_done: impl Fn(&Self) -> bool) {
        let deadline = self.0.clock.now() + patience;
        while !is_done(self) {
            assert!(self.0.has_time(deadline), "{failure}");
            self.0.step();
        }
    }

    /// How many of a program's messages have been read by `reader`.
    pub fn arrivals(&self, sender: Actor, reader: Actor) -> usize {
        let [sender, reader] = [sender, reader].map(|actor| &self.0.programs[actor.0]);
        reader.reads_from.get(&sender.address).copied().unwrap_or(0)
    }

    /// The status in the last completion that a program has read.
    pub fn last_status(&self, actor: Actor) -> Option<Status> {
        self.0.programs[actor.0].last_status
    }

    /// How many messages a program has yet to send.
    pub fn unsent(&self, actor: Actor) -> usize {
        self.0.programs[actor.0].script.len()
    }

    /// Whether a program's host has `to` marked as congested.
    pub fn is_congested(&self, actor: Actor, to: Address) -> bool {
        self.0.programs[actor.0].is_congested(to)
    }

    /// Whether a limit makes a program's sends fail.
    pub fn is_throttled(&self, actor: Actor) -> bool {
        self.0.programs[actor.0].is_throttled()
    }

    /// The program's reader gives up on a lock that a stopped process holds.
    pub fn lock_reader_out(&mut self, actor: Actor) {
        self.0.programs[actor.0].lock_reader_out();
    }

    /// That process goes on, or is killed.
    pub fn end_stopped_reader(&mut self, actor: Actor, is_killed: bool) {
        self.0.programs[actor.0].end_stopped_reader(is_killed);
    }

    /// How many flushes have reported a loss.
    pub fn failed_flushes(&self) -> u64 {
        self.0.oracle.failed_flushes
    }

    /// How many times a host's daemons have written to the stored state.
    pub fn stores(&self, node: usize) -> u64 {
        self.0.nodes[node].steps
    }

    /// How many dials a host has begun.
    pub fn dials(&self, node: usize) -> u64 {
        self.dials_on(node, Transport::Tcp) + self.dials_on(node, Transport::Rdma)
    }

    /// How many of those were on `transport`.
    pub fn dials_on(&self, node: usize, transport: Transport) -> u64 {
        self.0.dialling.dials.get(&(Party::Node(node), transport)).copied().unwrap_or(0)
    }
}
