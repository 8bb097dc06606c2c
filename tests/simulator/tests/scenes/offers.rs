//! When the HCA lets go of an offer, and how a transfer that it refuses ends.

use rds_proto::Transport;
use rds_proto::client::Status;
use rds_simulator::{
    Actor, Address, Cue, MILLISECOND, Micros, Multipath, PathsSetting, SECOND, Setting, Stage,
};

use crate::{SMALL_BUFFER, hosts, play, reach, start};

fn on_rdma(setting: Setting, scene: fn(&mut Stage)) {
    play(Setting { transport: Some(Transport::Rdma), ..setting }, scene);
}

fn offer_once(stage: &mut Stage) -> (Actor, Address) {
    let (owner, address) = start(stage, 0, 4000, SMALL_BUFFER);
    stage.cue(owner, Cue::OfferOnce, 1);
    stage.finish(owner, SECOND);
    assert_eq!(stage.node(0).registrations(), 1);
    (owner, address)
}

#[test]
fn before_its_owner_sees_a_daemons_message() {
    on_rdma(hosts(2), |stage| {
        let (owner, address) = offer_once(stage);
        let (mover, _) = start(stage, 1, 4000, SMALL_BUFFER);
        stage.cue(mover, Cue::SendAfterTransfer(address), 1);
        stage.run_until("it is lost", 10 * SECOND, |it| it.arrivals(mover, owner) == 1);
        assert_eq!(stage.node(0).registrations(), 0);
    });
}

#[test]
fn a_little_after_a_kernels_message_which_may_overtake_its_read() {
    on_rdma(Setting { kernel: Some(10), ..hosts(1) }, |stage| {
        let (owner, _) = offer_once(stage);
        stage.use_offer_from_kernel(owner);
        stage.run_for(5 * MILLISECOND);
        assert_eq!(stage.node(0).registrations(), 1);
        stage.run_until("it stays", 100 * MILLISECOND, |it| it.node(0).registrations() == 0);
    });
}

/// How a bad transfer ends if the peer's disconnect is reported and its refusal takes `delay` more.
fn status_after_a_disconnect(stage: &mut Stage, delay: Micros) -> Option<Status> {
    let owner = offer_once(stage);
    let (mover, _) = start(stage, 1, 4000, SMALL_BUFFER);
    reach(stage, mover, owner, 1);
    stage.freeze_links(1, 20 * MILLISECOND + delay);
    stage.cue(mover, Cue::TransferOutOfRange(owner.1), 1);
    stage.run_for(20 * MILLISECOND);
    stage.report_disconnect(1);
    stage.run_until("it never ends", 100 * MILLISECOND, |it| it.last_status(mover).is_some());
    reach(stage, mover, owner, 1);
    stage.last_status(mover)
}

#[test]
fn a_refusal_counts_though_the_disconnect_was_reported_first() {
    on_rdma(hosts(2), |stage| {
        assert_eq!(status_after_a_disconnect(stage, 5 * MILLISECOND), Some(Status::RemoteError));
    });
}

#[test]
fn a_transfer_with_no_answer_is_dropped_soon_after_a_disconnect() {
    on_rdma(hosts(2), |stage| {
        assert_eq!(status_after_a_disconnect(stage, SECOND), Some(Status::Dropped));
    });
}

#[test]
fn a_refusal_counts_though_the_peer_has_moved_to_a_standby_first() {
    let multipath = Multipath { paths: PathsSetting::InOrder, tcp_fallback: false };
    on_rdma(Setting { multipath, ..hosts(2) }, |stage| {
        let owner = offer_once(stage);
        let (mover, _) = start(stage, 1, 4000, SMALL_BUFFER);
        reach(stage, mover, owner, 1);
        stage.run_for(SECOND);
        stage.delay_refusals(1, 15 * MILLISECOND);
        stage.cue(mover, Cue::TransferOutOfRange(owner.1), 1);
        stage.run_until("it never ends", SECOND, |it| it.last_status(mover).is_some());
        assert_eq!(stage.last_status(mover), Some(Status::RemoteError));
        reach(stage, mover, owner, 1);
    });
}
