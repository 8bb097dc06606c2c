//! The client socket and the board of each tenant. Both are kept across a restart, as the main ones are.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Context;
use mio::{Registry, Token};
use rdsd_engine::Conductor;
use rdsd_store::TenantId;

use super::board::BoardFile;
use super::descriptors::Kept;
use super::listener::Listener;
use crate::ServiceManager;
use crate::post::Post;
use crate::settings::Settings;

/// A tenant's listener has this token, with the tenant's id added.
const FIRST_TOKEN: usize = 1 << 40;

/// What is needed to change them.
pub(super) struct Surroundings<'a> {
    pub engine: &'a Conductor,
    pub manager: &'a dyn ServiceManager,
    pub registry: &'a Registry,
    pub post: &'a Post,
}

struct Tenant {
    name: String,
    listener: Listener,
}

pub(super) struct Tenants {
    tenants: BTreeMap<TenantId, Tenant>,
    boards: BTreeMap<TenantId, BoardFile>,
    /// What the descriptor store has kept, until the settings say what becomes of it.
    stored_listeners: BTreeMap<TenantId, OwnedFd>,
}

/// The token of a tenant's listener.
pub(super) fn token_of(tenant: TenantId) -> Token {
    Token(FIRST_TOKEN + tenant.get() as usize)
}

/// The inverse of that.
pub(super) fn tenant_of(Token(token): Token) -> Option<TenantId> {
    TenantId::new(token.checked_sub(FIRST_TOKEN)?.try_into().ok()?)
}

impl Tenants {
    /// With the `boards` that the engine has recovered. [`Tenants::configure`] must follow.
    pub fn new(
        boards: BTreeMap<TenantId, BoardFile>,
        stored_listeners: BTreeMap<TenantId, OwnedFd>,
    ) -> Self {
        Self { tenants: BTreeMap::new(), boards, stored_listeners }
    }

    /// Opens and closes sockets to match the `settings`.
    pub fn configure(&mut self, settings: &Settings, around: &Surroundings<'_>) {
        let wanted: BTreeMap<_, _> =
            settings.tenants.iter().map(|(name, it)| (TenantId::of(name), (name, it))).collect();
        let stays = |id: &TenantId, tenant: &Tenant| {
            wanted.get(id).is_some_and(|(_, it)| it.socket == tenant.listener.path())
        };
        let (staying, going) =
            std::mem::take(&mut self.tenants).into_iter().partition(|(id, it)| stays(id, it));
        self.tenants = staying;
        BTreeMap::into_values(going)
            .for_each(|it| it.listener.close(around.manager, around.registry));

        // These go first, since another tenant may have been given their paths.
        for (id, fd) in std::mem::take(&mut self.stored_listeners) {
            if wanted.get(&id).is_some_and(|(_, it)| !Listener::is_elsewhere(&fd, &it.socket)) {
                self.stored_listeners.insert(id, fd);
            } else {
                Listener::of_stored(id, fd).close(around.manager, around.registry);
            }
        }

        for (&id, &(name, settings)) in &wanted {
            let tenant = self.tenants.entry(id).or_insert_with(|| {
                let stored = self.stored_listeners.remove(&id);
                let listener = Listener::new(&settings.socket, Some(id), stored);
                Tenant { name: name.clone(), listener }
            });
            tenant.listener.set_group(settings.group.clone());
        }
        self.boards.retain(|&id, _| {
            let is_wanted = wanted.contains_key(&id);
            if !is_wanted {
                around.engine.remove_board(id);
                around.manager.remove(&Kept::Board.name(Some(id)));
            }
            is_wanted
        });
        self.mend(around);
    }

    /// Makes each socket's file if it is new or lost.
    pub fn mend(&mut self, around: &Surroundings<'_>) {
        for tenant in self.tenants.values_mut() {
            tenant.listener.mend(around.manager, around.registry, around.post);
        }
    }

    /// A tenant's board, which is made for its first socket.
    pub fn board(
        &mut self,
        id: TenantId,
        engine: &Conductor,
        manager: &dyn ServiceManager,
    ) -> anyhow::Result<&BoardFile> {
        let vacancy = match self.boards.entry(id) {
            Entry::Occupied(known) => return Ok(known.into_mut()),
            Entry::Vacant(vacancy) => vacancy,
        };
        let board = BoardFile::create().context("cannot make a tenant's board")?;
        engine.add_board(id, board.memory());
        let lodged = manager.lodge(&Kept::Board.name(Some(id)), &[board.file.as_fd()]);
        lodged.inspect_err(|_| engine.remove_board(id)).context("cannot keep a tenant's board")?;
        Ok(vacancy.insert(board))
    }

    /// How many places in the descriptor store they may take.
    pub fn descriptors(&self) -> usize {
        2 * self.tenants.len()
    }

    pub fn listener(&self, id: TenantId) -> Option<&Listener> {
        self.tenants.get(&id).map(|tenant| &tenant.listener)
    }

    /// Why some tenants' new clients cannot attach.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        let describe =
            |it: &Tenant| Some(format!("tenant {}: {}", it.name, it.listener.problem()?));
        self.tenants.values().filter_map(describe)
    }
}
