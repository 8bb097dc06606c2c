//! The CM's handshake, in both roles.

use std::collections::HashMap;
use std::time::Instant;

use rds_proto::wire::{PathCall, PrivateData, Violation};
use rds_proto::{Host, Transport};
use rds_verbs::{
    CmChannel, CmEventKind, CmId, ConnectParams, ConnectRequest, DeviceId, PathSettings, PeerData,
    ReadDepths,
};
use rdsd_base::{Admission, Crowd, Decision, Dialler, LinkError, LinkId, LinkKey, Path};
use rdsd_store::{SessionKey, WorkerId};

use super::crossing::{self, Progress, Verdict};
use super::devices::Devices;
use super::established::Established;
use super::fault::RdmaFault;
use super::link::RdmaLink;
use super::listeners::Door;
use super::next_token;
use super::routes::Routes;
use crate::{Conductor, Context};

/// The largest retry count. As an RNR retry count it means for ever, and RDS relies on that for
/// flow control: a sender simply waits until the receiver posts a receive.
const RETRIES: u8 = 7;
/// The most strangers' requests that have a queue pair and wait to be confirmed.
const MAX_UNCONFIRMED: usize = 256;

/// What the connections need in order to handle an event.
pub struct EventContext<'a> {
    pub context: &'a Context,
    pub devices: &'a mut Devices,
    pub conductor: &'a mut dyn Conductor,
    pub now: Instant,
}

impl EventContext<'_> {
    fn deadline(&self) -> Instant {
        self.now + self.context.settings.connect_timeout
    }

    /// The traffic class of a session, unless it is to have the port's default.
    fn traffic_class(&self, key: LinkKey) -> Option<u8> {
        [key.session.tos, self.context.settings.rdma.traffic_class]
            .into_iter()
            .find(|&class| class != 0)
    }

    /// An acceptor would otherwise send as the dialler's request says.
    fn path(&self, key: LinkKey, link: &RdmaLink) -> PathSettings {
        let settings = &self.context.settings.rdma;
        PathSettings {
            has_remote_access: link.has_remote_access,
            rnr_timer: settings.rnr_timer,
            ack_timeout: settings.ack_timeout,
            // As in Linux.
            service_level: (key.session.tos != 0).then_some(key.session.tos & 0xf),
            traffic_class: self.traffic_class(key),
        }
    }

    fn new_link(
        &mut self,
        id: LinkId,
        cm: &CmId,
        worker: WorkerId,
    ) -> Result<(Box<RdmaLink>, ReadDepths), LinkError> {
        let hca = cm.device().and_then(|(device, _)| self.devices.get(device));
        let hca = hca.ok_or(RdmaFault::DeviceNotOpen)?;
        let link = hca.new_link(id, cm, worker, self.context, self.conductor)?;
        Ok((Box::new(link), hca.read_depths()))
    }
}

/// A peer's request that has passed every check.
struct Request {
    cm: CmId,
    reply: Vec<u8>,
    reads: ReadDepths,
}

/// How far the handshake of an attempt has come.
enum Step {
    ResolvingAddress,
    ResolvingRoute,
    Requested(Box<RdmaLink>),
    Accepted(Box<RdmaLink>),
}

/// A link that is being made. There is at most one for each key.
struct Attempt {
    id: LinkId,
    step: Step,
    cm: CmId,
    worker: WorkerId,
    deadline: Instant,
    /// The peer's request, if it crossed ours and waits for the outcome.
    held: Option<Request>,
}

enum Outcome {
    Pending(Step),
    Established(Box<RdmaLink>, Dialler),
}

/// The links that are being made, and the CM ids of those that have been.
pub struct Connections {
    attempts: HashMap<LinkKey, Attempt>,
    attempt_keys: HashMap<LinkId, LinkKey>,
    /// Those of them that are strangers' requests.
    unconfirmed: Crowd,
    routes: Routes,
    pub established: Established,
}

