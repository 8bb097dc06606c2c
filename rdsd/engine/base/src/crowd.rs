//! Chooses which unfinished handshake must make room for a new one.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rds_proto::Host;

use crate::LinkId;

/// The links of peers that have yet to prove anything.
///
/// Refusing newcomers would let a stranger keep members out by filling it. So an old one goes
/// instead, from the address that has most.
#[derive(Debug, Default)]
pub struct Crowd {
    /// Oldest first, each with its place in the order of arrival.
    by_address: BTreeMap<Host, Vec<(u64, LinkId)>>,
    count: usize,
    arrivals: u64,
}

impl Crowd {
    /// Adds a link from `address`.
    pub fn join(&mut self, address: Host, id: LinkId) {
        (self.count, self.arrivals) = (self.count + 1, self.arrivals + 1);
        self.by_address.entry(address).or_default().push((self.arrivals, id));
    }

    /// Removes it, if it is here.
    pub fn leave(&mut self, address: Host, id: LinkId) {
        let Some(links) = self.by_address.get_mut(&address) else { return };
        self.count -= links.extract_if(.., |(_, it)| *it == id).count();
        if links.is_empty() {
            self.by_address.remove(&address);
        }
    }

    /// The link to end, if there are more than `room`. One for which `is_member` holds is from the
    /// address of a peer that has had a link before, and goes last among its equals.
    pub fn surplus(&self, room: usize, is_member: impl Fn(LinkId) -> bool) -> Option<LinkId> {
        let addresses = self.by_address.values().take_while(|_| self.count > room);
        let oldest = addresses.map(|links| (links.len(), links[0]));
        let rank = |&(count, (arrival, id)): &(_, _)| (Reverse(count), is_member(id), arrival);
        oldest.min_by_key(rank).map(|(_, (_, id))| id)
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use super::*;

    #[test]
    fn the_oldest_of_the_busiest_address_goes_first_and_a_members_last() {
        let (mut crowd, host) = (Crowd::default(), |n: u8| Host::from(IpAddr::from([10, 0, 0, n])));
        let addresses = [1, 2, 3, 3].map(host);
        (0..).zip(addresses).for_each(|(id, address)| crowd.join(address, LinkId(id)));
        let is_member = |id| id == LinkId(0);
        assert_eq!(crowd.surplus(4, is_member), None);
        let ended = std::iter::from_fn(|| {
            let id = crowd.surplus(0, is_member)?;
            crowd.leave(addresses[id.0 as usize], id);
            Some(id.0)
        });
        assert_eq!(ended.collect::<Vec<_>>(), [2, 1, 3, 0]);
    }
}
