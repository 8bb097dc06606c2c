//! An open HCA: its protection domain, pools and completion channels.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::Arc;

use rds_proto::admin;
use rds_verbs::{
    CmId, CompletionChannel, Context as DeviceContext, DeviceLimits, MemoryRegion, Pages, Port,
    ProtectionDomain, QueuePair, QueuePairConfig, ReadDepths,
};
use rdsd_base::{LinkId, Topic};
use rdsd_queues::{
    DataPath, FirstFrames, IDLE_RECEIVES, INLINE_BYTES, MIN_CHUNK_BYTES, PoolError, Pools, Rdma,
    SEND_SEGMENTS,
};
use rdsd_store::WorkerId;

use super::chunks::{Chunks, Frame};
use super::fault::RdmaFault;
use super::link::RdmaLink;
use super::memlock::{self, Memlock, PinError};
use super::next_token;
use super::notifier::Channel;
use super::queues::{Receives, SendState};
use super::registrar::HcaRegistrar;
use crate::{Conductor, Context, NotifierId};

/// A generous guess at the rings of a queue pair, which most drivers pin.
const QUEUE_PAIR_PINNED_BYTES: u64 = 256 << 10;
/// How events and status introduce a [`PoolError`].
const NO_MEMORY: &str = "no memory for links";

/// Why an HCA cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("its queues or memory regions are too small for RDS")]
    TooSmall(DeviceLimits),
    #[error(transparent)]
    Verbs(#[from] rds_verbs::Error),
}

/// Why the log pool is not registered with an HCA.
#[derive(Debug, thiserror::Error)]
enum LogError {
    #[error("the memlock limit is too low")]
    Memlock,
    #[error(transparent)]
    Verbs(rds_verbs::Error),
}

/// An open HCA, with all that its links share.
pub struct Hca {
    pub name: Arc<str>,
    pub registrar: Arc<HcaRegistrar>,
    domain: Arc<ProtectionDomain>,
    limits: DeviceLimits,
    /// With depths that the device allows.
    settings: Rdma,
    /// It is found out for the first link.
    inline_bytes: Option<u32>,
    pools: Pools<Chunks>,
    /// The registered part of the log pool, from which payload is sent without a copy.
    log: Option<Arc<MemoryRegion>>,
    /// The completion channel of each worker that has had a link here.
    channels: HashMap<WorkerId, (NotifierId, Arc<Channel>)>,
    /// Why the last link could not get its memory.
    shortage: Option<PoolError<PinError>>,
}

impl Hca {
    /// Allocates the protection domain. Memory follows in [`Hca::prepare`].
    pub fn open(
        name: &str,
        verbs: &Arc<DeviceContext>,
        context: &Context,
    ) -> Result<Self, OpenError> {
        let limits = verbs.limits()?;
        let deepest = deepest_queue(&limits);
        if deepest < IDLE_RECEIVES as u32 || limits.region_bytes < MIN_CHUNK_BYTES as u64 {
            return Err(OpenError::TooSmall(limits));
        }
        let domain = ProtectionDomain::new(verbs)?;
        let clamp = |setting: &str, wanted: u32| {
            let depth = wanted.clamp(IDLE_RECEIVES as u32, deepest);
            if depth != wanted {
                let text = format_args!("{setting} is {depth} on this device, not {wanted}");
                context.events.note(Topic::Device, name, text);
            }
            depth
        };
        let settings = &context.settings.rdma;
        let pages = if settings.huge_pages { Pages::Huge } else { Pages::Normal };
        let largest_bytes = usize::try_from(limits.region_bytes).unwrap_or(usize::MAX);
        let source =
            || Chunks { domain: domain.clone(), pages, largest_bytes, huge_page_error: None };
        Ok(Self {
            name: name.into(),
            registrar: HcaRegistrar::new(&domain, &context.registrations),
            settings: Rdma {
                send_queue_depth: clamp("rdma.send_queue_depth", settings.send_queue_depth),
                receive_queue_depth: clamp(
                    "rdma.receive_queue_depth",
                    settings.receive_queue_depth,
                ),
                ..settings.clone()
            },
            inline_bytes: None,
            pools: Pools::new(settings, source, &context.wake),
            domain,
            limits,
            log: None,
            channels: HashMap::new(),
            shortage: None,
        })
    }

