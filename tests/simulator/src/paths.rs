//! Where each open cable really leads, which need not be to whoever has its remote address.

use rds_proto::Host;
use rdsd_base::Task;
use rdsd_store::SessionKey;

use crate::CableEnd;
use crate::clock::Micros;
use crate::oracle::{Excuses, Oracle, Party};
use crate::rail_of;

/// One end of a cable.
pub struct Path {
    pub near: Party,
    pub far: Party,
    /// The session, as the near end names it.
    pub key: SessionKey,
    /// The near end's address on the cable.
    pub local: Host,
    pub end: CableEnd,
    /// Whether the far end does not own the address that it shows, and has yet to find it vacant.
    pub is_contender: bool,
    /// What may become of the messages for the remote address while this end is open.
    pub excuses: Excuses,
}

/// The ends that have not been closed, oldest first.
#[derive(Default)]
pub struct Paths {
    paths: Vec<Path>,
}

impl Paths {
    pub fn add(&mut self, path: Path) {
        self.paths.retain(|it| it.is_contender || !it.end.own().closed);
        self.paths.push(path);
    }

    /// The ends that a host has on a rail.
    pub fn ends_on(&self, party: Party, rail: usize) -> impl Iterator<Item = &CableEnd> {
        let on_rail =
            self.paths.iter().filter(move |it| it.near == party && rail_of(it.local) == rail);
        on_rail.map(|path| &path.end)
    }

    pub fn note_lost_store(&mut self, party: Party) {
        let stale = self.paths.iter_mut().filter(|path| path.far == party);
        stale.for_each(|path| path.excuses |= Excuses::DROPPED);
    }

    /// Breaks the cables to an address that has left its host. Each end finds out after `span`.
    pub fn note_departure(&mut self, host: Host, span: Micros) {
        for path in self.paths.iter_mut().filter(|path| path.key.remote == host) {
            path.end.cut(span, span);
            path.excuses |= Excuses::DROPPED;
        }
    }

    /// A peer is known only by its address. So a contender is taken for the peer once no older link
    /// is left, and what was meant for the address's owner is then excused.
    pub fn excuse_takeovers(&mut self, oracle: &mut Oracle) {
        for index in 0..self.paths.len() {
            let (older, [path, ..]) = self.paths.split_at_mut(index) else { return };
            if !path.is_contender {
                continue;
            }
            let holds_place = |it: &Path| {
                (it.near, it.key) == (path.near, path.key)
                    && (!it.is_contender && it.far != path.far)
                    // A knock is half closed at once, and is no link.
                    && !it.end.own().half_closed
                    && !matches!(it.end.own().watcher, Some((_, Task::Vetting(_))))
            };
            if older.iter().any(holds_place) {
                path.is_contender = !path.end.own().closed;
                continue;
            }
            // A stray acknowledges nothing, but a daemon does.
            path.excuses |= if path.far == Party::Stray { Excuses::DROPPED } else { Excuses::ANY };
            path.is_contender = false;
            let way = (path.near, path.key.local, path.key.remote);
            oracle.excuse(path.excuses, |it| (it.flow.sender, it.flow.from.0, it.flow.to.0) == way);
        }
    }

    /// What may become of a message because its sender has a link that leads astray.
    pub fn excuses(&self, sender: Party, from: Host, to: Host) -> Excuses {
        let is_astray = |it: &&Path| {
            it.excuses != Excuses::NONE
                && (it.near, it.key.local, it.key.remote) == (sender, from, to)
                && !it.end.own().closed
        };
        self.paths.iter().filter(is_astray).fold(Excuses::NONE, |all, it| all | it.excuses)
    }
}
