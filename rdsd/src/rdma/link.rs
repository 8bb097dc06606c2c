//! A queue pair as a [`Link`].

use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Registry, Token};
use rds_proto::Transport;
use rds_proto::counters::Counters;
use rds_proto::wire::{Header, Violation};
use rds_verbs::{CompletionError, QueuePair, SendQueue};

use super::notifier::Channel;
use super::receiver::{Fault, Receiver};
use super::registrar::Registrar;
use super::remains::{Farewell, Remains};
use super::sender::Sender;
use crate::link::{FrameSink, Link, LinkError, LinkId};
use crate::outbox::Outbox;

/// A queue pair with the frames it has from the pools, from before it connects until it is dropped.
pub struct RdmaLink {
    pub id: LinkId,
    pub device: Arc<str>,
    pub registrar: Arc<Registrar>,
    pub channel: Arc<Channel>,
    /// None only while it is being dropped.
    pub pair: Option<QueuePair>,
    pub sender: Sender,
    pub receiver: Receiver,
    /// Set once the link is established.
    pub farewell: Option<Farewell>,
}

/// How long a failed queue pair gets to show that it has stopped. An HCA takes microseconds.
const FLUSH_PATIENCE: Duration = Duration::from_millis(100);
const HAS_PAIR: &str = "a link has its queue pair until it is dropped";

impl RdmaLink {
    /// The queue pair.
    pub fn pair(&self) -> &QueuePair {
        self.pair.as_ref().expect(HAS_PAIR)
    }

    /// Receives are flushed whatever failed; the send queue may know the cause.
    fn diagnose(&mut self, error: CompletionError) -> LinkError {
        if error.is_too_long() {
            return Violation::LongFrame.into();
        }
        let queue = &mut self.pair.as_mut().expect(HAS_PAIR).send;
        while matches!(self.sender.reap(queue), Ok(1..)) {}
        LinkError::lost(self.sender.failure.filter(|_| error.is_flush()).unwrap_or(error))
    }
}

/// Reaps the send queue before each frame, since that may be the answer to a transfer's message.
struct TransfersFirst<'a> {
    sender: &'a mut Sender,
    queue: &'a mut SendQueue,
    sink: &'a mut dyn FrameSink,
}

impl FrameSink for TransfersFirst<'_> {
    fn frame(&mut self, header: &Header, payload: &[u8]) -> Result<ControlFlow<()>, Violation> {
        // A failure is remembered, and flushes the receives too.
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
    fn transport(&self) -> Transport {
        Transport::Rdma
    }

    fn device(&self) -> Option<&str> {
        Some(&self.device)
    }

    fn register(&mut self, _: &Registry, token: Token) -> io::Result<()> {
        self.channel.tokens.lock().insert(self.id, token);
        Ok(())
    }

    fn deregister(&mut self, _: &Registry) {
        self.channel.tokens.lock().remove(&self.id);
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
            Fault::Completion(error) => self.diagnose(error),
            Fault::Link(error) => error,
        })
    }

    fn transmit(&mut self, outbox: &mut Outbox, counters: &Counters) -> Result<bool, LinkError> {
        let queue = &mut self.pair.as_mut().expect(HAS_PAIR).send;
        self.sender.peers_grant = self.receiver.widening.peers_grant();
        self.sender.transmit(queue, outbox, &mut self.receiver.grant, counters)
    }

    fn registrar(&self) -> Option<&Arc<Registrar>> {
        Some(&self.registrar)
    }

    fn take_transferred(&mut self) -> usize {
        std::mem::take(&mut self.sender.transferred)
    }

    fn stop_transfers(&mut self) -> bool {
        let (pair, sender) = (self.pair.as_mut().expect(HAS_PAIR), &mut self.sender);
        if sender.transfers_under_way > 0 && sender.failure.is_none() {
            // This fails only if the device is gone, and that has stopped it too.
            let deadline = pair.fail().map(|()| Instant::now() + FLUSH_PATIENCE);
            while sender.reap(&mut pair.send).is_ok()
                && sender.transfers_under_way > 0
                && deadline.as_ref().is_ok_and(|&deadline| Instant::now() < deadline)
            {
                std::thread::yield_now();
            }
        }
        sender.failure.is_some_and(CompletionError::is_remote_access)
    }

    fn arm(&mut self, backlogged: bool) -> Result<(), LinkError> {
        // Not for solicited frames only: a long message would use up the receives before its
        // last fragment, the solicited one, could arrive.
        self.pair().receive.arm(false).map_err(LinkError::lost)?;
        if backlogged || self.sender.holds_much() {
            self.pair().send.arm().map_err(LinkError::lost)?;
        }
        Ok(())
    }

    fn shrink(&mut self) {
        self.sender.shrink();
        self.receiver.shrink();
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        self.sender.pool.give(self.sender.free.drain(..));
        let remains = Remains {
            id: self.id,
            pair: self.pair.take(),
            send_pool: self.sender.pool.clone(),
            receive_pools: self.receiver.pools.clone(),
            _blocks: std::mem::take(&mut self.sender.cutter.blocks),
        };
        if let Some(farewell) = self.farewell.take() {
            farewell.send(remains);
        }
    }
}
