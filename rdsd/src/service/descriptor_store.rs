//! The supervisor's descriptor store.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::stat::fstat;
use rdsd_sys::without_lingering;
use slab::Slab;

/// `exec` fails if an environment variable is longer than 128 KiB.
const MAX_NAMES_BYTES: usize = (128 << 10) - "LISTEN_FDNAMES=".len();

/// Device, inode and access mode.
type Identity = (u64, u64, i32);

#[derive(Debug)]
struct Entry {
    name: String,
    identity: Identity,
    can_hang_up: bool,
    fd: OwnedFd,
}

/// Named descriptors. Its own descriptor polls as readable while one of them has hung up.
#[derive(Debug)]
pub struct DescriptorStore {
    capacity: usize,
    entries: Slab<Entry>,
    by_name: HashMap<String, Vec<usize>>,
    identities: HashSet<Identity>,
    names_bytes: usize,
    hangups: Epoll,
}

impl DescriptorStore {
    pub fn new(capacity: usize) -> io::Result<Self> {
        Ok(Self {
            capacity,
            entries: Slab::new(),
            by_name: HashMap::new(),
            identities: HashSet::new(),
            names_bytes: 0,
            hangups: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?,
        })
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Keeps `fd`, unless it is held already.
    pub fn add(&mut self, name: &str, fd: OwnedFd) -> io::Result<()> {
        let file = fstat(&fd)?;
        let access = fcntl(&fd, FcntlArg::F_GETFL)? & OFlag::O_ACCMODE.bits();
        let identity = (file.st_dev, file.st_ino, access);
        if self.identities.contains(&identity) {
            return Ok(());
        }
        if self.entries.len() == self.capacity || self.names_bytes + name.len() >= MAX_NAMES_BYTES {
            return Err(io::Error::other("the descriptor store is full"));
        }
        let key = self.entries.vacant_key();
        let can_hang_up =
            match self.hangups.add(&fd, EpollEvent::new(EpollFlags::empty(), key as u64)) {
                Ok(()) => true,
                // A memfd cannot be polled.
                Err(Errno::EPERM) => false,
                Err(errno) => return Err(errno.into()),
            };
        self.entries.insert(Entry { name: name.to_owned(), identity, can_hang_up, fd });
        self.by_name.entry(name.to_owned()).or_default().push(key);
        self.identities.insert(identity);
        self.names_bytes += name.len() + 1;
        Ok(())
    }

    /// Closes everything of that name.
    pub fn remove(&mut self, name: &str) {
        for key in self.by_name.remove(name).unwrap_or_default() {
            self.close(key);
        }
    }

    /// Closes the connections whose other end is gone.
    pub fn drop_hung_up(&mut self) -> io::Result<()> {
        let mut events = [EpollEvent::empty(); 256];
        loop {
            let count = self.hangups.wait(&mut events, EpollTimeout::ZERO)?;
            if count == 0 {
                return Ok(());
            }
            events[..count].iter().for_each(|event| self.close(event.data() as usize));
        }
    }

    fn close(&mut self, key: usize) {
        let entry = self.entries.remove(key);
        // Closing is not enough: epoll keeps watching while the daemon has its own copy open. This
        // fails for a memfd, which was never watched.
        let _ = self.hangups.delete(&entry.fd);
        self.identities.remove(&entry.identity);
        self.names_bytes -= entry.name.len() + 1;
        if let Some(keys) = self.by_name.get_mut(&entry.name) {
            keys.retain(|&other| other != key);
            if keys.is_empty() {
                self.by_name.remove(&entry.name);
            }
        }
        // A client may have left descriptors in its connection, and this copy may be the last.
        if entry.can_hang_up {
            without_lingering(|| drop(entry));
        }
    }

    pub fn descriptors(&self) -> Vec<(&str, BorrowedFd<'_>)> {
        self.entries.iter().map(|(_, entry)| (entry.name.as_str(), entry.fd.as_fd())).collect()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }
}

impl AsFd for DescriptorStore {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.hangups.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use nix::sys::memfd::{MFdFlags, memfd_create};

    use super::*;

    fn memfd() -> OwnedFd {
        memfd_create("test", MFdFlags::MFD_CLOEXEC).unwrap()
    }

    fn names(store: &DescriptorStore) -> Vec<&str> {
        store.descriptors().into_iter().map(|(name, _)| name).collect()
    }

    #[test]
    fn a_hang_up_drops_the_connection_and_keeps_its_mapping() {
        let mut store = DescriptorStore::new(8).unwrap();
        let (ours, theirs) = UnixStream::pair().unwrap();
        store.add("a", ours.try_clone().unwrap().into()).unwrap();
        store.add("a", memfd()).unwrap();
        store.drop_hung_up().unwrap();
        assert_eq!(names(&store), ["a", "a"]);
        theirs.shutdown(std::net::Shutdown::Both).unwrap();
        store.drop_hung_up().unwrap();
        assert_eq!(names(&store), ["a"]);
        store.remove("a");
        assert_eq!((names(&store).len(), store.names_bytes, store.by_name.len()), (0, 0, 0));
    }

    #[test]
    fn a_descriptor_added_again_is_kept_once() {
        let mut store = DescriptorStore::new(8).unwrap();
        let file = memfd();
        store.add("a", file.try_clone().unwrap()).unwrap();
        store.add("b", file).unwrap();
        assert_eq!(names(&store), ["a"]);
    }

    #[test]
    fn a_full_store_refuses_until_something_is_removed() {
        let mut store = DescriptorStore::new(1).unwrap();
        store.add("a", memfd()).unwrap();
        assert!(store.add("b", memfd()).is_err());
        store.remove("a");
        store.add("b", memfd()).unwrap();
    }

    #[test]
    fn names_never_outgrow_what_exec_takes() {
        let mut store = DescriptorStore::new(1000).unwrap();
        let kept = (0..600).filter(|i| store.add(&format!("{i:255}"), memfd()).is_ok()).count();
        assert_eq!(kept, 511);
    }
}
