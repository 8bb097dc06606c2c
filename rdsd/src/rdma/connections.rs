//! The CM's handshake, in both roles.

use std::collections::HashMap;
use std::time::Instant;

use rds_proto::Host;
use rds_proto::wire::{PrivateData, Violation};
use rds_verbs::{
    CmChannel, CmEventKind, CmId, ConnectParams, ConnectRequest, DeviceId, PeerData, ReadDepths,
};

use super::crossing::{self, Progress, Verdict};
use super::devices::Devices;
use super::established::Established;
use super::link::RdmaLink;
use super::listeners::service_address;
use super::next_token;
use crate::link::{Admission, LinkError, LinkId, SessionKey, Surroundings, Switchboard};

/// The most retries. For a missing receive it means for ever, which is RDS's flow control.
const RETRIES: u8 = 7;
/// 0.32 ms. The default, 655 ms, outlasts a kernel peer's patience.
const MIN_RNR_TIMER: u8 = 10;

/// What a step may use.
pub struct Scene<'a> {
    pub around: &'a Surroundings,
    pub devices: &'a mut Devices,
    pub board: &'a mut dyn Switchboard,
    pub now: Instant,
}

impl Scene<'_> {
    fn deadline(&self) -> Instant {
        self.now + self.around.settings.timeouts.connect
    }

    fn new_link(
        &mut self,
        id: LinkId,
        cm: &CmId,
        worker: usize,
    ) -> Result<(Box<RdmaLink>, ReadDepths), LinkError> {
        let hca = cm.device().and_then(|(device, _)| self.devices.get(device));
        let hca = hca.ok_or_else(|| LinkError::lost("the path uses an HCA that is not open"))?;
        let link =
            hca.new_link(id, cm, worker, self.around, self.board).map_err(LinkError::Lost)?;
        Ok((Box::new(link), hca.read_depths()))
    }
}

/// A peer's request that has passed every check.
struct Request {
    cm: CmId,
    reply: PrivateData,
    reads: ReadDepths,
}

enum Step {
    ResolvingAddress,
    ResolvingRoute,
    Requested(Box<RdmaLink>),
    Accepted(Box<RdmaLink>),
}

/// A link that is being made. There is at most one for each session.
struct Attempt {
    id: LinkId,
    step: Step,
    cm: CmId,
    worker: usize,
    deadline: Instant,
    /// The peer's request, if it crossed ours and waits for the outcome.
    held: Option<Request>,
}

enum Outcome {
    Pending(Step),
    Established(Box<RdmaLink>),
}

/// See the module's description.
pub struct Connections {
    attempts: HashMap<SessionKey, Attempt>,
    attempt_keys: HashMap<LinkId, SessionKey>,
    pub established: Established,
}

impl Connections {
    pub fn new() -> Self {
        Self {
            attempts: HashMap::new(),
            attempt_keys: HashMap::new(),
            established: Established::new(),
        }
    }

    /// Whether a link is being made for `key`.
    pub fn is_attempting(&self, key: SessionKey) -> bool {
        self.attempts.contains_key(&key)
    }

    /// The established links on a device.
    pub fn count_on(&self, device: DeviceId) -> usize {
        let places = self.established.live().filter_map(|(_, _, place)| place);
        places.filter(|&(on, _)| on == device).count()
    }

    /// The CM id of an attempt or a link.
    pub fn cm(&self, id: LinkId) -> Option<&CmId> {
        match self.attempt_keys.get(&id) {
            Some(key) => self.attempts.get(key).map(|attempt| &attempt.cm),
            None => self.established.cm(id),
        }
    }

    /// Starts to resolve the peer's address.
    pub fn dial(&mut self, key: SessionKey, worker: usize, channel: &CmChannel, scene: &mut Scene) {
        let id = LinkId(next_token());
        let started = CmId::new(channel, id.0).and_then(|cm| {
            if key.tos != 0 {
                cm.set_tos(key.tos)?;
            }
            let timeout = scene.around.settings.timeouts.connect;
            cm.resolve_address(key.local.with_port(0), service_address(key.remote), timeout)?;
            Ok(cm)
        });
        match started {
            Ok(cm) => {
                let (step, deadline) = (Step::ResolvingAddress, scene.deadline());
                self.insert(key, Attempt { id, step, cm, worker, deadline, held: None });
            }
            Err(error) => scene.board.failed(key, LinkError::lost(error)),
        }
    }

