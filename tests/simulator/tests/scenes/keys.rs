//! Clusters with keys: every step of a roll-out and of a rotation, and those who have none.

use rds_proto::Transport;
use rds_proto::admin::LinkSecurity::{self, Authenticated, Encrypted};
use rds_proto::admin::SecurityMode::{self, Off, Prefer, Require};
use rds_proto::wire::{HEADER_BYTES, KeyTrouble};
use rds_simulator::{
    Fault, MILLISECOND, Multipath, PathsSetting, SECOND, Setting, Stage, security,
};
use rdsd_base::{Limits, Policy, Security};
use rdsd_fakes::host;

use crate::{SMALL_BUFFER, USER, count, hosts, limited, play, reach, start};

fn policy(mode: SecurityMode, keys: &[usize]) -> Policy {
    Policy { security: security(mode, keys), ..Policy::default() }
}

fn members(nodes: u8) -> Setting {
    Setting { policy: policy(Require, &[0]), ..hosts(nodes) }
}

fn security_at(stage: &Stage, node: usize) -> LinkSecurity {
    stage.node(node).status().sessions[0].security
}

/// Takes two hosts through each step in turn, while messages are on their way.
fn roll_out_and_rotate(stage: &mut Stage) {
    let [low, high] = [0, 1].map(|node| start(stage, node, 4000, SMALL_BUFFER));
    let steps: [(_, &[_], _); 6] = [
        (Prefer, &[0], Encrypted),
        (Require, &[0], Encrypted),
        (Require, &[1, 0], Encrypted),
        (Require, &[1], Encrypted),
        (Prefer, &[1], Encrypted),
        (Off, &[], LinkSecurity::None),
    ];
    reach(stage, low.0, high, 1);
    for (mode, keys, expected) in steps {
        let first = stage.random(2) as usize;
        for node in [first, 1 - first] {
            stage.send(high.0, low.1, 50, 3000);
            let (goal, pause) = (stage.arrivals(high.0, low.0) + 50, stage.random(MILLISECOND));
            stage.run_for(pause);
            stage.reload(node, policy(mode, keys));
            reach(stage, low.0, high, 10);
            stage.run_until("messages wait", 2 * SECOND, |it| it.arrivals(high.0, low.0) == goal);
        }
        stage.run_for(SECOND);
        for node in [0, 1] {
            let status = stage.node(node).status();
            let session = &status.sessions[0];
            assert_eq!(session.security, expected, "{mode} {keys:?}");
            assert!(session.key_id.iter().all(|id| status.key_ids.contains(id)), "{status:?}");
            assert_eq!(status.problems, [""; 0]);
        }
    }
    assert_eq!([0, 1].map(|node| count(stage, node, "restart_dropped")), [0; 2]);
}

#[test]
fn every_step_of_a_roll_out_and_a_rotation_leaves_a_link() {
    play(hosts(2), roll_out_and_rotate);
    play(
        Setting { has_nat: true, transport: Some(Transport::Tcp), ..hosts(2) },
        roll_out_and_rotate,
    );
    let multipath = Multipath { paths: PathsSetting::InOrder, tcp_fallback: true };
    play(Setting { multipath, ..hosts(2) }, roll_out_and_rotate);
}

#[test]
fn a_new_key_and_a_stricter_mode_disturb_no_encrypted_link() {
    play(Setting { policy: policy(Prefer, &[0]), ..hosts(2) }, |stage| {
        let [low, high] = [0, 1].map(|node| start(stage, node, 4000, SMALL_BUFFER));
        reach(stage, high.0, low, 1);
        [0, 1].into_iter().for_each(|node| stage.reload(node, policy(Require, &[1, 0])));
        reach(stage, low.0, high, 10);
        assert_eq!([0, 1].map(|node| count(stage, node, "links_established")), [1; 2]);
    });
}

#[test]
fn rdma_sends_in_the_clear_only_while_both_ends_ask_for_that() {
    play(Setting { transport: Some(Transport::Rdma), ..members(2) }, |stage| {
        let [low, high] = [0, 1].map(|node| start(stage, node, 4000, SMALL_BUFFER));
        for (node, is_clear, expected) in
            [(0, true, Encrypted), (1, true, Authenticated), (0, false, Encrypted)]
        {
            let security =
                Security { rdma_authenticates_only: is_clear, ..security(Require, &[0]) };
            stage.reload(node, Policy { security, ..Policy::default() });
            stage.run_for(100 * MILLISECOND);
            reach(stage, low.0, high, 10);
            stage.run_for(10 * MILLISECOND);
            assert_eq!([0, 1].map(|node| security_at(stage, node)), [expected; 2]);
        }
    });
}

