//! What becomes of a session's messages when their way has changed for good.

use std::collections::BTreeSet;

use rds_proto::client::{DropCause, Incoming, Status};
use rds_proto::counters::Counter;
use rdsd_base::{Load, Topic};
use rdsd_store::Journal;
use rdsd_store::layout::Origin;

use crate::core::Core;
use crate::dropping::Shelf;
use crate::message::Message;
use crate::send_log::SendLog;
use crate::{Delivery, LocalHost, Session, Sockets};

/// Where a message lies.
#[derive(Clone, Copy)]
enum Place {
    SendLog(u64),
    Parked(u64),
}

impl Core {
    /// Every message, with each port's in the order in which they were sent.
    fn places(&self) -> Vec<Place> {
        let in_send_log = |was_parked| {
            let messages = self.log.messages();
            let matching =
                messages.filter(move |it| (it.origin == Origin::ParkedLog) == was_parked);
            matching.map(|message| Place::SendLog(message.record.position))
        };
        let parked = self.parking.positions().map(Place::Parked);
        in_send_log(true).chain(parked).chain(in_send_log(false)).collect()
    }

    fn find(&mut self, place: Place) -> (&mut SendLog, Message) {
        let (log, position) = match place {
            Place::SendLog(position) => (&mut self.log, position),
            Place::Parked(position) => (&mut self.parking.log, position),
        };
        let message = log.at(position);
        (log, message)
    }
}

impl Session {
    /// The peer's address is now this host's, and there is no link. Delivers what was never sent to
    /// the sockets at that `destination`, as far as they have room. A message for a port that is not
    /// bound waits, unless its time `is_up`.
    pub fn deliver_locally(
        &self,
        (host, destination): (&impl LocalHost, &impl Sockets),
        journal: &mut Journal,
        is_up: bool,
    ) {
        let core = &mut *self.core.lock();
        // What has left goes to another host, so nothing here can overtake it.
        core.stragglers.forget_through(u64::MAX);
        if core.is_erased() || core.is_empty() {
            return;
        }
        core.abandon_started((self, host, journal), "the peer's address has moved to this host");
        core.transfers.end_waiting(Status::Dropped, |_| true);
        let is_for_peer = |it: &Message| it.follows_transfer() || it.envelope.owner.is_none();
        core.abandon_where((self, host, journal), is_for_peer);
        core.drop_overdue((self, host, journal), core.deadlines.read_clock(host));
        let (mut waiting_ports, mut unbound) = (BTreeSet::new(), 0);
        for place in core.places() {
            let (log, message) = core.find(place);
            let port = message.envelope.destination_port;
            if waiting_ports.contains(&port) {
                continue;
            }
            match destination.open_delivery(port, false) {
                Some(mut delivery) => {
                    let incoming = Incoming { offer: message.offer(), used_serial: 0 };
                    let mut delivered = Load::default();
                    log.for_each_payload(&message, |payload| {
                        let pushed = delivery.push(message.envelope.source_port, incoming, payload);
                        pushed.map(|()| delivered += Load::of(payload.len())).is_ok()
                    });
                    if delivered.messages < message.load().messages {
                        waiting_ports.insert(port);
                    }
                    if delivered.messages > 0 {
                        log.kill_first(journal, &message, delivered.messages);
                        delivery.commit(journal);
                        self.counters.add(Counter::MessagesSent, delivered.messages);
                        self.counters.add(Counter::BytesSent, delivered.bytes);
                    }
                }
                None if is_up => {
                    let start @ (_, position) = match place {
                        Place::SendLog(position) => (Shelf::SendLog, position),
                        Place::Parked(position) => (Shelf::Parked, position),
                    };
                    let only_it = |it: &Message| it.count_if_at(position);
                    unbound +=
                        core.drop_from((self, host, journal), start, DropCause::Unbound, only_it);
                }
                None => _ = waiting_ports.insert(port),
            }
        }
        if unbound > 0 {
            let text = format_args!(
                "the peer's address has moved to this host; {unbound} messages are dropped, since \
                 their ports were not bound within timeouts.connect"
            );
            core.events.warn(Topic::Link, self.key, text);
        }
        core.parking.reindex();
        core.finish_removal(host, journal);
    }

    /// Has the next welcome between the same addresses say what this session expects. It must have
    /// no link for as long as that welcome's link lasts.
    pub fn publish_expected(&self) {
        self.core.lock().remember_peer(self.key);
    }

    /// The two addresses now have one link for every ToS, that of `heir`, and this session has none.
    /// If that link is up, moves every message there that is known not to have arrived.
    pub fn hand_over(&self, heir: &Self, host: &impl LocalHost, journal: &mut Journal) {
        let (core, heirs) = (&mut *self.core.lock(), &mut *heir.core.lock());
        // The heir's old RDMA link may still be up, and its welcome does not speak for this session.
        let is_greeted = heirs.machine.peer().is_some();
        let link = heirs.link.as_ref().filter(|link| is_greeted && link.capabilities.is_shared);
        let Some(link) = link.filter(|_| !core.is_erased() && !core.is_empty()) else { return };
        let numbering = *core.machine.numbering();
        match link.handshake.welcome_from(numbering.peer_identity) {
            Some(welcome) => match welcome.expected_by_tos.get(&self.key.tos) {
                Some(expected) => {
                    core.log.remove_through(numbering.started.min(expected.saturating_sub(1)));
                }
                None => core.abandon_forgotten((self, host, journal), welcome),
            },
            None => core.abandon_started(
                (self, host, journal),
                "the peer cannot say what RDMA has brought it",
            ),
        }
        core.transfers.end_waiting(Status::Dropped, |_| true);
        let made_through = core.transfers.succeeded_through();
        core.abandon_where((self, host, journal), |it| {
            it.follows_transfer() && it.origin == Origin::Sender && it.sequence > made_through
        });
        core.commit(journal);

        // All go in one commit, so that a socket's messages are never in two sessions out of order.
        let (places, mut first_copy) = (core.places(), None);
        let (first_number, mut count) = (heirs.machine.numbering().next_sequence, 0);
        let copied = places.iter().try_for_each(|&place| {
            let (log, mut message) = core.find(place);
            let sequence = first_number + count;
            count += message.load().messages;
            // The first release did not store it.
            message.envelope.tos = self.key.tos;
            let copy = heirs.log.append_copy(
                &heirs.storage,
                None,
                (sequence, Origin::SendLog),
                (log, &message),
            );
            copy.map(|position| _ = first_copy.get_or_insert(position))
        });
        if copied.is_ok() {
            heirs.machine.advance_sequence(count);
            heirs.machine.hasten_ack();
            heirs.may_have_tos = true;
            heirs.deadlines.note(core.deadlines.earliest);
            heirs.lingering.append(&mut core.lingering);
            core.log.clear_moved();
            core.parking.log.clear_moved();
            core.parking.reindex();
            core.commit_by(journal, |journal| heirs.commit(journal));
        } else if let Some(position) = first_copy {
            heirs.log.truncate(position);
        }
        core.finish_removal(host, journal);
        heir.waker.wake();
    }
}