    /// Answers a request that came to the listener at `local`.
    pub fn request(&mut self, local: Host, request: ConnectRequest, scene: &mut Scene) {
        let ConnectRequest { id: cm, peer } = request;
        // Until it is accepted, its events must not pass for the listener's.
        cm.set_token(0);
        let Some(remote) = cm.peer_address() else { return refuse(cm) };
        let remote = Host::new(remote.ip(), local.scope());
        let reply = match read_private_data(&peer, local, remote).and_then(|data| data.reply()) {
            Ok(reply) => reply,
            Err(violation) => {
                scene.board.violation(remote, violation);
                return refuse(cm);
            }
        };
        let key = SessionKey { local, remote, tos: reply.tos };
        let Admission::Admitted { worker } = scene.board.admit(key) else { return refuse(cm) };
        let request = Request { cm, reply, reads: peer.reads };
        if let Some(ours) = self.attempts.get_mut(&key) {
            let progress = match ours.step {
                Step::ResolvingAddress | Step::ResolvingRoute => Progress::Resolving,
                Step::Requested(_) => Progress::Requested,
                Step::Accepted(_) => Progress::Accepted,
            };
            let verdict = crossing::settle(progress, local < remote);
            tracing::debug!("{key}: requests crossed while {progress:?}: {verdict:?}");
            if verdict == Verdict::Hold {
                ours.held.replace(request).into_iter().for_each(|older| refuse(older.cm));
                return;
            }
        }
        self.remove(key);
        self.accept(key, worker, request, scene);
    }

    fn accept(&mut self, key: SessionKey, worker: usize, request: Request, scene: &mut Scene) {
        let Request { cm, reply, reads: offered } = request;
        let id = LinkId(next_token());
        cm.set_token(id.0);
        let accepted = scene.new_link(id, &cm, worker).and_then(|(link, ours)| {
            let reads = ReadDepths {
                responder_resources: ours.responder_resources.min(offered.responder_resources),
                initiator_depth: ours.initiator_depth.min(offered.initiator_depth),
            };
            link.pair().activate(&cm, MIN_RNR_TIMER, Some(reads)).map_err(LinkError::lost)?;
            cm.accept(link.pair(), &params(&reply.encode(), reads)).map_err(LinkError::lost)?;
            Ok(link)
        });
        match accepted {
            Ok(link) => {
                let (step, deadline) = (Step::Accepted(link), scene.deadline());
                self.insert(key, Attempt { id, step, cm, worker, deadline, held: None });
            }
            Err(error) => {
                refuse(cm);
                scene.board.failed(key, error);
            }
        }
    }

    /// Handles a CM event of an attempt or a link.
    pub fn event(&mut self, id: LinkId, event: CmEventKind, scene: &mut Scene) {
        if let Some(reason) = failure(&event) {
            self.end(id, &reason, scene);
            if matches!(event, CmEventKind::Disconnected) {
                self.established.finish(id);
            }
            return;
        }
        let key = self.attempt_keys.get(&id).copied();
        let Some((key, attempt)) = key.and_then(|key| Some((key, self.remove(key)?))) else {
            return;
        };
        let Attempt { step, cm, worker, mut deadline, held, .. } = attempt;
        let timeout = scene.around.settings.timeouts.connect;
        let outcome = match (step, event) {
            (Step::ResolvingAddress, CmEventKind::AddressResolved) => {
                deadline = scene.deadline();
                let started = cm.resolve_route(timeout).map_err(LinkError::lost);
                started.map(|()| Outcome::Pending(Step::ResolvingRoute))
            }
            (Step::ResolvingRoute, CmEventKind::RouteResolved) => {
                deadline = scene.deadline();
                scene.new_link(id, &cm, worker).and_then(|(link, reads)| {
                    let data = PrivateData::request(key.local.ip(), key.remote.ip(), key.tos);
                    cm.connect(link.pair(), &params(&data.encode(), reads))
                        .map_err(LinkError::lost)?;
                    Ok(Outcome::Pending(Step::Requested(link)))
                })
            }
            (Step::Requested(link), CmEventKind::ConnectResponse(peer)) => {
                confirm(key, &cm, &link, &peer).map(|()| Outcome::Established(link))
            }
            (Step::Accepted(link), CmEventKind::Established) => Ok(Outcome::Established(link)),
            (step, _) => Ok(Outcome::Pending(step)),
        };
        match outcome {
            Ok(Outcome::Pending(step)) => {
                self.insert(key, Attempt { id, step, cm, worker, deadline, held });
            }
            Ok(Outcome::Established(mut link)) => {
                held.into_iter().for_each(|request| refuse(request.cm));
                link.farewell = Some(self.established.insert(id, key, cm, &scene.around.wake));
                scene.board.established(key, id, link);
            }
            Err(error) => {
                drop(cm);
                self.give_up(key, worker, held, error, scene);
            }
        }
    }