impl Connections {
    pub fn new(routes: Routes) -> Self {
        Self {
            attempts: HashMap::new(),
            attempt_keys: HashMap::new(),
            unconfirmed: Crowd::default(),
            routes,
            established: Established::new(),
        }
    }

    /// Whether a link is being made for `key`.
    pub fn is_attempting(&self, key: LinkKey) -> bool {
        self.attempts.contains_key(&key)
    }

    /// The established links on a device.
    pub fn count_on(&self, device: DeviceId) -> usize {
        let hca_ports = self.established.live().filter_map(|(_, _, hca_port)| hca_port);
        hca_ports.filter(|&(on, _)| on == device).count()
    }

    /// The CM id of an attempt or a link.
    pub fn cm(&self, id: LinkId) -> Option<&CmId> {
        match self.attempt_keys.get(&id) {
            Some(key) => self.attempts.get(key).map(|attempt| &attempt.cm),
            None => self.established.cm(id),
        }
    }

    /// Starts to resolve the peer's address.
    pub fn dial(
        &mut self,
        key: LinkKey,
        worker: WorkerId,
        channel: &CmChannel,
        cx: &mut EventContext,
    ) {
        let id = LinkId(next_token());
        let started = CmId::new(channel, id.0).and_then(|cm| {
            cx.traffic_class(key).map_or(Ok(()), |class| cm.set_tos(class))?;
            let timeout = cx.context.settings.connect_timeout;
            let door = if key.call.is_some() { Door::Calls } else { Door::Rds };
            cm.resolve_address(key.path.local.with_port(0), door.at(key.path.remote), timeout)?;
            Ok(cm)
        });
        match started {
            Ok(cm) => {
                let (step, deadline) = (Step::ResolvingAddress, cx.deadline());
                self.insert(key, Attempt { id, step, cm, worker, deadline, held: None });
            }
            Err(error) => cx.conductor.failed(key, RdmaFault::of_call(error)),
        }
    }

    /// Answers a request that came to a listener at `local`.
    pub fn request(
        &mut self,
        (local, door): (Host, Door),
        request: ConnectRequest,
        cx: &mut EventContext,
    ) {
        let ConnectRequest { id: cm, peer } = request;
        // The new id starts with the listener's token, and its events must not be taken for those.
        cm.set_token(0);
        let Some(remote) = cm.peer_address() else { return refuse(cm) };
        let remote = Host::new(remote.ip(), local.scope());
        let (key, reply) =
            match read_request(&peer, Path { local, remote, transport: Transport::Rdma }, door) {
                Ok(read) => read,
                Err(violation) => {
                    cx.conductor.violation(remote, violation);
                    return refuse(cm);
                }
            };
        let Admission::Admitted { worker } = cx.conductor.admit(key) else { return refuse(cm) };
        let request = Request { cm, reply, reads: peer.reads };
        if let Some(ours) = self.attempts.get_mut(&key) {
            let progress = match ours.step {
                Step::ResolvingAddress | Step::ResolvingRoute => Progress::Resolving,
                Step::Requested(_) => Progress::Requested,
                Step::Accepted(_) => Progress::Accepted,
            };
            let verdict = crossing::settle(progress, local < remote);
            tracing::debug!("{}: requests crossed while {progress:?}: {verdict:?}", key.session);
            if verdict == Verdict::Hold {
                ours.held.replace(request).into_iter().for_each(|older| refuse(older.cm));
                return;
            }
        }
        self.remove(key);
        self.accept(key, worker, request, cx);
    }

