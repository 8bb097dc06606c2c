//! An open HCA: its protection domain, pools and completion channels.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::Arc;

use rds_proto::admin;
use rds_verbs::{
    Buffer, CmId, CompletionChannel, Context, DeviceLimits, MemoryRegion, Pages, ProtectionDomain,
    QueuePair, QueuePairConfig, ReadDepths,
};

use super::cutter::Cutter;
use super::frames::{FramePool, Kind, MIN_CHUNK_BYTES};
use super::link::RdmaLink;
use super::memlock::{self, Memlock};
use super::next_token;
use super::notifier::Channel;
use super::receiver::{IDLE_RECEIVES, ReceivePools, Receiver};
use super::registrar::Registrar;
use super::sender::{RESERVED_FRAMES, Sender};
use crate::events::Topic;
use crate::link::{LinkId, NotifierId, Surroundings, Switchboard};

/// A header and a small message. More makes every send queue entry larger.
const INLINE_BYTES: u32 = 160;
/// As many as fit in the room that inline data takes anyway.
const SEND_SEGMENTS: u32 = INLINE_BYTES / 16;
/// A generous guess at the rings of a queue pair, which most drivers pin.
const QUEUE_PAIR_PINNED_BYTES: u64 = 256 << 10;

/// See the module's description.
pub struct Hca {
    pub name: Arc<str>,
    pub registrar: Arc<Registrar>,
    domain: Arc<ProtectionDomain>,
    limits: DeviceLimits,
    send_depth: u32,
    receive_depth: u32,
    send_pool: FramePool,
    receive_pool: FramePool,
    wide_pool: FramePool,
    log: Option<Arc<MemoryRegion>>,
    /// By worker.
    channels: HashMap<usize, (NotifierId, Arc<Channel>)>,
    /// Why the last link could not get its memory.
    shortage: Option<String>,
}

impl Hca {
    /// Allocates the protection domain. Memory follows in [`Hca::prepare`].
    pub fn open(name: &str, context: &Arc<Context>, around: &Surroundings) -> Result<Self, String> {
        let limits = context.limits().map_err(|error| error.to_string())?;
        let deepest = limits.work_requests.min(limits.completions);
        if deepest < IDLE_RECEIVES as u32 || limits.region_bytes < MIN_CHUNK_BYTES as u64 {
            return Err("its queues or memory regions are too small for RDS".into());
        }
        let domain = ProtectionDomain::new(context).map_err(|error| error.to_string())?;
        let clamp = |setting: &str, wanted: u32| {
            let depth = wanted.clamp(IDLE_RECEIVES as u32, deepest);
            if depth != wanted {
                let text = format_args!("{setting} is {depth} on this device, not {wanted}");
                around.events.note(Topic::Device, name, text);
            }
            depth
        };
        let settings = &around.settings.rdma;
        let pages = if settings.huge_pages { Pages::Huge } else { Pages::Normal };
        let pool = |kind, setting, bytes| {
            FramePool::new(&domain, kind, setting, bytes, limits.region_bytes, pages, &around.wake)
        };
        Ok(Self {
            name: name.into(),
            registrar: Registrar::new(&domain),
            send_depth: clamp("rdma.send_queue_depth", settings.send_queue_depth),
            receive_depth: clamp("rdma.receive_queue_depth", settings.receive_queue_depth),
            send_pool: pool(Kind::ORDINARY, "rdma.send_pool", settings.send_pool_bytes),
            receive_pool: pool(Kind::ORDINARY, "rdma.receive_pool", settings.receive_pool_bytes),
            wide_pool: pool(Kind::WIDE, "rdma.wide_pool", settings.wide_pool_bytes),
            domain,
            limits,
            log: None,
            channels: HashMap::new(),
            shortage: None,
        })
    }

    /// Registers the first frames, so that too low a limit shows at once, and then the log.
    pub fn prepare(&mut self, around: &Surroundings) {
        self.check_memory(around);
        let span = around.pool.registrable();
        let bytes = span.len().min(usize::try_from(self.limits.region_bytes).unwrap_or(usize::MAX));
        let Some(start) = NonNull::new(span.as_ptr()) else { return };
        if bytes == 0 || self.limits.segments < 2 {
            return;
        }
        // It only saves a copy, so frames must keep at least as much.
        let registered = if Memlock::read().is_none_or(|now| now.can_spare(2 * bytes as u64)) {
            let memory = NonNull::slice_from_raw_parts(start, bytes);
            MemoryRegion::for_sending(&self.domain, memory, around.pool.clone())
                .map_err(|error| error.to_string())
        } else {
            Err("the memlock limit is too low".into())
        };
        match registered {
            Ok(region) => self.log = Some(Arc::new(region)),
            Err(reason) => around.events.note(
                Topic::Device,
                &self.name,
                format_args!("payload is copied, not sent from the log: {reason}"),
            ),
        }
    }

    /// Finds out whether a link could get its frames now.
    fn check_memory(&mut self, around: &Surroundings) {
        if let Ok((sends, receives)) = self.take_frames(around) {
            self.send_pool.frames().give(sends);
            self.receive_pool.frames().give(receives);
        }
    }