    /// Registers the first frames, so that too low a limit shows at once, and then the log.
    pub fn prepare(&mut self, context: &Context) {
        self.check_memory(context);
        let span = context.pool.registrable();
        let bytes = span.len().min(usize::try_from(self.limits.region_bytes).unwrap_or(usize::MAX));
        let Some(start) = NonNull::new(span.as_ptr()) else { return };
        if bytes == 0 || self.limits.segments < 2 {
            return;
        }
        // Registering the log only saves a copy, so it must leave at least as much for frames.
        let registered = if Memlock::read().is_none_or(|now| now.can_spare(2 * bytes as u64)) {
            let memory = NonNull::slice_from_raw_parts(start, bytes);
            MemoryRegion::for_sending(&self.domain, memory, context.pool.clone())
                .map_err(LogError::Verbs)
        } else {
            Err(LogError::Memlock)
        };
        match registered {
            Ok(region) => self.log = Some(Arc::new(region)),
            Err(reason) => context.events.note(
                Topic::Device,
                &self.name,
                format_args!("payload is copied, not sent from the log: {reason}"),
            ),
        }
    }

    /// Finds out whether a link could get its frames now.
    fn check_memory(&mut self, context: &Context) {
        let _ = self.first_frames(context);
    }

    fn first_frames(
        &mut self,
        context: &Context,
    ) -> Result<FirstFrames<Frame>, PoolError<PinError>> {
        let unstarted = [&self.pools.send, &self.pools.receive]
            .into_iter()
            .filter(|pool| pool.registered_bytes() == 0);
        let first_bytes = (unstarted.count() * MIN_CHUNK_BYTES) as u64;
        // The limit is checked for both pools at once, so that the operator hears the whole amount
        // that is missing and not only that of the first pool to fail.
        let memlock = if first_bytes > 0 { Memlock::read() } else { None };
        let taken = match memlock.and_then(|now| now.shortfall(first_bytes)) {
            Some(shortfall) => Err(PoolError::Pin(shortfall.into())),
            None => self.pools.first_frames(),
        };
        let shortage = taken.as_ref().err().copied();
        match shortage {
            Some(error) if self.shortage.is_none() => {
                let text = format_args!("{NO_MEMORY}: {error}");
                context.events.warn(Topic::Device, &self.name, text);
            }
            None if self.shortage.is_some() => {
                context.events.note(Topic::Device, &self.name, "there is memory for links again");
            }
            _ => {}
        }
        self.shortage = shortage;
        taken
    }

    /// The device's verbs context.
    pub fn verbs(&self) -> &Arc<DeviceContext> {
        self.domain.context()
    }

    fn ports(&self) -> impl Iterator<Item = Port> {
        (1..=self.limits.ports).filter_map(|number| self.verbs().port(number).ok())
    }

    /// That of a new link. A port has its rate only once it is up.
    fn send_depth(&self) -> u32 {
        let rate = self.ports().map(|port| port.gigabits_per_second).max().unwrap_or(0);
        self.settings.send_depth_at(rate).min(deepest_queue(&self.limits))
    }

    /// How many READs its queue pairs can have under way.
    pub fn read_depths(&self) -> ReadDepths {
        let DeviceLimits { responder_resources, initiator_depth, .. } = self.limits;
        ReadDepths { responder_resources, initiator_depth }
    }

    /// Makes the queue pair for a CM id, with its first receives posted.
    pub fn new_link(
        &mut self,
        id: LinkId,
        cm: &CmId,
        worker: WorkerId,
        context: &Context,
        conductor: &mut dyn Conductor,
    ) -> Result<RdmaLink, RdmaFault> {
        let channel = self.channel(worker, conductor)?;
        let first = self.first_frames(context).map_err(RdmaFault::NoFrames)?;
        let send_segments =
            if self.log.is_some() { self.limits.segments.min(SEND_SEGMENTS) } else { 1 };
        let mut pair =
            self.new_pair(id, cm, &channel.completions, send_segments).map_err(|error| {
                RdmaFault::CreateQueuePair(memlock::explain(error, QUEUE_PAIR_PINNED_BYTES))
            })?;
        let is_strangers = context.settings.requires_key();
        let mut path = DataPath::new(first, &mut Receives(&mut pair.receive, None));
        path.hold_receives(is_strangers);
        let posted = pair.receive.post();
        let link = RdmaLink {
            id,
            device: self.name.clone(),
            registrar: self.registrar.clone(),
            worker,
            channel,
            has_remote_access: !is_strangers,
            is_strangers,
            pair: Some(pair),
            sending: SendState::new(self.log.clone(), send_segments as usize),
            path,
            teardown: None,
        };
        posted.map(|_| link).map_err(RdmaFault::Verbs)
    }

