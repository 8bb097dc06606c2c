//! Large payloads that are sent straight from their sender's ring.
//!
//! The log keeps room for such a payload, but leaves it empty. The ring's space goes back to the
//! client when the last [`Loan`] on it is dropped: the log's at the ack, and a link's once it has
//! finished reading. If that takes too long, the loans are *recalled*: their holders copy them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use parking_lot::Mutex;
use rds_proto::client::{Ledger, LedgerEntry, RING_BYTES, SEND_RING_OFFSET};
use rds_proto::memory::View;
use rdsd_store::Memory;

use crate::{LocalKey, Registrar, Registration, RegistrationError, Waker};

/// The ring as one HCA knows it.
struct RegisteredRing {
    registrar: Arc<dyn Registrar>,
    registration: Box<dyn Registration>,
}

/// Keeps account of what is lent from one socket's send ring.
pub struct Lender {
    mapping: Memory,
    worker: Arc<Waker>,
    ledger: Ledger,
    registered: Mutex<Option<RegisteredRing>>,
}

impl Lender {
    /// For the socket that has this `mapping`. Its `worker` is woken when a recalled loan ends.
    pub fn new(mapping: Memory, worker: Arc<Waker>) -> Arc<Self> {
        let (ledger, registered) = Default::default();
        Arc::new(Self { mapping, worker, ledger, registered })
    }

    /// The bytes at `range` of the ring, if they lie within it.
    pub fn bytes(&self, range: Range<usize>) -> Option<View<'_>> {
        let ring = self.mapping.bytes().slice(SEND_RING_OFFSET, RING_BYTES);
        (range.end <= RING_BYTES).then(|| ring.slice(range.start, range.len()).view())
    }

    /// Socket's worker: lends the payload at `range` of the record that follows position `read`.
    /// For a queue pair, `key` is what [`Lender::key_for`] gave.
    #[inline]
    pub fn lend(self: &Arc<Self>, read: u64, range: Range<usize>, key: Option<LocalKey>) -> Loan {
        Loan { lender: Arc::clone(self), entry: self.ledger.open(read), range, key }
    }

    /// A read position that comes before every loan, if there is any.
    #[inline]
    pub fn oldest(self: &Arc<Self>) -> Option<u64> {
        // Each loan holds a reference, and drops it last.
        if Arc::strong_count(self) == 1 {
            fence(Acquire);
            return None;
        }
        self.ledger.oldest()
    }

    /// Whether the ring's space is wanted back, so that nothing more may be lent.
    #[inline]
    pub fn is_recalling(&self) -> bool {
        self.ledger.is_recalling()
    }

    /// Socket's worker: sets [`Lender::is_recalling`]. After setting it, ask for the oldest again.
    pub fn set_recalling(&self, is_recalling: bool) {
        self.ledger.set_recalling(is_recalling);
    }

    /// How the HCA of `registrar` names the ring, if it is registered there.
    pub fn key_for(&self, registrar: &Arc<dyn Registrar>) -> Option<LocalKey> {
        let registered = self.registered.lock();
        let known = registered.as_ref().filter(|it| Arc::ptr_eq(&it.registrar, registrar))?;
        known.registration.local_key().ok()
    }

    /// Whether the ring is registered with any HCA. Its pages must not be replaced while it is.
    pub fn is_registered(&self) -> bool {
        self.registered.lock().is_some()
    }

    /// Conductor: registers the ring with an HCA, which is slow.
    pub fn register(&self, registrar: Arc<dyn Registrar>) -> Result<(), RegistrationError> {
        let ring = SEND_RING_OFFSET..SEND_RING_OFFSET + RING_BYTES;
        let registration = Arc::clone(&registrar).register(&self.mapping, ring, None)?;
        let former = self.registered.lock().replace(RegisteredRing { registrar, registration });
        drop(former);
        Ok(())
    }

    /// Conductor: undoes [`Lender::register`]. A loan's key keeps the memory registered for itself.
    pub fn deregister(&self) {
        let former = self.registered.lock().take();
        drop(former);
    }
}

/// A payload in a send ring. The client cannot reuse its space while this or a clone lives. It can
/// still overwrite it, which harms only its own message.
pub struct Loan {
    lender: Arc<Lender>,
    entry: LedgerEntry,
    range: Range<usize>,
    key: Option<LocalKey>,
}

impl Loan {
    /// Where the payload lies in the ring.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// The bytes at a part of [`Loan::range`].
    #[inline]
    pub fn bytes(&self, range: Range<usize>) -> View<'_> {
        self.lender.bytes(range).expect("a loan lies in its ring")
    }

    /// How the link's HCA names the ring.
    pub fn key(&self) -> Option<&LocalKey> {
        self.key.as_ref()
    }

    /// Whether it lies in the ring of `lender`.
    pub fn is_from(&self, lender: &Lender) -> bool {
        std::ptr::eq(&*self.lender, lender)
    }

    /// Whether its sender is waiting for the ring's space.
    pub fn is_recalled(&self) -> bool {
        self.lender.is_recalling()
    }
}

impl Clone for Loan {
    #[inline]
    fn clone(&self) -> Self {
        self.lender.ledger.share(self.entry);
        let (lender, key) = (Arc::clone(&self.lender), self.key.clone());
        Self { lender, entry: self.entry, range: self.range(), key }
    }
}

impl Drop for Loan {
    #[inline]
    fn drop(&mut self) {
        if self.lender.ledger.end(self.entry) {
            self.lender.worker.wake();
        }
    }
}

impl std::fmt::Debug for Loan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Loan({:?})", self.range)
    }
}
