//! A queue pair as a [`Link`].

use std::sync::Arc;
use std::time::{Duration, Instant};

use rds_proto::counters::Counters;
use rds_proto::wire::Violation;
use rds_verbs::{CompletionError, QueuePair};
use rdsd_base::{Capabilities, FrameSink, Link, LinkError, LinkId, Outbox, Task};
use rdsd_queues::DataPath;
use rdsd_store::WorkerId;

use super::chunks::Frame;
use super::fault::RdmaFault;
use super::notifier::Channel;
use super::queues::{Receives, SendState, Sends};
use super::registrar::HcaRegistrar;
use super::teardown::{ClosingQueuePair, TeardownQueue};

/// A queue pair with the frames it has from the pools, from before it connects until it is dropped.
pub struct RdmaLink {
    pub id: LinkId,
    pub device: Arc<str>,
    pub registrar: Arc<HcaRegistrar>,
    pub worker: WorkerId,
    pub channel: Arc<Channel>,
    /// None only while it is being dropped.
    pub pair: Option<QueuePair>,
    pub sending: SendState,
    pub path: DataPath<Frame>,
    pub has_remote_access: bool,
    /// Set under `require`, until the engine has decided on that access.
    pub is_strangers: bool,
    /// Set once the link is established.
    pub teardown: Option<TeardownQueue>,
}

/// How long to wait for a queue pair in the error state to flush. An HCA takes microseconds.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(100);
const HAS_PAIR: &str = "a link has its queue pair until it is dropped";

impl RdmaLink {
    /// The queue pair.
    pub fn pair(&self) -> &QueuePair {
        self.pair.as_ref().expect(HAS_PAIR)
    }

    /// Finds the cause of a failed receive. Any failure of the queue pair flushes the receives, so
    /// after a flush the real cause may be among the completions of the send queue.
    fn diagnose(&mut self, error: CompletionError) -> LinkError {
        if error.is_too_long() {
            return Violation::LongFrame.into();
        }
        let sends = &mut Sends(&mut self.pair.as_mut().expect(HAS_PAIR).send, &mut self.sending);
        while matches!(self.path.reap(sends), Ok(1..)) {}
        let cause = self.sending.failure.filter(|_| error.is_flush());
        RdmaFault::Completion(cause.unwrap_or(error)).into()
    }
}

impl Link for RdmaLink {
    fn capabilities(&self) -> Capabilities {
        Capabilities::of_queue_pair(self.registrar.clone())
    }

    fn device(&self) -> Option<&str> {
        Some(&self.device)
    }

    fn worker(&self) -> Option<WorkerId> {
        Some(self.worker)
    }

    fn watch(&mut self, _: WorkerId, task: Task) -> Result<(), LinkError> {
        self.channel.tasks.lock().insert(self.id, task);
        Ok(())
    }

    fn unwatch(&mut self, _: WorkerId) {
        self.channel.tasks.lock().remove(&self.id);
    }

    fn receive(
        &mut self,
        sink: &mut dyn FrameSink,
        counters: &Counters,
        now: Instant,
    ) -> Result<bool, LinkError> {
        let QueuePair { send, receive, .. } = self.pair.as_mut().expect(HAS_PAIR);
        let (mut sends, mut receives) = (Sends(send, &mut self.sending), Receives(receive, None));
        let received = self.path.receive((&mut sends, &mut receives), sink, counters, now);
        match receives {
            Receives(_, Some(error)) => Err(self.diagnose(error)),
            _ => received,
        }
    }

    fn transmit(&mut self, outbox: &mut Outbox, counters: &Counters) -> Result<bool, LinkError> {
        let queue = &mut self.pair.as_mut().expect(HAS_PAIR).send;
        self.path.transmit(&mut Sends(queue, &mut self.sending), outbox, counters)
    }

    fn pending_bytes(&self) -> usize {
        self.path.pending_bytes()
    }

    fn set_remote_access(&mut self, is_allowed: bool) -> Result<(), LinkError> {
        self.is_strangers = false;
        self.path.hold_receives(false);
        if std::mem::replace(&mut self.has_remote_access, is_allowed) == is_allowed {
            return Ok(());
        }
        self.pair().set_remote_access(is_allowed).map_err(RdmaFault::of_call)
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
        let (pair, path) = (self.pair.as_mut().expect(HAS_PAIR), &mut self.path);
        if path.touches_client_memory() && self.sending.failure.is_none() {
            // This fails only if the device is gone, and that has stopped it too.
            let deadline = pair.fail().map(|()| Instant::now() + FLUSH_TIMEOUT);
            while path.reap(&mut Sends(&mut pair.send, &mut self.sending)).is_ok()
                && path.touches_client_memory()
                && deadline.as_ref().is_ok_and(|&deadline| Instant::now() < deadline)
            {
                std::thread::yield_now();
            }
        }
        if self.sending.failure.is_some() {
            path.end_loans();
        }
        self.sending.failure.is_some_and(CompletionError::is_remote_access)
    }

    fn arm(&mut self, backlogged: bool) -> Result<bool, LinkError> {
        // Every completion must wake us, not only solicited ones. Only the last fragment of a
        // message is solicited, and a long message would use up the receives before that could
        // arrive.
        self.pair().receive.arm(false).map_err(RdmaFault::of_call)?;
        if backlogged || self.path.awaits_completion() {
            self.pair().send.arm().map_err(RdmaFault::of_call)?;
        }
        Ok(true)
    }

    fn shrink(&mut self) -> bool {
        self.path.shrink()
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        self.unwatch(self.worker);
        let (pair, remains) = (self.pair.take(), self.path.take_remains());
        let closing =
            ClosingQueuePair { id: self.id, pair, remains, is_strangers: self.is_strangers };
        if let Some(teardown) = self.teardown.take() {
            teardown.send(closing);
        }
    }
}
