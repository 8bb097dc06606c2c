//! A new supervisor takes over from a running one.
//!
//! Their children do the work, so that a supervisor of the first release can be replaced too:
//!
//! 1. The *successor*, which is the new supervisor's child, calls at the running daemon's *door*:
//!    a second socket beside the clients' one.
//! 2. That daemon lodges the connection and exits. Its supervisor starts the next child, which finds
//!    the connection and does not serve. This *predecessor* sends all the other descriptors.
//! 3. The successor lodges them with its own supervisor and starts as after a crash. Before it takes
//!    a client, it ends its half of the connection. The predecessor then stops its supervisor.
//! 4. If the whole connection ends instead, the predecessor starts as usual. The successor and its
//!    supervisor both hold it for as long as they live, so neither can still touch the state.
//!
//! The names and the messages are a released format.

mod door;
mod predecessor;
mod successor;
mod wire;

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use rdsd_runtime::ServiceManager;

use self::door::Door;
use self::wire::Wire;
use super::Manager;

const DOOR: &str = "rdsd-door";
/// In the old descriptor store, the connection to the new one's daemon.
pub(super) const SUCCESSOR: &str = "rdsd-successor";
/// In the new descriptor store, the other end of that.
pub(super) const PREDECESSOR: &str = "rdsd-predecessor";
/// The room that those three need in a descriptor store.
pub(super) const DESCRIPTORS: usize = 3;

type Named = Vec<(String, OwnedFd)>;

/// A supervised daemon's part in takeovers. Under systemd, or with no manager, it has none.
#[derive(Debug)]
pub struct Takeover {
    manager: Arc<Manager>,
    door: Option<Door>,
    /// They are never closed, since that would let a predecessor go on while this process runs.
    predecessors: Vec<&'static Wire>,
}

impl Takeover {
    /// Takes its own descriptors out of `inherited`, and hands the rest to a successor if one waits.
    /// Gives nothing if this process is to exit and not to serve.
    pub fn begin(manager: Arc<Manager>, inherited: &mut Named) -> anyhow::Result<Option<Self>> {
        let mut takeover = Self { manager, door: None, predecessors: Vec::new() };
        if !takeover.manager.is_supervisor() {
            return Ok(Some(takeover));
        }
        let (manager, successors) = (&takeover.manager, extract(inherited, SUCCESSOR));
        for successor in successors.into_iter().map(Wire::from) {
            if predecessor::hand_over(&successor, inherited, manager)? {
                return Ok(None);
            }
            manager.remove(SUCCESSOR);
        }
        takeover.adopt(inherited);
        // A daemon that can no longer start must be replaceable too.
        let door = takeover.door.as_ref().filter(|_| takeover.predecessors.is_empty());
        let has_successor = door.is_some_and(|door| door.admit(&takeover.manager));
        Ok((!has_successor).then_some(takeover))
    }

    /// With nothing `inherited`, fills that from the daemon at `socket`, if there is one.
    pub fn claim(&mut self, socket: &Path, inherited: &mut Named) -> anyhow::Result<()> {
        if self.manager.is_supervisor() && inherited.is_empty() && self.door.is_none() {
            *inherited = successor::take_over(socket, &self.manager)?;
            self.adopt(inherited);
        }
        Ok(())
    }

    /// The daemon has started, and is about to take clients. Lets any predecessor go, and waits for
    /// a successor on a thread of its own.
    pub fn finish(self, socket: &Path) {
        if !self.manager.is_supervisor() {
            return;
        }
        if !self.predecessors.is_empty() {
            // From here on the supervisor restarts a daemon that ends, so it must hear this first.
            self.manager.ready();
            self.predecessors.iter().for_each(|predecessor| predecessor.say_serving());
            tracing::info!("took over at {}", socket.display());
        }
        door::keep(self.door, socket, self.manager);
    }

    fn adopt(&mut self, inherited: &mut Named) {
        self.door = extract(inherited, DOOR).pop().map(Door::from);
        let wires = extract(inherited, PREDECESSOR).into_iter().map(Wire::from);
        self.predecessors.extend(wires.map(|wire| &*Box::leak(Box::new(wire))));
    }
}

fn extract(descriptors: &mut Named, name: &str) -> Vec<OwnedFd> {
    descriptors.extract_if(.., |(other, _)| other == name).map(|(_, fd)| fd).collect()
}
