//! Lets workers see that the host's addresses have changed, and ask the conductor about one.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use rds_proto::Host;
use rdsd_base::Errand;

use crate::netlink::Notices;
use crate::post::Post;

/// An address, and what to do once the engine knows the truth about it.
pub(super) type Question = (Host, Errand);

pub(super) struct Lookout {
    notices: Notices,
    /// Set from before the notices are taken until the engine has been told what they were about.
    is_scanning: AtomicBool,
    /// A socket has one at most.
    questions: Mutex<Vec<Question>>,
    /// Set when a path has fallen silent.
    doubts_carriers: AtomicBool,
    post: Arc<Post>,
}

impl Lookout {
    pub fn open(post: Arc<Post>) -> io::Result<Self> {
        let (is_scanning, questions, doubts_carriers) = Default::default();
        Ok(Self { notices: Notices::open()?, is_scanning, questions, doubts_carriers, post })
    }

    /// Takes the notices. `scan` must tell the engine of the host's addresses.
    pub fn scanning(&self, scan: impl FnOnce()) {
        self.is_scanning.store(true, SeqCst);
        self.notices.discard();
        scan();
        self.is_scanning.store(false, SeqCst);
    }

    pub fn take_doubt(&self) -> bool {
        self.doubts_carriers.swap(false, SeqCst)
    }

    pub fn take_questions(&self) -> Vec<Question> {
        std::mem::take(&mut self.questions.lock())
    }
}

impl rdsd_engine::Lookout for Lookout {
    fn has_news(&self) -> bool {
        // In the other order, a scan that began between the two would be missed.
        self.notices.are_waiting() || self.is_scanning.load(SeqCst)
    }

    fn inquire(&self, host: Host, then: Errand) {
        self.questions.lock().push((host, then));
        self.post.conductor.wake();
    }

    fn check_carriers(&self) {
        if !self.doubts_carriers.swap(true, SeqCst) {
            self.post.conductor.wake();
        }
    }
}

impl AsFd for Lookout {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notices.as_fd()
    }
}