    fn accept(&mut self, key: LinkKey, worker: WorkerId, request: Request, cx: &mut EventContext) {
        let Request { cm, reply, reads: offered } = request;
        let id = LinkId(next_token());
        cm.set_token(id.0);
        let accepted = cx.new_link(id, &cm, worker).and_then(|(link, ours)| {
            let reads = ReadDepths {
                responder_resources: ours.responder_resources.min(offered.responder_resources),
                initiator_depth: ours.initiator_depth.min(offered.initiator_depth),
            };
            link.pair()
                .activate(&cm, cx.path(key, &link), Some(reads))
                .map_err(RdmaFault::of_call)?;
            cm.accept(link.pair(), &params(&reply, reads)).map_err(RdmaFault::of_call)?;
            Ok(link)
        });
        match accepted {
            Ok(link) => {
                let (step, deadline) = (Step::Accepted(link), cx.deadline());
                self.insert(key, Attempt { id, step, cm, worker, deadline, held: None });
                if let Some(oldest) = self.unconfirmed.surplus(MAX_UNCONFIRMED, |_| false) {
                    self.end(oldest, Decision::Crowded.into(), cx);
                }
            }
            Err(error) => {
                refuse(cm);
                cx.conductor.failed(key, error);
            }
        }
    }

    /// Handles a CM event of an attempt or a link.
    pub fn event(&mut self, id: LinkId, event: CmEventKind, cx: &mut EventContext) {
        let event = match RdmaFault::of_event(event) {
            Ok(fault) => {
                let is_disconnected = matches!(fault, RdmaFault::Disconnected);
                self.end(id, fault.into(), cx);
                if is_disconnected {
                    self.established.finish(id);
                }
                return;
            }
            Err(progress) => progress,
        };
        let key = self.attempt_keys.get(&id).copied();
        let Some((key, attempt)) = key.and_then(|key| Some((key, self.remove(key)?))) else {
            return;
        };
        let Attempt { step, cm, worker, mut deadline, held, .. } = attempt;
        let timeout = cx.context.settings.connect_timeout;
        let outcome = match (step, event) {
            (Step::ResolvingAddress, CmEventKind::AddressResolved) => {
                deadline = cx.deadline();
                let started = self.routes.resolve(id, &cm, timeout);
                started.map(|()| Outcome::Pending(Step::ResolvingRoute))
            }
            (Step::ResolvingRoute, CmEventKind::RouteResolved) => {
                deadline = cx.deadline();
                cx.new_link(id, &cm, worker).and_then(|(link, reads)| {
                    let SessionKey { local, remote, tos } = key.session;
                    let direct = || PrivateData::request(local.ip(), remote.ip(), tos).encode();
                    let data = key.call.map_or_else(direct, |call| call.encode());
                    cm.connect(link.pair(), &params(&data, reads)).map_err(RdmaFault::of_call)?;
                    Ok(Outcome::Pending(Step::Requested(link)))
                })
            }
            (Step::Requested(link), CmEventKind::ConnectResponse(peer)) => {
                confirm(key, &cm, (&link, cx.path(key, &link)), &peer)
                    .map(|()| Outcome::Established(link, Dialler::We))
            }
            (Step::Accepted(link), CmEventKind::Established) => {
                Ok(Outcome::Established(link, Dialler::Peer))
            }
            (step, _) => Ok(Outcome::Pending(step)),
        };
        match outcome {
            Ok(Outcome::Pending(step)) => {
                self.insert(key, Attempt { id, step, cm, worker, deadline, held });
            }
            Ok(Outcome::Established(mut link, dialler)) => {
                held.into_iter().for_each(|request| refuse(request.cm));
                link.teardown = Some(self.established.insert(id, key, cm, &cx.context.wake));
                cx.conductor.established((key, dialler), id, link);
            }
            Err(error) => {
                drop(cm);
                self.give_up(key, worker, held, error, cx);
            }
        }
    }

    /// Fails an attempt, or reports a link as lost.
    pub fn end(&mut self, id: LinkId, error: LinkError, cx: &mut EventContext) {
        if let Some(&key) = self.attempt_keys.get(&id) {
            if let Some((worker, held)) = self.remove(key).map(|ours| (ours.worker, ours.held)) {
                self.give_up(key, worker, held, error, cx);
            }
        } else {
            self.established.report_lost(id, error, cx.conductor);
        }
    }

