//! The CM ids of established links, and their orderly end.
//!
//! A dropped link's queue pair goes to the error state at once, but is destroyed only when the peer
//! has answered the disconnect or [`DISCONNECT_TIME`] has passed. Soft-RoCE in Linux 6.12 crashes
//! the kernel if a queue pair is destroyed while its packets still wait for a silent peer's
//! hardware address.

use std::collections::{HashMap, VecDeque};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rds_verbs::{CmId, DeviceId};
use rdsd_base::{LinkError, LinkId, LinkKey};

use super::Wake;
use super::teardown::{ClosingQueuePair, TeardownQueue};
use crate::Conductor;

/// Longer than the 3 s for which the kernel keeps packets for an unresolved neighbour.
const DISCONNECT_TIME: Duration = Duration::from_secs(5);
/// While this many wait for that, a stranger's does not, or strangers could use up the pools.
const MANY_CLOSING: usize = 256;

struct Entry {
    key: LinkKey,
    /// Set once the link has been dropped.
    closing: Option<ClosingQueuePair>,
    cm: CmId,
    reported_lost: bool,
    /// The peer has disconnected or the device is gone, so no answer to a disconnect will come.
    finished: bool,
}

/// The CM id of each established link, kept until its queue pair has been destroyed.
pub struct Established {
    links: HashMap<LinkId, Entry>,
    deadlines: VecDeque<(Instant, LinkId)>,
    dropped: (mpsc::Sender<ClosingQueuePair>, mpsc::Receiver<ClosingQueuePair>),
}

impl Established {
    pub fn new() -> Self {
        Self { links: HashMap::new(), deadlines: VecDeque::new(), dropped: mpsc::channel() }
    }

    /// Keeps the CM id of a new link, and returns where that link must send its queue pair when it
    /// is dropped.
    pub fn insert(&mut self, id: LinkId, key: LinkKey, cm: CmId, wake: &Wake) -> TeardownQueue {
        let entry = Entry { key, closing: None, cm, reported_lost: false, finished: false };
        self.links.insert(id, entry);
        TeardownQueue { dropped: self.dropped.0.clone(), wake: wake.clone() }
    }

    /// A link's CM id.
    pub fn cm(&self, id: LinkId) -> Option<&CmId> {
        self.links.get(&id).map(|link| &link.cm)
    }

    /// The links that have not been dropped, each with its HCA and port.
    pub fn live(&self) -> impl Iterator<Item = (LinkId, LinkKey, Option<(DeviceId, u8)>)> {
        let live = self.links.iter().filter(|(_, link)| link.closing.is_none());
        live.map(|(&id, link)| (id, link.key, link.cm.device()))
    }

    /// Tells the conductor, once, that a link must go.
    pub fn report_lost(&mut self, id: LinkId, error: LinkError, conductor: &mut dyn Conductor) {
        if let Some(link) = self.links.get_mut(&id).filter(|link| link.closing.is_none())
            && !std::mem::replace(&mut link.reported_lost, true)
        {
            conductor.lost(link.key.session, id, error);
        }
    }

    /// Stops waiting for the peer's answer to a disconnect. The queue pair is destroyed now if its
    /// link has been dropped, and otherwise as soon as it is.
    pub fn finish(&mut self, id: LinkId) {
        match self.links.get_mut(&id) {
            Some(Entry { closing: None, finished, .. }) => *finished = true,
            _ => drop(self.links.remove(&id)),
        }
    }

    /// Calls [`Self::finish`] for every link on a device.
    pub fn finish_device(&mut self, device: DeviceId) {
        let is_on = |link: &Entry| link.cm.device().is_some_and(|(on, _)| on == device);
        let ids = self.links.iter().filter(|(_, link)| is_on(link)).map(|(&id, _)| id);
        ids.collect::<Vec<_>>().into_iter().for_each(|id| self.finish(id));
    }

    /// Disconnects the links that have been dropped, destroys those whose time is up, and returns
    /// the next deadline.
    pub fn reap(&mut self, now: Instant) -> Option<Instant> {
        while let Ok(closing) = self.dropped.1.try_recv() {
            let id = closing.id;
            let Some(link) = self.links.get_mut(&id) else { continue };
            // These fail if the peer or the device was first, and then nothing is left to do.
            let _ = closing.pair.as_ref().map(|pair| pair.fail());
            let _ = link.cm.disconnect();
            let is_hurried = closing.is_strangers && self.deadlines.len() >= MANY_CLOSING;
            link.closing = Some(closing);
            if link.finished || is_hurried {
                self.links.remove(&id);
            } else {
                self.deadlines.push_back((now + DISCONNECT_TIME, id));
            }
        }
        while let Some(&(deadline, id)) = self.deadlines.front() {
            if deadline > now && self.links.contains_key(&id) {
                return Some(deadline);
            }
            self.deadlines.pop_front();
            self.links.remove(&id);
        }
        None
    }
}
