//! A socket's regions and offers, with the limits and the HCA that apply to them.
//!
//! A request that needs a trip to the HCA becomes an errand. It stays in the mailbox meanwhile, while
//! the worker goes on with everything else.

use std::sync::Arc;
use std::time::Duration;

use rds_proto::Transport;
use rds_proto::client::{Binding, Extent, Refusal, Reply, Request, Terms};
use rds_proto::counters::Counter;
use rdsd_base::{Awaited, Errand, OfferId, RegionMemory};
use rdsd_remote::{Error, Payer, Place, Region, Regions};
use rdsd_socket::Socket;

use super::Router;

/// No reply means that the request must be tried again at the next visit.
pub(super) type Outcome = Result<Option<Reply>, Refusal>;

/// The request whose errand is under way. A socket has at most one.
pub(super) struct SlowRequest {
    number: u64,
    request: Request,
    result: Awaited<Result<Reply, Error>>,
}

impl SlowRequest {
    pub fn is_under_way(&self) -> bool {
        !self.result.is_ready()
    }
}

/// The remote memory of one socket.
pub(super) struct SocketRegions<'a> {
    pub router: &'a Router,
    pub socket: &'a Arc<Socket>,
    pub regions: &'a mut Regions,
}

impl SocketRegions<'_> {
    /// The region at `extent`, which is made if it is new to this daemon.
    pub fn open(&mut self, extent: Extent) -> Result<Arc<Region>, Refusal> {
        let (endpoint, policy) = (&self.socket.endpoint, self.router.network.policy());
        let user = endpoint.owner.principal();
        let payer = Payer { quota: &self.router.quota, user, limits: policy.limits_of(user) };
        let opened = self.regions.open(extent, endpoint.notifier.connection(), payer);
        opened.map_err(|error| self.refuse("region", error))
    }

    /// Carries out a request about remote memory, or starts its errand in `slow`.
    pub fn carry_out(
        &mut self,
        request: Request,
        number: u64,
        slow: &mut Option<SlowRequest>,
    ) -> Outcome {
        if let Some(started) = slow {
            let Some(result) = started.result.take() else { return Ok(None) };
            let (is_this, outcome) =
                (started.number == number, self.conclude(started.request, result));
            *slow = None;
            // Only a client that scribbles on its mailbox has asked for something else by now.
            if is_this {
                return outcome;
            }
        }
        let Self { router, socket, .. } = *self;
        let binding = socket.endpoint.binding().ok_or(Refusal::NotBound);
        let id = |serial| OfferId { socket: socket.id(), serial };
        let (result, errand) = match request {
            Request::Allocate { region } => {
                // If its HCA is away, the region is registered for its first transfer instead.
                let registrar = router.network.registrar_of(binding?).unwrap_or(None);
                let region = self.open(region)?;
                let Some(pin) = registrar.and_then(|it| region.local_key(&it).err()) else {
                    return Ok(Some(Reply::default()));
                };
                Awaited::of(|| pin().map(|()| Reply::default()).map_err(Error::from))
            }
            // The request's number is the offer's serial number, so no restart can repeat one.
            Request::Offer(terms) => match self.plan_offer(id(number), binding?, terms)? {
                (make, true) => Awaited::of(make),
                (make, false) => return self.conclude(request, make()),
            },
            Request::Revoke { serial } if router.offers.end(id(serial)) => {
                self.let_go(vec![id(serial)])
            }
            Request::Revoke { .. } => return Ok(Some(Reply::default())),
            Request::Release { region } => match router.offers.ended_in(socket.id(), region) {
                ended if ended.is_empty() => return self.conclude(request, Ok(Reply::default())),
                ended => self.let_go(ended),
            },
            _ => return Err(Refusal::Version),
        };
        *slow = Some(SlowRequest { number, request, result });
        let endpoint = Arc::clone(&socket.endpoint);
        let errand = move || {
            errand();
            endpoint.notifier.wake_worker();
        };
        router.runtime.defer(Duration::ZERO, Box::new(errand));
        Ok(None)
    }

    fn let_go(&self, ended: Vec<OfferId>) -> (Awaited<Result<Reply, Error>>, Errand) {
        let offers = Arc::clone(&self.router.offers);
        Awaited::of(move || {
            offers.deregister(&ended);
            Ok(Reply::default())
        })
    }

    /// What makes an offer, and whether that is slow.
    fn plan_offer(
        &mut self,
        id: OfferId,
        binding: Binding,
        terms: Terms,
    ) -> Result<(impl FnOnce() -> Result<Reply, Error> + Send + use<>, bool), Refusal> {
        let Router { network, runtime, offers, quota, .. } = self.router;
        let (registrar, region) = (network.registrar_of(binding)?, self.open(terms.region)?);
        let (runtime, offers, quota) = (runtime.clone(), offers.clone(), quota.clone());
        let (socket, policy, is_slow) =
            (self.socket.clone(), network.policy(), registrar.is_some());
        let host = socket.endpoint.own_host(binding);
        let is_networked =
            host == binding.host && network.transport_of(binding) != Transport::Local;
        let make = move || {
            let random_key = &|| runtime.random() as u32;
            let place = Place { host, is_networked, registrar, random_key };
            let user = socket.endpoint.owner.principal();
            let payer = Payer { quota: &quota, user, limits: policy.limits_of(user) };
            let cookie =
                offers.make(id, (region, terms), place, payer, || socket.receive.is_closed())?;
            socket.endpoint.counters.add(Counter::Offers, 1);
            Ok([cookie.to_bits(), id.serial])
        };
        Ok((make, is_slow))
    }

    fn conclude(&mut self, request: Request, result: Result<Reply, Error>) -> Outcome {
        match (request, result) {
            (Request::Release { region }, Ok(reply)) => self.release(region).map(|()| Some(reply)),
            (_, Ok(reply)) => Ok(Some(reply)),
            (Request::Allocate { region }, Err(error)) => {
                let refusal = self.refuse("region", error);
                self.release(region).and(Err(refusal))
            }
            (_, Err(error)) => Err(self.refuse("offer", error)),
        }
    }

    fn release(&mut self, extent: Extent) -> Result<(), Refusal> {
        self.regions.release(extent, self.socket.endpoint.notifier.connection())
    }

    /// Tells the operator whatever the refusal that the client gets does not say.
    fn refuse(&self, what: &str, error: Error) -> Refusal {
        let endpoint = &self.socket.endpoint;
        match &error {
            Error::Refused(Refusal::UserRegionBytes | Refusal::DaemonRegionBytes) => {
                endpoint.counters.add(Counter::QuotaHits, 1);
            }
            Error::Refused(_) => {}
            _ => endpoint.warn(format_args!("no {what} made: {error}")),
        }
        error.refusal()
    }
}