    fn new_pair(
        &mut self,
        id: LinkId,
        cm: &CmId,
        channel: &Arc<CompletionChannel>,
        send_segments: u32,
    ) -> rds_verbs::Result<QueuePair> {
        let probe = || rds_verbs::inline_limit(&self.domain, channel, send_segments, INLINE_BYTES);
        let inline_bytes = self.inline_bytes.map_or_else(probe, Ok)?;
        self.inline_bytes = Some(inline_bytes);
        let (send_depth, receive_depth) = (self.send_depth(), self.settings.receive_queue_depth);
        let config =
            QueuePairConfig { token: id.0, send_depth, receive_depth, send_segments, inline_bytes };
        QueuePair::new(&self.domain, channel, cm, config)
    }

    fn channel(
        &mut self,
        worker: WorkerId,
        conductor: &mut dyn Conductor,
    ) -> Result<Arc<Channel>, RdmaFault> {
        if let Some((_, channel)) = self.channels.get(&worker) {
            return Ok(channel.clone());
        }
        let completions =
            CompletionChannel::new(self.verbs(), worker.0 as u32).map_err(RdmaFault::Verbs)?;
        let channel = Arc::new(Channel { completions, tasks: Default::default() });
        let id = NotifierId(next_token());
        conductor.add_notifier(worker, id, Box::new(channel.clone()));
        self.channels.insert(worker, (id, channel.clone()));
        Ok(channel)
    }

    /// Registers the chunks that workers asked for.
    pub fn refill(&mut self) {
        self.pools.refill();
    }

    /// Lets the pools shrink, and checks whether a shortage is over. Call it about once a second.
    pub fn scan(&mut self, context: &Context) {
        self.pools.scan();
        if self.shortage.is_some() {
            self.check_memory(context);
        }
    }

    /// Takes the completion channels from the workers.
    pub fn close(self, conductor: &mut dyn Conductor) {
        self.channels.iter().for_each(|(&worker, &(id, _))| conductor.remove_notifier(worker, id));
    }

    /// Adds the device, its pools and its problems.
    pub fn report(&self, links: usize, status: &mut admin::Status) {
        let ports = self.ports().map(|port| admin::Port {
            number: port.number,
            state: port.state.name().into(),
            link_layer: port.link_layer.name().into(),
            mtu_bytes: port.mtu_bytes,
        });
        let Pools { send, receive, wide } = &self.pools;
        let pools = [("send", send), ("receive", receive), ("wide", wide)];
        let log_bytes = self.log.as_ref().map_or(0, |log| log.size_bytes() as u64);
        let pool_bytes: u64 = pools.iter().map(|(_, pool)| pool.registered_bytes()).sum();
        let name = &self.name;
        status.devices.push(admin::Device {
            name: name.to_string(),
            ports: ports.collect(),
            send_queue_depth: self.send_depth(),
            receive_queue_depth: self.settings.receive_queue_depth,
            registered_bytes: log_bytes + pool_bytes + self.registrar.registered_bytes(),
            links,
        });
        status.pools.extend(pools.map(|(purpose, pool)| admin::Pool {
            name: format!("{name} {purpose}"),
            used_bytes: pool.used_bytes(),
            limit_bytes: pool.limit_bytes(),
        }));
        status
            .problems
            .extend(self.shortage.iter().map(|error| format!("{name}: {NO_MEMORY}: {error}")));
        if let Some(error) = pools.iter().find_map(|(_, pool)| pool.source.huge_page_error) {
            // With 64 KiB pages, each of those that the sysctl reserves has 512 MiB.
            let text = format!(
                "{name}: ordinary pages are used ({error}): raise vm.nr_hugepages or, if its pages \
                 are not of 2 MiB, /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages"
            );
            status.problems.push(text);
        }
    }
}

/// Each work request may need a place in the completion queue too.
fn deepest_queue(limits: &DeviceLimits) -> u32 {
    limits.work_requests.min(limits.completions)
}

impl Drop for Hca {
    fn drop(&mut self) {
        self.registrar.close();
    }
}
