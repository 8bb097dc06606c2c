//! The hosts with which a link has lately failed over keys. Most have no session to show that.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rds_proto::Host;
use rdsd_base::LinkError;

const SHOWN_FOR: Duration = Duration::from_secs(60);
/// Anyone can add one, so the oldest makes room.
const MAX_HOSTS: usize = 32;

#[derive(Default)]
pub(super) struct KeyTroubles(BTreeMap<Host, (LinkError, Instant)>);

impl KeyTroubles {
    /// Keeps `cause` if it is about keys. Says whether it is news.
    pub fn note(&mut self, host: Host, cause: &LinkError, now: Instant) -> bool {
        if !cause.is_about_keys() {
            return true;
        }
        let is_news = self.latest(host, now).is_none_or(|it| it.to_string() != cause.to_string());
        self.0.insert(host, (cause.clone(), now));
        let oldest = self.0.iter().min_by_key(|(_, (_, at))| *at).map(|(&host, _)| host);
        oldest.filter(|_| self.0.len() > MAX_HOSTS).inspect(|host| _ = self.0.remove(host));
        is_news
    }

    pub fn forget(&mut self, host: Host) {
        self.0.remove(&host);
    }

    pub fn latest(&self, host: Host, now: Instant) -> Option<LinkError> {
        self.0.get(&host).filter(|(_, at)| now < *at + SHOWN_FOR).map(|(cause, _)| cause.clone())
    }

    /// What status shows.
    pub fn problems(&self, now: Instant) -> impl Iterator<Item = String> {
        let describe =
            move |&host| Some(format!("no link with {host}: {}", self.latest(host, now)?));
        self.0.keys().filter_map(describe)
    }
}
