//! One end of an RDMA cable as the engine's [`Link`], with the daemon's own data path.

use std::sync::Arc;
use std::time::Instant;

use rds_proto::counters::Counters;
use rdsd_base::{Capabilities, FrameSink, Link, LinkError, Outbox, Task};
use rdsd_fakes::FakeHca;
use rdsd_queues::{DataPath, FirstFrames, Rdma, ReceiveQueue};
use rdsd_store::{Pool, WorkerId};

use crate::link::Observer;
use crate::queue_pair::{Frame, Receives, Sends};

/// A queue pair. Dropping it closes its end of the cable.
pub(crate) struct RdmaLink {
    observer: Observer,
    /// The one that was named when a peer's request was admitted.
    worker: Option<WorkerId>,
    hca: Arc<FakeHca>,
    sends: Sends,
    receives: Receives,
    path: DataPath<Frame>,
}

impl RdmaLink {
    pub fn new(
        observer: Observer,
        (hca, log): (Arc<FakeHca>, Arc<Pool>),
        first: FirstFrames<Frame>,
        settings: &Rdma,
        worker: Option<WorkerId>,
    ) -> Self {
        let end = &observer.end;
        end.own().hca = Some(hca.clone());
        end.own().rnr_timer_nanos = settings.rnr_timer.as_nanos() as u64;
        let depth = settings.send_depth_at((end.quality().bytes_per_micro * 8 / 1000) as u32);
        let sends = Sends::new(end.clone(), depth as usize, log);
        let mut receives = Receives::new(end.clone(), settings.receive_queue_depth as usize);
        let path = DataPath::new(first, &mut receives);
        receives.post().expect("posting never fails here");
        Self { observer, worker, hca, sends, receives, path }
    }

    fn note_held_blocks(&self) {
        self.observer.end.own().held_blocks = self.path.held_blocks().collect();
    }
}

impl Link for RdmaLink {
    fn capabilities(&self) -> Capabilities {
        Capabilities::of_queue_pair(self.hca.clone())
    }

    fn worker(&self) -> Option<WorkerId> {
        self.worker
    }

    fn watch(&mut self, worker: WorkerId, task: Task) -> Result<(), LinkError> {
        self.observer.end.own().watcher = Some((worker, task));
        Ok(())
    }

    fn unwatch(&mut self, _: WorkerId) {
        self.observer.end.close();
        self.path.take_remains().give_back(self.sends.take_frames(), self.receives.take_frames());
    }

    fn receive(
        &mut self,
        sink: &mut dyn FrameSink,
        counters: &Counters,
        now: Instant,
    ) -> Result<bool, LinkError> {
        let queues = (&mut self.sends, &mut self.receives);
        let arrived = self.path.receive(queues, &mut self.observer.around(sink), counters, now);
        // It may have reaped the send queue too.
        self.note_held_blocks();
        arrived
    }

    fn transmit(&mut self, outbox: &mut Outbox, counters: &Counters) -> Result<bool, LinkError> {
        let moved = self.path.transmit(&mut self.sends, outbox, counters);
        self.note_held_blocks();
        moved
    }

    fn pending_bytes(&self) -> usize {
        self.path.pending_bytes()
    }

    fn set_remote_access(&mut self, is_allowed: bool) -> Result<(), LinkError> {
        self.observer.end.own().hca = is_allowed.then(|| self.hca.clone());
        Ok(())
    }

    fn take_transferred(&mut self) -> usize {
        self.path.take_transferred()
    }

    fn progress_on_recalled_loan(&self) -> Option<u64> {
        self.path.progress_on_recalled_loan()
    }

    fn has_transfer_under_way(&self) -> bool {
        self.path.has_transfer_under_way()
    }

    fn stop_transfers(&mut self) -> bool {
        self.observer.end.stop_transfers();
        while matches!(self.path.reap(&mut self.sends), Ok(1..)) {}
        self.path.end_loans();
        let side = self.observer.end.own();
        side.refused && side.is_broken()
    }

    fn arm(&mut self, backlogged: bool) -> Result<bool, LinkError> {
        self.observer.end.arm();
        if backlogged || self.path.awaits_completion() {
            self.sends.arm();
        }
        Ok(true)
    }

    fn shrink(&mut self) -> bool {
        self.path.shrink()
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        self.unwatch(WorkerId(0));
    }
}
