//! A queue pair as a [`Link`].

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rds_proto::counters::Counters;
use rds_proto::wire::{Header, Violation};
use rds_verbs::{CompletionError, QueuePair, SendQueue};
use rdsd_base::{Capabilities, FrameSink, Link, LinkError, LinkId, Outbox};
use rdsd_store::{SessionSlot, WorkerId};

use super::fault::RdmaFault;
use super::notifier::Channel;
use super::receiver::{ReceiveError, Receiver};
use super::registrar::HcaRegistrar;
use super::sender::Sender;
use super::teardown::{ClosingQueuePair, TeardownQueue};

/// A queue pair with the frames it has from the pools, from before it connects until it is dropped.
pub struct RdmaLink {
    pub id: LinkId,
    pub device: Arc<str>,
    pub registrar: Arc<HcaRegistrar>,
    pub channel: Arc<Channel>,
    /// None only while it is being dropped.
    pub pair: Option<QueuePair>,
    pub sender: Sender,
    pub receiver: Receiver,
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
        let queue = &mut self.pair.as_mut().expect(HAS_PAIR).send;
        while matches!(self.sender.reap(queue), Ok(1..)) {}
        RdmaFault::Completion(self.sender.failure.filter(|_| error.is_flush()).unwrap_or(error))
            .into()
    }
}

/// A sink that reaps the send queue before it passes on each frame. The frame may answer the
/// message that followed a READ or WRITE, and the client must hear that the transfer ended before
/// that.
struct TransfersFirst<'a> {
    sender: &'a mut Sender,
    queue: &'a mut SendQueue,
    sink: &'a mut dyn FrameSink,
}

impl FrameSink for TransfersFirst<'_> {
    fn frame(&mut self, header: &Header, payload: &[u8]) -> Result<ControlFlow<()>, Violation> {
        // An error can be ignored here: the sender remembers it, and it flushes the receives too.
        while self.sender.transfers_under_way > 0 && matches!(self.sender.reap(self.queue), Ok(1..))
        {
        }
        if self.sender.transferred > 0 {
            self.sink.transferred(std::mem::take(&mut self.sender.transferred));
        }
        self.sink.frame(header, payload)
    }
}

impl Link for RdmaLink {
    fn capabilities(&self) -> Capabilities {
        Capabilities::of_queue_pair(self.registrar.clone())
    }

    fn device(&self) -> Option<&str> {
        Some(&self.device)
    }

    fn watch(&mut self, _: WorkerId, session: SessionSlot) -> Result<(), LinkError> {
        self.channel.sessions.lock().insert(self.id, session);
        Ok(())
    }

    fn unwatch(&mut self, _: WorkerId) {
        self.channel.sessions.lock().remove(&self.id);
    }

    fn receive(
        &mut self,
        sink: &mut dyn FrameSink,
        counters: &Counters,
    ) -> Result<bool, LinkError> {
        let QueuePair { send, receive, .. } = self.pair.as_mut().expect(HAS_PAIR);
        let received = if self.sender.transfers_under_way == 0 {
            self.receiver.receive(receive, sink, counters)
        } else {
            let sink = &mut TransfersFirst { sender: &mut self.sender, queue: send, sink };
            self.receiver.receive(receive, sink, counters)
        };
        received.map_err(|fault| match fault {
            ReceiveError::Completion(error) => self.diagnose(error),
            ReceiveError::Link(error) => error,
        })
    }

    fn transmit(&mut self, outbox: &mut Outbox, counters: &Counters) -> Result<bool, LinkError> {
        let queue = &mut self.pair.as_mut().expect(HAS_PAIR).send;
        let peers_grant = self.receiver.widening.peers_grant();
        self.sender.transmit(queue, outbox, &mut self.receiver.grant, peers_grant, counters)
    }

    fn take_transferred(&mut self) -> usize {
        std::mem::take(&mut self.sender.transferred)
    }

    fn progress_on_recalled_loan(&self) -> Option<u64> {
        self.sender.progress_on_recalled_loan()
    }

    fn stop_transfers(&mut self) -> bool {
        let (pair, sender) = (self.pair.as_mut().expect(HAS_PAIR), &mut self.sender);
        if sender.touches_client_memory() && sender.failure.is_none() {
            // This fails only if the device is gone, and that has stopped it too.
            let deadline = pair.fail().map(|()| Instant::now() + FLUSH_TIMEOUT);
            while sender.reap(&mut pair.send).is_ok()
                && sender.touches_client_memory()
                && deadline.as_ref().is_ok_and(|&deadline| Instant::now() < deadline)
            {
                std::thread::yield_now();
            }
        }
        // After one failed completion, the queue pair sends nothing more.
        if sender.failure.is_some() {
            sender.fragmenter.loans.clear();
        }
        sender.failure.is_some_and(CompletionError::is_remote_access)
    }

    fn arm(&mut self, backlogged: bool) -> Result<bool, LinkError> {
        // Every completion must wake us, not only solicited ones. Only the last fragment of a
        // message is solicited, and a long message would use up the receives before that could
        // arrive.
        self.pair().receive.arm(false).map_err(RdmaFault::of_call)?;
        if backlogged || self.sender.awaits_completion() {
            self.pair().send.arm().map_err(RdmaFault::of_call)?;
        }
        Ok(true)
    }

    fn shrink(&mut self) {
        self.sender.shrink();
        self.receiver.shrink();
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        self.sender.pool.give(self.sender.free.drain(..));
        let closing = ClosingQueuePair {
            id: self.id,
            pair: self.pair.take(),
            send_pool: self.sender.pool.clone(),
            receive_pools: self.receiver.pools.clone(),
            _blocks: std::mem::take(&mut self.sender.fragmenter.blocks),
            _loans: std::mem::take(&mut self.sender.fragmenter.loans),
        };
        if let Some(teardown) = self.teardown.take() {
            teardown.send(closing);
        }
    }
}
