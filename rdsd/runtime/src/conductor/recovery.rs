//! Starts the engine on the state that the descriptor store has kept, or on a new one.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use rdsd_engine::{Conductor, MIN_INCARNATION, Options};
use rdsd_store::layout::STATE_BYTES;
use rdsd_store::{Damage, Memory, SocketSlot, State, TenantId, Unusable};
use rdsd_sys::SharedFile;

use super::board::BoardFile;
use super::descriptors::{self, Inherited, StoredSocket};
use crate::ServiceManager;
use crate::connection::UnixConnection;
use crate::post::{self, Post};

/// An engine that is ready to run, and the files that it runs on.
pub(super) struct Started {
    pub engine: Conductor,
    pub state: Arc<SharedFile>,
    pub board: BoardFile,
    pub tenants_boards: BTreeMap<TenantId, BoardFile>,
    pub connections: BTreeMap<SocketSlot, Arc<UnixConnection>>,
    /// Whether the state is the stored one.
    pub recovered: bool,
}

pub(super) fn start(
    post: &Arc<Post>,
    options: Options,
    manager: &dyn ServiceManager,
    inherited: Inherited,
) -> io::Result<Started> {
    let Inherited { state, board, tenants_boards, sockets, names, .. } = inherited;
    let mut mapped = None;
    let stored = state.map(|fd| {
        let state = mapped.insert(map_state(fd)?).clone();
        recover(post, options.clone(), manager, (state, board, tenants_boards), sockets)
    });
    match stored {
        Some(Ok(started)) => return Ok(started),
        // The state may be sound and the host short of memory, so the next start tries again.
        Some(Err(Unusable::Io(error))) if is_shortage(&error) => return Err(error),
        Some(Err(why)) if manager.is_state_lent() => return Err(io::Error::other(why)),
        Some(Err(why)) => {
            post.warn(format!("discarding the stored state and hanging up on its clients: {why}"));
            rdsd_sys::stop_counting_fatal_signals();
            post.clear();
            // Counting has left the file mapped for good, so its pages must be given back by hand.
            mapped.inspect(|state| state.discard(0..STATE_BYTES));
        }
        None => {}
    }
    // Our own copies are closed by now, so this is what hangs up on the clients.
    names.iter().for_each(|name| manager.remove(name));
    create(post, options)
}

fn is_shortage(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::OutOfMemory
        || matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

fn create(post: &Arc<Post>, options: Options) -> io::Result<Started> {
    let state = Arc::new(SharedFile::create("rdsd-state", STATE_BYTES)?);
    let board = BoardFile::create()?;
    let empty = State::create(Memory::new(state.clone()), post::random()?.max(MIN_INCARNATION));
    let engine = Conductor::create(post.clone(), options, empty, board.memory());
    let (tenants_boards, connections) = Default::default();
    Ok(Started { engine, state, board, tenants_boards, connections, recovered: false })
}

fn recover(
    post: &Arc<Post>,
    options: Options,
    manager: &dyn ServiceManager,
    (state, board, tenants): (Arc<SharedFile>, Option<OwnedFd>, BTreeMap<TenantId, OwnedFd>),
    mut sockets: BTreeMap<SocketSlot, StoredSocket>,
) -> Result<Started, Unusable> {
    // A newcomer's crashes must not make the daemon that lent the state give it up.
    if !manager.is_state_lent() {
        rdsd_sys::count_fatal_signals(&state, State::FAILED_RECOVERIES_OFFSET)
            .map_err(io::Error::from)?;
    }
    let opened = State::open(Memory::new(state.clone()))?;
    let board = BoardFile::open(board.ok_or(Damage::NoBoard)?)?;
    let tenants_boards = tenants.into_iter().map(|(id, fd)| Ok((id, BoardFile::open(fd)?)));
    let tenants_boards = tenants_boards.collect::<io::Result<BTreeMap<_, _>>>()?;
    let (mut connections, slots) = (BTreeMap::new(), Vec::from_iter(sockets.keys().copied()));
    let client_in = |slot| {
        let Some(StoredSocket { mapping: Some(mapping), connection }) = sockets.remove(&slot)
        else {
            return Ok(None);
        };
        let tenant = opened.socket(slot).owner().tenant;
        // Only a tenant that has been removed has none, and its sockets are being closed.
        let own_board = tenant.and_then(|id| tenants_boards.get(&id)).unwrap_or(&board);
        let files = (mapping, Arc::clone(&own_board.for_clients));
        let connection = UnixConnection::recover(connection, files, tenant, post.clone())?;
        Ok(Some(connections.entry(slot).or_insert(connection).client()))
    };
    let tenants = tenants_boards.iter().map(|(&id, board)| (id, board.memory())).collect();
    let stored = (opened.clone(), board.memory(), tenants);
    let engine = Conductor::recover(post.clone(), options, stored, client_in, Instant::now())?;
    for slot in slots.into_iter().filter(|slot| !connections.contains_key(slot)) {
        descriptors::remove_socket(manager, slot);
    }
    Ok(Started { engine, state, board, tenants_boards, connections, recovered: true })
}

/// The version is read before the file is mapped, because an unknown layout may have another size.
fn map_state(fd: OwnedFd) -> Result<Arc<SharedFile>, Unusable> {
    let mut first_words = [[0; 8]; 2];
    nix::sys::uio::pread(&fd, first_words.as_flattened_mut(), 0).map_err(io::Error::from)?;
    State::check_version(first_words.map(u64::from_ne_bytes))?;
    Ok(Arc::new(SharedFile::open(fd, STATE_BYTES)?))
}
