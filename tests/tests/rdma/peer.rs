//! A peer on bare verbs, which does only what a test tells it to.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rds_proto::wire::{FRAME_BYTES, Header, RDMA_PORT_V4};
use rds_tests::{PATIENCE, wait_for};
use rds_verbs::{
    Buffer, CmChannel, CmEventKind, CmId, CompletionChannel, CompletionError, ConnectParams,
    ConnectRequest, Context, Pages, PathSettings, ProtectionDomain, QueuePair, QueuePairConfig,
    ReadDepths, RejectReason, SendFlags, Work,
};

const READS: ReadDepths = ReadDepths { responder_resources: 4, initiator_depth: 4 };
const PATH: PathSettings = PathSettings {
    has_remote_access: true,
    rnr_timer: Duration::from_micros(320),
    ack_timeout: Duration::from_secs(2),
    service_level: None,
    traffic_class: None,
};
const RECEIVES: u32 = 16;

/// One address on an HCA.
pub struct Peer {
    pub address: IpAddr,
    pub domain: Arc<ProtectionDomain>,
    completions: Arc<CompletionChannel>,
}

/// A listener on the RDS port.
pub struct Listener {
    channel: CmChannel,
    _id: CmId,
}

/// One end of a connection, at any stage.
pub struct Connection {
    pub pair: QueuePair,
    pub id: CmId,
    spare: Vec<Buffer>,
}

/// A request that has been sent.
pub struct Dial {
    connection: Connection,
    channel: CmChannel,
}

fn next_event(channel: &CmChannel) -> CmEventKind {
    wait_for("a CM event", || channel.next_event().unwrap()).kind
}

fn params(private_data: &[u8]) -> ConnectParams<'_> {
    ConnectParams { private_data, reads: READS, retry_count: 7, rnr_retry_count: 7 }
}

impl Peer {
    pub fn new(address: IpAddr) -> Self {
        let context = Context::serving((address, 0).into()).unwrap();
        let completions = CompletionChannel::new(&context, 0).unwrap();
        Self { address, domain: ProtectionDomain::new(&context).unwrap(), completions }
    }

    fn connection(&self, id: CmId) -> Connection {
        let config = QueuePairConfig {
            token: 0,
            send_depth: 16,
            receive_depth: RECEIVES,
            send_segments: 2,
            inline_bytes: rds_verbs::inline_limit(&self.domain, &self.completions, 2, 4096)
                .unwrap(),
        };
        let mut pair = QueuePair::new(&self.domain, &self.completions, &id, config).unwrap();
        let mut spare =
            Buffer::allocate(&self.domain, 512 << 10, 2 * FRAME_BYTES, Pages::Normal).unwrap();
        (0..RECEIVES).for_each(|_| assert!(pair.receive.push(spare.pop().unwrap()).is_ok()));
        pair.receive.post().unwrap();
        Connection { pair, id, spare }
    }

    pub fn listen(&self) -> Listener {
        let channel = CmChannel::new().unwrap();
        let id = CmId::new(&channel, 0).unwrap();
        id.listen((self.address, RDMA_PORT_V4).into(), 8).unwrap();
        Listener { channel, _id: id }
    }

    /// Sends a request.
    pub fn dial(&self, remote: IpAddr, private_data: &[u8]) -> Dial {
        let channel = CmChannel::new().unwrap();
        let id = CmId::new(&channel, 0).unwrap();
        let (local, remote): (SocketAddr, _) = ((self.address, 0).into(), (remote, RDMA_PORT_V4));
        id.resolve_address(local, remote.into(), PATIENCE).unwrap();
        assert!(matches!(next_event(&channel), CmEventKind::AddressResolved));
        id.route_resolver().unwrap().resolve(PATIENCE).unwrap();
        assert!(matches!(next_event(&channel), CmEventKind::RouteResolved));
        let connection = self.connection(id);
        connection.id.connect(&connection.pair, &params(private_data)).unwrap();
        Dial { connection, channel }
    }

    /// Accepts a request. The listener's channel gets the outcome.
    pub fn accept(&self, request: ConnectRequest, private_data: &[u8]) -> Connection {
        let connection = self.connection(request.id);
        connection.pair.activate(&connection.id, PATH, Some(READS)).unwrap();
        connection.id.accept(&connection.pair, &params(private_data)).unwrap();
        connection
    }
}

impl Listener {
    pub fn next_event(&self) -> CmEventKind {
        next_event(&self.channel)
    }

    /// The next request, passing over the events of earlier ones.
    pub fn next_request(&self) -> ConnectRequest {
        loop {
            if let CmEventKind::ConnectRequest(request) = self.next_event() {
                return request;
            }
        }
    }
}

impl Dial {
    /// Waits for the answer, and gives the private data of one that accepts.
    pub fn answer(&self) -> Result<Vec<u8>, RejectReason> {
        match next_event(&self.channel) {
            CmEventKind::ConnectResponse(peer) => Ok(peer.private_data),
            CmEventKind::Rejected(reason) => Err(reason),
            _ => panic!("the request was neither accepted nor rejected"),
        }
    }

    /// Completes the handshake, once the request has been accepted.
    pub fn confirm(&mut self) -> &mut Connection {
        self.connection.pair.activate(&self.connection.id, PATH, None).unwrap();
        self.connection.id.establish().unwrap();
        &mut self.connection
    }

    /// Waits until the other end has ended the connection.
    pub fn wait_for_the_end(&self) {
        let event = next_event(&self.channel);
        assert!(matches!(event, CmEventKind::Disconnected | CmEventKind::Rejected(_)));
    }
}

impl Connection {
    /// Posts one SEND.
    pub fn send(&mut self, parts: &[&[u8]], fence: bool) {
        let (bytes, mut buffer) = (parts.concat(), self.spare.pop().expect("a spare buffer"));
        buffer[..bytes.len()].copy_from_slice(&bytes);
        self.post(Work::Send { buffer, length: bytes.len() as u32 }, fence);
    }

    pub fn post(&mut self, work: Work, fence: bool) {
        let flags = SendFlags { signalled: true, solicited: true, fence };
        assert!(self.pair.send.push(work, &[], flags, 0).is_ok());
        self.pair.send.post(|buffer| self.spare.push(buffer)).unwrap();
    }

    /// Waits until all that was posted has completed, or something has failed.
    pub fn settle(&mut self) -> Result<(), CompletionError> {
        let mut reclaim = |work, _| {
            if let Some(Work::Send { buffer, .. }) = work {
                self.spare.push(buffer);
            }
        };
        wait_for("completions", || match self.pair.send.poll(&mut reclaim) {
            Ok(_) => (self.pair.send.held() == 0).then_some(Ok(())),
            Err(error) => Some(Err(error)),
        })
    }

    /// The next SEND from the other end.
    pub fn receive(&mut self) -> Vec<u8> {
        let queue = &mut self.pair.receive;
        let bytes = wait_for("a frame", || {
            queue.poll().unwrap();
            queue.front().map(|(buffer, length)| buffer[..length].to_vec())
        });
        let buffer = queue.pop().unwrap();
        assert!(queue.push(buffer).is_ok());
        queue.post().unwrap();
        bytes
    }

    /// The header of the next SEND, which must have a checksum.
    pub fn receive_header(&mut self) -> Header {
        let frame = self.receive();
        let bytes = frame.first_chunk().expect("a whole header");
        let header = Header::decode(bytes).unwrap();
        assert_eq!(*bytes, header.encode_with_checksum());
        header
    }
}
