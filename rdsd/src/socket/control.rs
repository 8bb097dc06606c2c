//! Answers the requests in a socket's mailbox.
//!
//! A request that a crash left unanswered is simply carried out again. Only a bind would then
//! differ, so its number is committed with it.

use std::sync::Arc;

use rds_proto::client::{Binding, Refusal, Reply, Request};
use rds_proto::wire::PROBE_PORT;
use rds_proto::{Host, Transport};

use super::stored::field;
use super::{Sender, Socket, remote, wake};
use crate::shared::Shared;
use crate::state::{Journal, crash};

impl Socket {
    pub(super) fn answer(
        self: &Arc<Self>,
        number: u64,
        sender: &mut Sender,
        shared: &Shared,
        journal: &mut Journal,
    ) {
        let header = self.mapping().header;
        let request = header.mailbox.request();
        let result = request.and_then(|it| self.carry_out(it, number, sender, shared, journal));
        // The caller may poll as soon as it has its answer.
        self.read_connection(shared);
        crash::step();
        header.mailbox.answer(number, result);
        crash::step();
        wake(&header.signals.control);
    }

    fn carry_out(
        self: &Arc<Self>,
        request: Request,
        number: u64,
        sender: &mut Sender,
        shared: &Shared,
        journal: &mut Journal,
    ) -> Result<Reply, Refusal> {
        let binding = self.binding().ok_or(Refusal::NotBound);
        match request {
            Request::Bind { host, port, transport } => {
                self.bind(number, host, port, transport, shared, journal)?;
            }
            Request::Route { host, tos } => {
                sender.routes.find(self, binding?, host, tos, shared)?;
            }
            Request::Cancel { host, port } => {
                binding.and_then(|_| sender.cancel(self, host, port, shared, journal))?;
            }
            Request::Sync => {}
            Request::Allocate { region } => self.allocate(binding?, region, shared)?,
            Request::Release { region } => self.release(region)?,
            Request::Offer(terms) => return self.offer(number, binding?, terms, shared),
            Request::Revoke { serial } => shared.remote.offers.revoke(self.id, serial),
            Request::Reach { host, tos } => {
                return remote::reach(sender.routes.find(self, binding?, host, tos, shared)?);
            }
            _ => return Err(Refusal::Version),
        }
        Ok(Reply::default())
    }

    fn bind(
        self: &Arc<Self>,
        request_number: u64,
        host: Host,
        port: u16,
        wanted: Option<Transport>,
        shared: &Shared,
        journal: &mut Journal,
    ) -> Result<(), Refusal> {
        if self.binding().is_some() {
            let repeated =
                shared.storage.state.load(self.id.word(field::BOUND_BY)) == request_number;
            return if repeated { Ok(()) } else { Err(Refusal::AlreadyBound) };
        }
        if !host.is_unicast() || port == PROBE_PORT {
            return Err(Refusal::InvalidAddress);
        }
        let transport = shared.addresses.read().bindable(host, wanted)?;
        // A port is free the moment that close returns, though no worker has seen the hang-up.
        if let Some(owner) = shared.sockets.bound_to(host, port).filter(|s| s.has_hung_up()) {
            owner.close(shared, journal);
        }
        shared.sockets.bind(self, host, port, |port| {
            let binding = *self.binding.get_or_init(|| Binding { host, port, transport });
            journal.set(self.id.word(field::BINDING), binding.to_words());
            journal.set(self.id.word(field::BOUND_BY), [request_number]);
            journal.commit();
            self.mapping().header.identity.set_binding(binding);
        })
    }
}
