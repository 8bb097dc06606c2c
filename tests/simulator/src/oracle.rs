//! Knows every message that was sent, and judges each arrival by `docs/guarantees.md`.
//!
//! A message must arrive once, whole and in order, unless something that the guarantees name has
//! excused it. The oracle is told of such things when they happen. It never asks the daemon.

use std::collections::{BTreeMap, VecDeque};

use rds_proto::Host;
use rds_proto::client::Status;

/// The shortest payload. It is the message's number.
pub const MIN_PAYLOAD_BYTES: usize = 8;

pub type Address = (Host, u16);

/// Numbers the messages of a simulation in the order in which they were sent.
pub type MessageId = u64;

/// The messages between which order is promised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    /// Tells apart the sockets that have had the same address.
    pub socket: u64,
    pub from: Address,
    pub to: Address,
    pub tos: u8,
}

#[derive(Debug)]
pub struct Message {
    pub id: MessageId,
    pub flow: Flow,
    length: usize,
    arrived: bool,
    may_be_lost: bool,
    may_repeat: bool,
    /// For a message that follows a transfer: how that ended, once it is known.
    transfer: Option<Option<Status>>,
}

#[derive(Default)]
pub struct Oracle {
    messages: Vec<Message>,
    /// The messages of each flow that have not arrived, nor been overtaken.
    awaited: BTreeMap<Flow, VecDeque<MessageId>>,
    pub arrivals: u64,
}

/// The bytes of a message, or of the memory that a transfer moves.
pub fn payload(id: MessageId, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length.next_multiple_of(8)];
    for (index, word) in (0u64..).zip(bytes.as_chunks_mut().0) {
        *word = (id ^ index.wrapping_mul(0x9e37_79b9_7f4a_7c15)).to_le_bytes();
    }
    bytes.truncate(length);
    bytes
}

impl Oracle {
    /// The number that the next message will have.
    pub fn next_id(&self) -> MessageId {
        self.messages.len() as MessageId
    }

    /// A socket has accepted that message.
    pub fn sent(&mut self, flow: Flow, length: usize, may_be_lost: bool, follows_transfer: bool) {
        let (id, transfer) = (self.next_id(), follows_transfer.then_some(None));
        let (arrived, may_repeat) = (false, false);
        self.messages.push(Message {
            id,
            flow,
            length,
            arrived,
            may_be_lost,
            may_repeat,
            transfer,
        });
        self.awaited.entry(flow).or_default().push_back(id);
    }

    /// The messages that are `affected` need no longer arrive.
    pub fn excuse(&mut self, affected: impl Fn(&Message) -> bool) {
        self.messages.iter_mut().filter(|it| affected(it)).for_each(|it| it.may_be_lost = true);
    }

    /// The messages that are `affected` may arrive again.
    pub fn allow_repeats(&mut self, affected: impl Fn(&Message) -> bool) {
        self.messages.iter_mut().filter(|it| affected(it)).for_each(|it| it.may_repeat = true);
    }

    /// A program has been told how the transfer before a message ended.
    pub fn transfer_ended(&mut self, id: MessageId, status: Status) {
        let message = &mut self.messages[id as usize];
        assert_eq!(message.transfer, Some(None), "a second completion for {message:?}");
        message.transfer = Some(Some(status));
        message.check_against_transfer();
    }

    /// A program has read a message. Returns its number.
    pub fn arrived(&mut self, from: Address, to: Address, bytes: &[u8]) -> MessageId {
        let id = u64::from_le_bytes(*bytes.first_chunk().expect("no message is that short"));
        let message = self.messages.get_mut(id as usize).expect("a message that nobody sent");
        let flow = message.flow;
        assert_eq!((from, to), (flow.from, flow.to), "{message:?} has gone astray");
        assert!(bytes == payload(id, message.length), "{message:?} is damaged");
        let awaited = self.awaited.get_mut(&flow).expect("it was sent");
        let Ok(place) = awaited.binary_search(&id) else {
            let what = if message.arrived { "is repeated" } else { "has come out of order" };
            assert!(message.may_repeat, "{message:?} {what}");
            return id;
        };
        message.arrived = true;
        message.check_against_transfer();
        self.arrivals += 1;
        for overtaken in awaited.drain(..=place).take(place) {
            let lost = &self.messages[overtaken as usize];
            // The end of a transfer may not be known yet, so its message is judged last of all.
            assert!(
                lost.may_be_lost || lost.transfer.is_some(),
                "{lost:?} is lost: {id} came first"
            );
        }
        id
    }

    /// A message that must still arrive, if there is one.
    pub fn first_missing(&self) -> Option<&Message> {
        self.messages.iter().find(|message| {
            let is_due = matches!(message.transfer, None | Some(None | Some(Status::Success)));
            is_due && !message.arrived && !message.may_be_lost
        })
    }
}

impl Message {
    /// Whether it follows a transfer whose end nobody has heard of.
    pub fn awaits_transfer(&self) -> bool {
        self.transfer == Some(None)
    }

    /// Only a transfer that was cut short leaves it open whether its message arrives.
    fn check_against_transfer(&self) {
        let has_failed = self
            .transfer
            .flatten()
            .is_some_and(|it| !matches!(it, Status::Success | Status::Dropped));
        assert!(!(self.arrived && has_failed), "{self:?} has followed a transfer that failed");
    }
}
