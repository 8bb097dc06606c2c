//! Starts to resolve routes, on a thread of its own because ibacm may keep the caller waiting.

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use rds_verbs::CmId;
use rdsd_base::{LinkError, LinkId};
use rdsd_queues::Wake;
use rdsd_store::MAX_SESSIONS;

use super::fault::RdmaFault;
use crate::Errands;

type Failure = (LinkId, rds_verbs::Error);

pub struct Routes {
    thread: Errands,
    failures: (mpsc::Sender<Failure>, mpsc::Receiver<Failure>),
    wake: Wake,
}

impl Routes {
    pub fn start(wake: &Wake) -> io::Result<Self> {
        let thread = Errands::start("rdsd-routes")?;
        Ok(Self { thread, failures: mpsc::channel(), wake: wake.clone() })
    }

    /// Either a CM event follows, or [`Routes::next_failure`] names the link.
    pub fn resolve(&self, id: LinkId, cm: &CmId, timeout: Duration) -> Result<(), LinkError> {
        // While the thread hangs, each redial would add one more.
        if self.thread.waiting() >= MAX_SESSIONS {
            return Err(RdmaFault::RouteTimeout.into());
        }
        let resolver = cm.route_resolver().map_err(RdmaFault::of_call)?;
        let (failures, wake) = (self.failures.0.clone(), self.wake.clone());
        let errand = move || {
            if resolver.resolve(timeout).is_err_and(|error| failures.send((id, error)).is_ok()) {
                wake();
            }
        };
        self.thread.add(Duration::ZERO, Box::new(errand));
        Ok(())
    }

    pub fn next_failure(&self) -> Option<(LinkId, LinkError)> {
        self.failures.1.try_recv().ok().map(|(id, error)| (id, RdmaFault::of_call(error)))
    }
}