    fn take_frames(&mut self, around: &Surroundings) -> Result<(Vec<Buffer>, Vec<Buffer>), String> {
        let unstarted = [&self.send_pool, &self.receive_pool]
            .into_iter()
            .filter(|pool| pool.registered_bytes() == 0);
        let first_bytes = (unstarted.count() * MIN_CHUNK_BYTES) as u64;
        // Names all that is missing, where the first failure would name only a part.
        let memlock = if first_bytes > 0 { Memlock::read() } else { None };
        let taken = match memlock.and_then(|now| now.shortfall(first_bytes)) {
            Some(shortfall) => Err(shortfall),
            None => self.send_pool.take(RESERVED_FRAMES).and_then(|sends| {
                match self.receive_pool.take(IDLE_RECEIVES) {
                    Ok(receives) => Ok((sends, receives)),
                    Err(reason) => {
                        self.send_pool.frames().give(sends);
                        Err(reason)
                    }
                }
            }),
        };
        let shortage = taken.as_ref().err().map(|reason| format!("no memory for links: {reason}"));
        match &shortage {
            Some(text) if self.shortage.is_none() => {
                around.events.warn(Topic::Device, &self.name, text);
            }
            None if self.shortage.is_some() => {
                around.events.note(Topic::Device, &self.name, "there is memory for links again");
            }
            _ => {}
        }
        self.shortage = shortage;
        taken
    }

    /// The device.
    pub fn context(&self) -> &Arc<Context> {
        self.domain.context()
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
        worker: usize,
        around: &Surroundings,
        board: &mut dyn Switchboard,
    ) -> Result<RdmaLink, String> {
        let channel = self.channel(worker, board)?;
        let (sends, receives) = self.take_frames(around)?;
        let send_segments =
            if self.log.is_some() { self.limits.segments.min(SEND_SEGMENTS) } else { 1 };
        let config = QueuePairConfig {
            token: id.0,
            send_depth: self.send_depth,
            receive_depth: self.receive_depth,
            send_segments,
            inline_bytes: INLINE_BYTES,
        };
        let mut pair = match QueuePair::new(&self.domain, &channel.completions, cm, config) {
            Ok(pair) => pair,
            Err(error) => {
                self.send_pool.frames().give(sends);
                self.receive_pool.frames().give(receives);
                return Err(memlock::explain(&error, QUEUE_PAIR_PINNED_BYTES));
            }
        };
        // The queue is never shallower than this.
        receives.into_iter().for_each(|frame| drop(pair.receive.push(frame)));
        let posted = pair.receive.post();
        let cutter = Cutter::new(self.log.clone(), send_segments as usize);
        let link = RdmaLink {
            id,
            device: self.name.clone(),
            registrar: self.registrar.clone(),
            channel,
            pair: Some(pair),
            sender: Sender::new(self.send_pool.frames().clone(), cutter, sends),
            receiver: Receiver::new(ReceivePools {
                ordinary: self.receive_pool.frames().clone(),
                wide: self.wide_pool.frames().clone(),
            }),
            farewell: None,
        };
        posted.map(|_| link).map_err(|error| error.to_string())
    }

    fn channel(
        &mut self,
        worker: usize,
        board: &mut dyn Switchboard,
    ) -> Result<Arc<Channel>, String> {
        if let Some((_, channel)) = self.channels.get(&worker) {
            return Ok(channel.clone());
        }
        let completions = CompletionChannel::new(self.context(), worker as u32)
            .map_err(|error| error.to_string())?;
        let channel = Arc::new(Channel { completions, tokens: Default::default() });
        let id = NotifierId(next_token());
        board.add_notifier(worker, id, Box::new(channel.clone()));
        self.channels.insert(worker, (id, channel.clone()));
        Ok(channel)
    }

    /// Registers the chunks that workers asked for.
    pub fn refill(&mut self) {
        self.send_pool.refill();
        self.receive_pool.refill();
        self.wide_pool.refill();
    }

    /// Called about once a second.
    pub fn scan(&mut self, around: &Surroundings) {
        self.send_pool.scan();
        self.receive_pool.scan();
        self.wide_pool.scan();
        if self.shortage.is_some() {
            self.check_memory(around);
        }
    }

    /// Takes the completion channels from the workers.
    pub fn close(self, board: &mut dyn Switchboard) {
        self.channels.iter().for_each(|(&worker, &(id, _))| board.remove_notifier(worker, id));
    }

    /// Adds the device, its pools and its problems.
    pub fn report(&self, links: usize, status: &mut admin::Status) {
        let ports = (1..=self.limits.ports).filter_map(|number| self.context().port(number).ok());
        let ports = ports.map(|port| admin::Port {
            number: port.number,
            state: format!("{:?}", port.state).to_lowercase(),
            link_layer: format!("{:?}", port.link_layer).to_lowercase(),
            mtu_bytes: port.mtu_bytes,
        });
        let pools =
            [("send", &self.send_pool), ("receive", &self.receive_pool), ("wide", &self.wide_pool)];
        let log_bytes = self.log.as_ref().map_or(0, |log| log.size_bytes() as u64);
        let pool_bytes: u64 = pools.iter().map(|(_, pool)| pool.registered_bytes()).sum();
        let name = &self.name;
        status.devices.push(admin::Device {
            name: name.to_string(),
            ports: ports.collect(),
            send_queue_depth: self.send_depth,
            receive_queue_depth: self.receive_depth,
            registered_bytes: log_bytes + pool_bytes + self.registrar.registered_bytes(),
            links,
        });
        status.pools.extend(pools.map(|(purpose, pool)| admin::Pool {
            name: format!("{name} {purpose}"),
            used_bytes: pool.used_bytes(),
            limit_bytes: pool.limit_bytes(),
        }));
        status.problems.extend(self.shortage.iter().map(|text| format!("{name}: {text}")));
        if let Some(error) = pools.iter().find_map(|(_, pool)| pool.huge_page_error()) {
            let text = format!("{name}: ordinary pages are used ({error}): raise vm.nr_hugepages");
            status.problems.push(text);
        }
    }
}

impl Drop for Hca {
    fn drop(&mut self) {
        self.registrar.close();
    }
}