    /// Fails an attempt, or reports a link as lost.
    pub fn end(&mut self, id: LinkId, reason: &str, scene: &mut Scene) {
        if let Some(&key) = self.attempt_keys.get(&id) {
            if let Some((worker, held)) = self.remove(key).map(|ours| (ours.worker, ours.held)) {
                self.give_up(key, worker, held, LinkError::lost(reason), scene);
            }
        } else {
            self.established.report_lost(id, reason, scene.board);
        }
    }

    /// Ends every attempt and link that `affected` picks, by its session and its HCA and port.
    pub fn end_where(
        &mut self,
        affected: impl Fn(SessionKey, Option<(DeviceId, u8)>) -> bool,
        reason: &str,
        scene: &mut Scene,
    ) {
        let mut ids = Vec::new();
        for (&key, attempt) in &mut self.attempts {
            attempt.held.take_if(|request| affected(key, request.cm.device()));
            ids.extend(affected(key, attempt.cm.device()).then_some(attempt.id));
        }
        let links = self.established.live().filter(|&(_, key, place)| affected(key, place));
        ids.extend(links.map(|(id, ..)| id));
        ids.into_iter().for_each(|id| self.end(id, reason, scene));
    }

    fn give_up(
        &mut self,
        key: SessionKey,
        worker: usize,
        held: Option<Request>,
        error: LinkError,
        scene: &mut Scene,
    ) {
        match held {
            Some(request) => self.accept(key, worker, request, scene),
            None => scene.board.failed(key, error),
        }
    }

    /// Fails the attempts that are overdue, and returns the next deadline.
    pub fn expire(&mut self, scene: &mut Scene) -> Option<Instant> {
        let overdue = self.attempts.values().filter(|attempt| attempt.deadline <= scene.now);
        let overdue = overdue.map(|attempt| match attempt.step {
            Step::ResolvingAddress => (attempt.id, "timed out resolving the peer's address"),
            Step::ResolvingRoute => (attempt.id, "timed out resolving the route"),
            Step::Requested(_) => (attempt.id, "the peer did not answer the request in time"),
            Step::Accepted(_) => (attempt.id, "the peer did not confirm the connection in time"),
        });
        for (id, reason) in overdue.collect::<Vec<_>>() {
            self.end(id, reason, scene);
        }
        self.attempts.values().map(|attempt| attempt.deadline).min()
    }

    fn insert(&mut self, key: SessionKey, attempt: Attempt) {
        self.attempt_keys.insert(attempt.id, key);
        self.attempts.insert(key, attempt);
    }

    fn remove(&mut self, key: SessionKey) -> Option<Attempt> {
        let attempt = self.attempts.remove(&key)?;
        self.attempt_keys.remove(&attempt.id);
        Some(attempt)
    }
}

/// Rejects without data: most values would leave a kernel connecting for ever.
pub fn refuse(cm: CmId) {
    // It fails if the peer has given up already.
    let _ = cm.reject();
}

fn params(private_data: &[u8], reads: ReadDepths) -> ConnectParams<'_> {
    ConnectParams { private_data, reads, retry_count: RETRIES, rnr_retry_count: RETRIES }
}

fn read_private_data(peer: &PeerData, local: Host, remote: Host) -> Result<PrivateData, Violation> {
    let data = PrivateData::decode(&peer.private_data, local.ip().is_ipv6())?;
    data.check_addresses(remote.ip(), local.ip())?;
    Ok(data)
}

/// Checks the peer's response, and completes the handshake.
fn confirm(key: SessionKey, cm: &CmId, link: &RdmaLink, peer: &PeerData) -> Result<(), LinkError> {
    read_private_data(peer, key.local, key.remote)?.check_reply_version()?;
    link.pair().activate(cm, MIN_RNR_TIMER, None).map_err(LinkError::lost)?;
    cm.establish().map_err(LinkError::lost)
}

/// Why `event` ends its attempt or link, if it does.
fn failure(event: &CmEventKind) -> Option<String> {
    Some(match event {
        CmEventKind::AddressError(cause) => format!("cannot resolve the peer's address: {cause}"),
        CmEventKind::RouteError(cause) => format!("cannot resolve a route to the peer: {cause}"),
        CmEventKind::ConnectError(cause) => format!("the handshake failed: {cause}"),
        CmEventKind::Unreachable(cause) => format!("the peer is unreachable: {cause}"),
        CmEventKind::Rejected(reason) => format!("rejected: {reason}"),
        CmEventKind::Disconnected => "the peer disconnected".into(),
        CmEventKind::DeviceRemoval => "the HCA was removed".into(),
        CmEventKind::AddressChange => "the address moved to another port".into(),
        CmEventKind::AddressResolved
        | CmEventKind::RouteResolved
        | CmEventKind::ConnectRequest(_)
        | CmEventKind::ConnectResponse(_)
        | CmEventKind::Established
        | CmEventKind::TimewaitExit
        | CmEventKind::Other(_) => return None,
    })
}
