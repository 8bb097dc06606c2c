//! A queue pair as a [`Link`].

use std::io;
use std::sync::Arc;

use mio::{Registry, Token};
use rds_proto::Transport;
use rds_proto::counters::Counters;
use rds_proto::wire::Violation;
use rds_verbs::{CompletionError, QueuePair};

use super::notifier::Channel;
use super::receiver::{Fault, Receiver};
use super::remains::{Farewell, Remains};
use super::sender::Sender;
use crate::link::{FrameSink, Link, LinkError, LinkId};
use crate::outbox::Outbox;

/// A queue pair with the frames it has from the pools, from before it connects until it is dropped.
pub struct RdmaLink {
    pub id: LinkId,
    pub device: Arc<str>,
    pub channel: Arc<Channel>,
    /// None only while it is being dropped.
    pub pair: Option<QueuePair>,
    pub sender: Sender,
    pub receiver: Receiver,
    /// Set once the link is established.
    pub farewell: Option<Farewell>,
}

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
        let cause = std::iter::repeat_with(|| self.sender.reap(queue))
            .find(|reaped| !matches!(reaped, Ok(1..)))
            .and_then(Result::err);
        LinkError::lost(cause.filter(|_| error.is_flush()).unwrap_or(error))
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
        let queue = &mut self.pair.as_mut().expect(HAS_PAIR).receive;
        self.receiver.receive(queue, sink, counters).map_err(|fault| match fault {
            Fault::Completion(error) => self.diagnose(error),
            Fault::Link(error) => error,
        })
    }

    fn transmit(&mut self, outbox: &mut Outbox, counters: &Counters) -> Result<bool, LinkError> {
        self.sender.transmit(&mut self.pair.as_mut().expect(HAS_PAIR).send, outbox, counters)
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
            receive_pool: self.receiver.pool.clone(),
            _blocks: std::mem::take(&mut self.sender.blocks),
        };
        if let Some(farewell) = self.farewell.take() {
            farewell.send(remains);
        }
    }
}