    /// Ends every attempt and link that `affected` picks, by its key and its HCA and port.
    pub fn end_where(
        &mut self,
        affected: impl Fn(LinkKey, Option<(DeviceId, u8)>) -> bool,
        fault: RdmaFault,
        cx: &mut EventContext,
    ) {
        let mut ids = Vec::new();
        for (&key, attempt) in &mut self.attempts {
            attempt.held.take_if(|request| affected(key, request.cm.device()));
            ids.extend(affected(key, attempt.cm.device()).then_some(attempt.id));
        }
        let links = self.established.live().filter(|&(_, key, hca_port)| affected(key, hca_port));
        ids.extend(links.map(|(id, ..)| id));
        let error = LinkError::from(fault);
        ids.into_iter().for_each(|id| self.end(id, error.clone(), cx));
    }

    /// Our own attempt has failed: accepts the peer's request if one was held, or reports `error`.
    fn give_up(
        &mut self,
        key: LinkKey,
        worker: WorkerId,
        held: Option<Request>,
        error: LinkError,
        cx: &mut EventContext,
    ) {
        match held {
            Some(request) => self.accept(key, worker, request, cx),
            None => cx.conductor.failed(key, error),
        }
    }

    /// Fails the attempts that are overdue or have no route, and returns the next deadline.
    pub fn expire(&mut self, cx: &mut EventContext) -> Option<Instant> {
        while let Some((id, error)) = self.routes.next_failure() {
            self.end(id, error, cx);
        }
        let overdue = self.attempts.values().filter(|attempt| attempt.deadline <= cx.now);
        let overdue = overdue.map(|attempt| match attempt.step {
            Step::ResolvingAddress => (attempt.id, RdmaFault::AddressTimeout),
            Step::ResolvingRoute => (attempt.id, RdmaFault::RouteTimeout),
            Step::Requested(_) => (attempt.id, RdmaFault::ResponseTimeout),
            Step::Accepted(_) => (attempt.id, RdmaFault::ConfirmationTimeout),
        });
        for (id, fault) in overdue.collect::<Vec<_>>() {
            self.end(id, fault.into(), cx);
        }
        self.attempts.values().map(|attempt| attempt.deadline).min()
    }

    fn insert(&mut self, key: LinkKey, attempt: Attempt) {
        if matches!(&attempt.step, Step::Accepted(link) if link.is_strangers) {
            self.unconfirmed.join(key.path.remote, attempt.id);
        }
        self.attempt_keys.insert(attempt.id, key);
        self.attempts.insert(key, attempt);
    }

    fn remove(&mut self, key: LinkKey) -> Option<Attempt> {
        let attempt = self.attempts.remove(&key)?;
        self.attempt_keys.remove(&attempt.id);
        self.unconfirmed.leave(key.path.remote, attempt.id);
        Some(attempt)
    }
}

/// Rejects a request without private data, since most values of that would leave a kernel peer in
/// its connecting state for ever.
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

/// The link that a request asks for, and the private data that accepts it.
fn read_request(peer: &PeerData, path: Path, door: Door) -> Result<(LinkKey, Vec<u8>), Violation> {
    if door == Door::Calls {
        let call = PathCall::decode(&peer.private_data)?;
        return Ok((LinkKey::of_call(path, call), call.encode()));
    }
    let Path { local, remote, transport } = path;
    let reply = read_private_data(peer, local, remote)?.reply()?;
    Ok((LinkKey::direct(SessionKey { local, remote, tos: reply.tos }, transport), reply.encode()))
}

/// Checks the peer's response, and completes the handshake.
fn confirm(
    key: LinkKey,
    cm: &CmId,
    (link, path): (&RdmaLink, PathSettings),
    peer: &PeerData,
) -> Result<(), LinkError> {
    match key.call {
        Some(call) if PathCall::decode(&peer.private_data)? == call => {}
        Some(_) => return Err(Violation::Call.into()),
        None => read_private_data(peer, key.path.local, key.path.remote)?.check_reply_version()?,
    }
    link.pair().activate(cm, path, None).map_err(RdmaFault::of_call)?;
    cm.establish().map_err(RdmaFault::of_call)
}