#[test]
fn a_daemon_without_the_key_gets_no_session_and_both_ends_say_why() {
    play(members(2), |stage| {
        let (outsider, case) = (stage.random(2) as usize, stage.random(3) as usize);
        let unusable = Security { trouble: Some(KeyTrouble::Exposed), ..security(Require, &[]) };
        let (security, at_outsider, at_member) = [
            (
                security(Off, &[]),
                "the peer requires a cluster key",
                "the peer offers no cluster key",
            ),
            (security(Require, &[2]), "wrong cluster key", "wrong cluster key"),
            (unusable, "this daemon has no cluster key", "its key file is readable"),
        ][case]
            .clone();
        stage.reload(outsider, Policy { security, ..Policy::default() });
        let [sender, reader] =
            [outsider, 1 - outsider].map(|it| start(stage, it, 4000, SMALL_BUFFER));
        let steps = stage.stores(1 - outsider);
        stage.send(sender.0, reader.1, 1, 100);
        stage.run_for(10 * SECOND);
        assert_eq!(stage.arrivals(sender.0, reader.0), 0);
        assert_eq!(stage.stores(1 - outsider), steps, "the stored state has changed");
        for (node, words) in [(outsider, at_outsider), (1 - outsider, at_member)] {
            let problems = stage.node(node).status().problems;
            assert!(problems.iter().any(|it| it.contains(words)), "{node}: {problems:?}");
        }
        stage.reload(outsider, policy(Require, &[0]));
        stage.run_until("it is lost", 3 * SECOND, |it| it.arrivals(sender.0, reader.0) == 1);
    });
}

#[test]
fn strangers_at_a_members_address_and_at_others_cannot_keep_it_out() {
    let setting = Setting { transport: Some(Transport::Tcp), ..members(2) };
    play(limited(Limits { handshakes: 4, ..Limits::default() }, setting), |stage| {
        let [low, high] = [0, 1].map(|node| start(stage, node, 4000, SMALL_BUFFER));
        let (sender, reader) = if stage.random(2) == 0 { (low, high) } else { (high, low) };
        for round in 0..200 {
            let from = if round % 4 == 0 { low.1.0 } else { host(round as u8 % 40 + 1) };
            let bytes = vec![0; stage.random(2 * HEADER_BYTES as u64) as usize];
            stage.stray(from, high.1.0, bytes, 10 * SECOND);
            stage.run_for(10 * MILLISECOND);
            if round == 20 {
                stage.send(sender.0, reader.1, 1, 100);
            }
        }
        assert_eq!(stage.arrivals(sender.0, reader.0), 1);
        assert_eq!(stage.node(1).status().sessions.len(), 1);
        assert_eq!(count(stage, 1, "links_established"), 1);
    });
}

#[test]
fn prefer_still_talks_to_a_kernel() {
    for kernel in [10, 90] {
        play(Setting { kernel: Some(kernel), policy: policy(Prefer, &[0]), ..hosts(1) }, |stage| {
            let (actor, address) = start(stage, 0, 4000, SMALL_BUFFER);
            stage.send(actor, stage.kernel_address(), 10, 100);
            stage.send_from_kernel(address, 100);
            stage.run_until("messages are held up", 3 * SECOND, |it| {
                (it.reads_by_kernel(), it.arrivals_from_kernel(actor)) == (10, 1)
            });
            assert_eq!(security_at(stage, 0), LinkSecurity::None);
        });
    }
}

#[test]
fn a_kernels_old_link_is_not_let_in_after_its_new_one() {
    let setting = Setting { policy: policy(Prefer, &[0]), kernel: Some(10), ..hosts(1) };
    play(setting, |stage| {
        let (reader, to) = start(stage, 0, 4000, SMALL_BUFFER);
        for _ in 0..100 {
            stage.send_from_kernel(to, 100);
            stage.suffer(&[Fault::Freeze, Fault::Reset, Fault::Reset], 200);
        }
        let has_all = |it: &Stage| it.arrivals_from_kernel(reader) == 100;
        stage.run_until("messages are held up", 60 * SECOND, has_all);
        stage.run_for(20 * SECOND);
    });
}

/// A kernel that is asked for a second queue pair gives up the one that it has.
#[test]
fn a_kernel_is_not_dialled_while_its_queue_pair_waits_for_a_first_frame() {
    const ONE_WAY: u64 = 20 * MILLISECOND;
    let setting = Setting {
        policy: policy(Prefer, &[0]),
        kernel: Some(10),
        transport: Some(Transport::Rdma),
        second_address_detour: Some(ONE_WAY),
        ..hosts(1)
    };
    play(setting, |stage| {
        let to = (host(51), 4000);
        let reader = stage.start(0, to, USER, SMALL_BUFFER);
        stage.send_from_kernel(to, 100_000);
        stage.run_for(ONE_WAY * 3 / 2);
        // This has every session without a link dialled.
        stage.reload(0, policy(Prefer, &[0]));
        stage.run_until("it is held up", 3 * SECOND, |it| it.arrivals_from_kernel(reader) == 1);
        stage.run_for(SECOND);
        assert_eq!((stage.dials(0), count(stage, 0, "links_established")), (0, 1));
    });
}
