//! The two queues of a queue pair, in the terms of the data path.

use std::sync::Arc;

use rds_proto::client;
use rds_verbs::{CompletionError, Direction, Gather, MemoryRegion, Segment, Transfer, Work};
use rdsd_base::{LinkError, Part, WorkRequest};
use rdsd_queues::{ReceiveQueue, Retired, SendFlags, SendQueue};

use super::chunks::Frame;
use super::fault::RdmaFault;
use super::registrar::LocalMemory;

const _: () = assert!(rds_verbs::POLL_BATCH == rdsd_queues::POLL_BATCH);

/// Keeps the first completion that failed, since later ones only say that they were flushed.
fn note(failure: &mut Option<CompletionError>, error: CompletionError) -> LinkError {
    failure.get_or_insert(error);
    RdmaFault::Completion(error).into()
}

/// A receive queue, and the first of its completions that failed.
pub struct Receives<'a>(pub &'a mut rds_verbs::ReceiveQueue, pub Option<CompletionError>);

impl ReceiveQueue<Frame> for Receives<'_> {
    fn depth(&self) -> usize {
        self.0.depth()
    }

    fn held(&self) -> usize {
        self.0.held()
    }

    fn unposted(&self) -> usize {
        self.0.unposted()
    }

    fn next_number(&self) -> u64 {
        self.0.next_number()
    }

    fn push(&mut self, Frame(buffer): Frame) {
        assert!(self.0.push(buffer).is_ok(), "the receive queue is full");
    }

    fn post(&mut self) -> Result<usize, LinkError> {
        self.0.post().map_err(RdmaFault::of_call)
    }

    fn poll(&mut self) -> Result<usize, LinkError> {
        self.0.poll().map_err(|error| note(&mut self.1, error))
    }

    fn front(&self) -> Option<(&[u8], usize)> {
        self.0.front().map(|(buffer, length)| (&**buffer, length))
    }

    fn pop(&mut self) -> Option<Frame> {
        self.0.pop().map(Frame)
    }
}

/// What a link keeps beside its send queue.
pub struct SendState {
    /// The registered part of the log pool.
    log: Option<Arc<MemoryRegion>>,
    segments: usize,
    /// What the next SEND gathers.
    gathers: Vec<Gather>,
    /// The first completion that failed.
    pub failure: Option<CompletionError>,
}

impl SendState {
    pub fn new(log: Option<Arc<MemoryRegion>>, segments: usize) -> Self {
        Self { log, segments, gathers: Vec::new(), failure: None }
    }

    /// The first `bytes` of a part, if they are registered.
    fn segment(&self, part: &Part<'_>, bytes: usize) -> Option<Segment> {
        let (region, start): (&MemoryRegion, _) = match part {
            Part::Staged(_) => return None,
            Part::Logged(block, range) => {
                (self.log.as_ref()?, block.registrable_offset()? + range.start)
            }
            Part::Lent(loan, range) => {
                (loan.key()?.downcast_ref::<LocalMemory>()?.region(), range.start)
            }
        };
        region.segment(start..start + bytes)
    }
}

/// A send queue.
pub struct Sends<'a>(pub &'a mut rds_verbs::SendQueue, pub &'a mut SendState);

impl Sends<'_> {
    fn push(&mut self, work: Work, flags: SendFlags, number: u64) -> Result<bool, LinkError> {
        let SendFlags { signalled, solicited, fence } = flags;
        let flags = rds_verbs::SendFlags { signalled, solicited, fence };
        let pushed = self.0.push(work, &self.1.gathers, flags, number);
        self.1.gathers.clear();
        Ok(pushed.map_err(|_| RdmaFault::SendQueueOverflow)?.inline)
    }
}

impl SendQueue<Frame> for Sends<'_> {
    fn depth(&self) -> usize {
        self.0.depth()
    }

    fn room(&self) -> usize {
        self.0.room()
    }

    fn segments(&self) -> usize {
        self.1.segments
    }

    fn can_gather(&self, part: &Part<'_>) -> bool {
        self.1.segment(part, part.view().len()).is_some()
    }

    fn gather(&mut self, part: &Part<'_>, bytes: usize, after_bytes: usize) {
        let segment = self.1.segment(part, bytes).expect("it can be gathered");
        self.1.gathers.push(Gather { after_bytes: after_bytes as u32, segment });
    }

    fn push_send(
        &mut self,
        Frame(buffer): Frame,
        bytes: usize,
        flags: SendFlags,
        number: u64,
    ) -> Result<bool, LinkError> {
        self.push(Work::Send { buffer, length: bytes as u32 }, flags, number)
    }

    fn push_transfer(
        &mut self,
        request: WorkRequest,
        flags: SendFlags,
        number: u64,
    ) -> Result<(), LinkError> {
        let WorkRequest { direction, local, range, remote_key, remote_address } = request;
        let direction = match direction {
            client::Direction::Read => Direction::Read,
            client::Direction::Write => Direction::Write,
        };
        let transfer = (local.downcast::<LocalMemory>().ok())
            .and_then(|local| Transfer::new(direction, local, range, remote_address, remote_key));
        self.push(Work::Transfer(transfer.ok_or(RdmaFault::UnregisteredMemory)?), flags, number)
            .map(drop)
    }

    fn signal_last(&mut self) {
        self.0.signal_last();
    }

    fn post(&mut self, mut released: impl FnMut(Frame)) -> Result<usize, LinkError> {
        self.0.post(|buffer| released(Frame(buffer))).map_err(RdmaFault::of_call)
    }

    fn poll(&mut self, mut retired: impl FnMut(Retired<Frame>, u64)) -> Result<usize, LinkError> {
        let polled = self.0.poll(|work, number| match work {
            Some(Work::Send { buffer, .. }) => retired(Retired::Send(Some(Frame(buffer))), number),
            Some(Work::Transfer(_)) => retired(Retired::Transfer, number),
            None => retired(Retired::Send(None), number),
        });
        polled.map_err(|error| note(&mut self.1.failure, error))
    }
}
