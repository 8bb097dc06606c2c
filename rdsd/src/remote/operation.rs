//! A transfer that the daemon has taken from a socket.

use std::sync::{Arc, Weak};

use rds_proto::client::{Status, Ticket, Transfer};
use rds_proto::memory::Span;

use super::Region;
use crate::socket::Socket;

/// A transfer and its region. However it goes, its client hears of its end: if nothing else is
/// said, as [`Status::Dropped`]. Nothing may touch the region for it afterwards.
pub struct Operation {
    /// What is to be done.
    pub transfer: Transfer,
    /// First, so that the region is free by the time that the client hears.
    region: Arc<Region>,
    report: Report,
}

struct Report {
    socket: Weak<Socket>,
    ticket: Ticket,
    status: Status,
    bytes: u32,
}

impl Operation {
    /// Takes a submitted transfer, whose part lies within `region`.
    pub fn take(
        socket: &Arc<Socket>,
        transfer: Transfer,
        ticket: Ticket,
        region: Arc<Region>,
    ) -> Self {
        socket.begin_transfer(ticket);
        let (socket, bytes) = (Arc::downgrade(socket), transfer.part.length);
        Self { transfer, region, report: Report { socket, ticket, status: Status::Dropped, bytes } }
    }

    /// The local region.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// The local bytes.
    pub fn bytes(&self) -> Span<'_> {
        self.region.bytes(self.transfer.part)
    }

    /// Tells the client.
    pub fn end(mut self, status: Status) {
        self.report.status = status;
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        if let Some(socket) = self.socket.upgrade() {
            socket.end_transfer(self.ticket, self.status, self.bytes);
        }
    }
}
