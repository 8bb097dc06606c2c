//! Sees to the sessions whose messages must go another way, since an address has moved to this host
//! or has changed its transport.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use rds_proto::{Host, Transport};
use rdsd_store::{Journal, SessionKey};

use super::Peers;
use crate::Addresses;
use crate::network::Network;
use crate::router::{Router, SessionHost};

/// Why a session can have no link of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Displacement {
    /// Its remote address is this host's.
    Local,
    /// It has a ToS, and TCP at either end makes one link serve for all.
    SharedLink,
}

impl Displacement {
    pub fn of(key: SessionKey, network: &Network, addresses: &Addresses) -> Option<Self> {
        if addresses.transport(key.remote).is_some() {
            return Some(Self::Local);
        }
        let is_tcp = addresses.transport(key.local) == Some(Transport::Tcp);
        (key.tos != 0 && (is_tcp || network.is_shared(key))).then_some(Self::SharedLink)
    }
}

/// The displaced sessions, each with the time at which it was found to be.
#[derive(Default)]
pub(super) struct Rerouting(BTreeMap<SessionKey, (Displacement, Instant)>);

impl Rerouting {
    /// Finds the displaced sessions, and the addresses that have left. Call it when the addresses
    /// have changed, and now and then for what a worker began just before that.
    pub fn survey(&mut self, router: &Router, now: Instant) {
        let (addresses, before) = (router.network.addresses().clone(), std::mem::take(&mut self.0));
        for key in router.sessions.all().iter().map(|session| session.key) {
            if let Some(why) = Displacement::of(key, &router.network, &addresses) {
                let known = before.get(&key).filter(|(known, _)| *known == why);
                self.0.insert(key, known.copied().unwrap_or((why, now)));
            }
        }
        let bound = router.sockets.hosts().into_iter();
        let departed: BTreeSet<Host> = bound.filter(|&host| !addresses.is_here(host)).collect();
        router.backpressure.change(|congestion| congestion.set_departed(departed));
    }

    /// Looks only at the sessions between the addresses of `key`.
    pub fn survey_siblings(&mut self, key: SessionKey, router: &Router, now: Instant) {
        for key in router.sessions.siblings(key).iter().map(|session| session.key) {
            match Displacement::of(key, &router.network, &router.network.addresses()) {
                Some(why) => _ = self.0.entry(key).or_insert((why, now)),
                None => _ = self.0.remove(&key),
            }
        }
    }

    /// Moves the messages that can go on.
    pub fn advance(&self, (router, peers): (&Router, &Peers), journal: &mut Journal, now: Instant) {
        router.awaits_rerouting.store(!self.0.is_empty(), SeqCst);
        let mut arrived = BTreeSet::new();
        for (&key, &(why, since)) in self.0.iter().filter(|(key, _)| !peers.has_link(**key)) {
            let Some(session) = router.sessions.get(key) else { continue };
            let host = SessionHost::new(router, &session);
            if why == Displacement::Local {
                let is_up = now >= since + router.network.policy().timeouts.connect;
                session.deliver_locally((&host, &host.reversed()), journal, is_up);
                arrived.insert(key.remote);
            } else if session.has_messages() {
                // It takes the old session's place, so the user's limit must not refuse it.
                let open = |opener| router.sessions.open(key.with_tos(0), Transport::Tcp, opener);
                if let Ok(heir) = open(session.opener).or_else(|_| open(None)) {
                    session.hand_over(&heir, &host, journal);
                }
            }
        }
        if !arrived.is_empty() {
            router.backpressure.change(|it| it.forget_outdated(|host| arrived.contains(&host)));
        }
    }
}
