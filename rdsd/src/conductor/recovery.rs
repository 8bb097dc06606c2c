//! Starting from the stored state, or from nothing. A restart, an upgrade and a crash are one path.
//!
//! Recovery may itself be cut short anywhere: each step gives the same result when repeated.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::RwLock;

use super::store::{self, Inherited};
use crate::congestion::Congestion;
use crate::events::{Events, Topic};
use crate::inbox::Inbox;
use crate::log::Storage;
use crate::pool::Pool;
use crate::service::Manager;
use crate::settings::{MAX_SOCKETS, Settings};
use crate::shared::Shared;
use crate::socket::Socket;
use crate::state::{State, Unusable, Word, crash};
use crate::sys;
use crate::worker::{Command, Report};

const MAX_FAILED_RECOVERIES: u64 = 3;

pub(super) struct Inboxes {
    pub conductor: Arc<Inbox<Report>>,
    pub workers: Vec<Arc<Inbox<Command>>>,
}

struct Parts<'a> {
    settings: Arc<Settings>,
    inboxes: &'a Inboxes,
    events: Arc<Events>,
}

impl Parts<'_> {
    fn assemble(&self, state: State, congestion: Congestion) -> Shared {
        let registered_bytes = self.settings.rdma.registered_log_bytes as usize;
        let pool = Pool::new(Arc::clone(state.file()), state.block_area(), registered_bytes);
        Shared {
            settings: RwLock::new(Arc::clone(&self.settings)),
            storage: Storage { pool, state },
            congestion,
            addresses: Default::default(),
            routing_version: Default::default(),
            sockets: Default::default(),
            sessions: Default::default(),
            remote: Default::default(),
            counters: Default::default(),
            events: Arc::clone(&self.events),
            workers: self.inboxes.workers.clone(),
            conductor: Arc::clone(&self.inboxes.conductor),
            intake_closed: Default::default(),
        }
    }
}

/// Returns the daemon's state, and whether it is the stored one.
pub(super) fn open(
    settings: Settings,
    inboxes: &Inboxes,
    manager: &Manager,
    mut inherited: Inherited,
) -> io::Result<(Shared, bool)> {
    let parts = Parts { settings: Arc::new(settings), inboxes, events: Arc::default() };
    let names = std::mem::take(&mut inherited.names);
    if inherited.state.is_some() {
        match recover(&parts, manager, inherited) {
            Ok(shared) => return Ok((shared, true)),
            // The state may be sound and the host short of memory, so the next start tries again.
            Err(Unusable::Io(error)) if is_shortage(&error) => return Err(error),
            Err(why) => {
                let text =
                    format!("discarding the stored state and hanging up on its clients: {why}");
                parts.events.warn(Topic::Daemon, "rdsd", text);
            }
        }
        sys::stop_counting_fatal_signals();
        inboxes.conductor.collect(&mut Vec::new());
        inboxes.workers.iter().for_each(|worker| worker.collect(&mut Vec::new()));
    }
    // Our copies are closed by now, so this is the hang-up.
    names.iter().for_each(|name| manager.remove(name));
    Ok((parts.assemble(State::create()?, Congestion::create()?), false))
}

fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EMFILE | libc::ENFILE))
}

/// The daemon has shown that it can run on the recovered state.
pub(super) fn succeeded(shared: &Shared) {
    sys::stop_counting_fatal_signals();
    if shared.storage.state.load(Word::FAILED_RECOVERIES) != 0 {
        shared.storage.state.store(Word::FAILED_RECOVERIES, 0);
    }
}

fn recover(parts: &Parts<'_>, manager: &Manager, inherited: Inherited) -> Result<Shared, Unusable> {
    let Inherited { state, board, sockets: mut stored_sockets, .. } = inherited;
    let state = State::open(state.ok_or(Unusable::Damaged("it is missing"))?)?;
    let failures = state.load(Word::FAILED_RECOVERIES);
    if failures >= MAX_FAILED_RECOVERIES {
        return Err(Unusable::KeepsFailing(failures));
    }
    sys::count_fatal_signals(state.file(), State::offset_of(Word::FAILED_RECOVERIES))
        .map_err(io::Error::from)?;
    state.replay()?;
    let board = board.ok_or(Unusable::Damaged("the congestion board is missing"))?;
    let shared = parts.assemble(state.clone(), Congestion::recover(board)?);

    let slots_used = (state.load(Word::SOCKET_SLOTS_USED) as usize).min(MAX_SOCKETS);
    for slot in (0..slots_used).filter(|&slot| Socket::is_stored(&state, slot)) {
        let stored = stored_sockets.remove(&slot).unwrap_or_default();
        let Some(mapping) = stored.mapping else {
            // The crash came before the socket was lodged, so its client was never answered.
            Socket::erase(&state, slot);
            store::remove_socket(manager, slot);
            continue;
        };
        let socket = Arc::new(Socket::recover(&shared, slot, mapping, stored.connection)?);
        shared.sockets.insert(&socket);
        if let Some(binding) = socket.binding().filter(|_| !socket.is_closed()) {
            let bound = shared.sockets.bind(&socket, binding.host, binding.port, drop);
            bound.map_err(|_| Unusable::Damaged("two sockets have one port"))?;
        }
    }
    stored_sockets.into_keys().for_each(|slot| store::remove_socket(manager, slot));
    shared.sessions.recover(&shared, Instant::now())?;
    shared.storage.pool.finish_recovery();

    let sessions = shared.sessions.all();
    let peers: HashSet<_> = sessions.iter().map(|session| session.key.remote).collect();
    let keep = |host, port| peers.contains(&host) || shared.sockets.bound_to(host, port).is_some();
    shared.congestion.retain(keep);
    let sockets = shared.sockets.all();
    let text = format!("recovered {} sockets and {} sessions", sockets.len(), sessions.len());
    for socket in sockets {
        socket.republish();
        crash::step();
        shared.workers[shared.worker_of(socket.id.slot())].post(Command::Adopt(socket));
    }
    shared.events.note(Topic::Daemon, "rdsd", text);
    Ok(shared)
}
