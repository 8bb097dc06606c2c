//! An HCA's table of memory regions.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use rds_proto::client::{Access, Cookie, Direction};
use rds_proto::memory::Span;
use rdsd_base::{LocalKey, Registrar, Registration, RegistrationError, WorkRequest};
use rdsd_store::Memory;

struct Registered {
    memory: Memory,
    range: Range<usize>,
    remote: Option<Access>,
}

/// Registers memory, and makes READs and WRITEs by copying. It checks keys as an HCA would.
pub struct FakeHca {
    /// The next key, and the regions by theirs.
    table: Mutex<(u32, BTreeMap<u32, Arc<Registered>>)>,
    can_spare: bool,
    is_worker_running: AtomicBool,
}

/// See [`FakeHca::run_worker`].
struct WorkerRun<'a>(&'a FakeHca);

impl Drop for WorkerRun<'_> {
    fn drop(&mut self) {
        self.0.is_worker_running.store(false, Relaxed);
    }
}

struct Handle {
    hca: Arc<FakeHca>,
    key: u32,
    registered: Arc<Registered>,
}

impl FakeHca {
    /// One with nothing registered, whose keys count up from `first_key`. Unless it
    /// `can_spare` memory, it is asked to register only what cannot be done without.
    pub fn new(first_key: u32, can_spare: bool) -> Arc<Self> {
        let table = Mutex::new((first_key, BTreeMap::new()));
        Arc::new(Self { table, can_spare, is_worker_running: AtomicBool::new(false) })
    }

    /// Until the result is dropped, any call that would wait for a device is a panic.
    pub fn run_worker(&self) -> impl Drop {
        self.is_worker_running.store(true, Relaxed);
        WorkerRun(self)
    }

    fn wait_for_device(&self) {
        // A worker that is killed drops what it holds.
        let is_allowed = !self.is_worker_running.load(Relaxed) || std::thread::panicking();
        assert!(is_allowed, "a worker waits for the HCA");
    }

    /// How many regions are registered.
    pub fn registrations(&self) -> usize {
        self.table.lock().1.len()
    }

    /// The memory that a key names.
    pub fn bytes_of(key: &LocalKey) -> Span<'_> {
        let Registered { memory, range, .. } = key.downcast_ref().expect("a key of a fake HCA");
        memory.bytes().slice(range.start, range.len())
    }

    /// Carries out a peer's `request` on this HCA's memory, and says whether it was allowed.
    pub fn serve(&self, request: &WorkRequest) -> bool {
        let Some(ours) = self.table.lock().1.get(&request.remote_key).cloned() else {
            return false;
        };
        let (start, bytes) = (request.remote_address as usize, request.range.len());
        if !ours.remote.is_some_and(|access| access.allows(request.direction))
            || start.saturating_add(bytes) > ours.range.len()
        {
            return false;
        }
        let theirs = Self::bytes_of(&request.local).slice(request.range.start, bytes);
        let ours = ours.memory.bytes().slice(ours.range.start + start, bytes);
        match request.direction {
            Direction::Read => theirs.copy_from(ours),
            Direction::Write => ours.copy_from(theirs),
        }
        true
    }
}

impl Registrar for FakeHca {
    fn register(
        self: Arc<Self>,
        memory: &Memory,
        range: Range<usize>,
        remote: Option<Access>,
    ) -> Result<Box<dyn Registration>, RegistrationError> {
        self.wait_for_device();
        let registered = Arc::new(Registered { memory: memory.clone(), range, remote });
        let mut table = self.table.lock();
        let key = table.0;
        table.0 = key.wrapping_add(1);
        table.1.insert(key, registered.clone());
        Ok(Box::new(Handle { hca: self.clone(), key, registered }))
    }

    fn can_spare(&self, _: u64) -> bool {
        self.can_spare
    }
}

impl Registration for Handle {
    fn cookie(&self) -> Cookie {
        Cookie::new(self.key, 0)
    }

    fn local_key(&self) -> Result<LocalKey, RegistrationError> {
        Ok(self.registered.clone())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.registered.remote.is_some() {
            self.hca.wait_for_device();
        }
        self.hca.table.lock().1.remove(&self.key);
    }
}
