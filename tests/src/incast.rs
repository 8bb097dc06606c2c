//! Many senders, from many peers, onto one port that nobody reads.

use std::net::{IpAddr, SocketAddr};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::network::ipv4_of;
use crate::traffic::{Inbox, LARGEST_BYTES, Sizes, Stream};
use crate::{DaemonBuilder, Endpoint, Member, Network, checks, scale, wait_until};

/// The port that is flooded.
pub const PORT: u16 = 6000;
const FIRST_SENDER_PORT: u16 = 7000;
/// The peers lie on both sides of it, so that each end dials some of the links.
const RECEIVING_HOST: u8 = 125;

/// What is sent. All of it fits the senders' buffers, so it is all on its way before any of them
/// can hear of congestion.
#[derive(Clone, Copy, Debug)]
pub struct Flood {
    /// Addresses of the sending daemon, each with a link of its own. At most 200.
    pub peers: u8,
    /// Sockets, spread over those.
    pub senders: u16,
    /// Messages from each.
    pub messages: u64,
    /// The size of each message.
    pub bytes: usize,
    /// The sending daemon's limits on unacknowledged bytes.
    pub send_limit_bytes: u64,
    /// The receiving daemon's `limits.overflow_bytes_per_user`.
    pub overflow_limit_bytes: u64,
}

impl Flood {
    /// Messages of 8 bytes, whose headers take the room.
    pub fn small() -> Self {
        Self { messages: 8000, bytes: 8, ..Self::large() }
    }

    /// One of the largest messages from each sender.
    pub fn large() -> Self {
        let full = Self { messages: 1, bytes: LARGEST_BYTES, ..Self::crowd() };
        scale(Self { peers: 10, senders: 50, overflow_limit_bytes: 8 << 20, ..full }, full)
    }

    /// 1,000 senders from 100 peers, with more than the receiver's default limit takes.
    pub fn crowd() -> Self {
        Self {
            peers: 100,
            senders: 1000,
            messages: 3,
            bytes: 50_000,
            // One daemon stands in for many hosts, so it gets the budget of many.
            send_limit_bytes: 4 << 30,
            overflow_limit_bytes: 96 << 20,
        }
    }

    /// The messages of all senders.
    pub fn total(&self) -> u64 {
        u64::from(self.senders) * self.messages
    }
}

/// A flood that has reached the overflow of its port.
#[derive(Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Incast {
    pub senders: Vec<(Endpoint, Stream)>,
    pub reader: Inbox,
    pub sending: Member,
    pub receiving: Member,
    pub peers: Vec<IpAddr>,
    pub flood: Flood,
    _network: Network,
}

impl Incast {
    /// Starts both daemons, with `settings` added to their configuration, and sends the flood.
    #[track_caller]
    pub fn start([sending, receiving]: [DaemonBuilder; 2], settings: &str, flood: Flood) -> Self {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).expect("getrlimit");
        setrlimit(Resource::RLIMIT_NOFILE, most, most).expect("setrlimit");
        let (send, overflow) = (flood.send_limit_bytes, flood.overflow_limit_bytes);
        // No link may end just because the machine is busy.
        let configuration = format!(
            "timeouts.peer = '10min'\ntimeouts.connect = '1min'\n{settings}
             limits.send_bytes = {send}\nlimits.send_bytes_per_user = {send}
             limits.overflow_bytes_per_user = {overflow}"
        );
        let (network, [host]) = Network::with_hosts();
        let sending = Member::start(host, sending.tcp("eth0").config(&configuration));
        let receiving =
            Member::start(network.add_host(RECEIVING_HOST), receiving.config(&configuration));

        let numbers = (1..).flat_map(|step| [RECEIVING_HOST - step, RECEIVING_HOST + step]);
        let peers: Vec<_> = numbers.take(flood.peers.into()).map(|it| ipv4_of(0, it)).collect();
        sending.add_addresses(&peers);
        let stack = sending.daemon.stack();
        peers.iter().for_each(|&peer| checks::ping(&stack, peer, receiving.ip()));
        let sender = |(&peer, port)| {
            let stream =
                Stream::new(Sizes::Fixed(flood.bytes), (peer, port), (receiving.ip(), PORT));
            (stack.bind(stream.source()), stream)
        };
        let ports = FIRST_SENDER_PORT..FIRST_SENDER_PORT + flood.senders;
        let senders: Vec<_> = peers.iter().cycle().zip(ports).map(sender).collect();
        let reader = Inbox::new(receiving.bind(PORT), senders.iter().map(|(_, stream)| *stream));

        receiving.daemon.while_stopped(|| {
            senders.iter().for_each(|(socket, stream)| stream.send(socket, 0..flood.messages));
        });
        wait_until("the overflow to fill", || {
            receiving.daemon.pool_bytes("overflow") >= overflow / 2
        });
        Self { senders, reader, sending, receiving, peers, flood, _network: network }
    }

    /// The flooded port.
    pub fn target(&self) -> SocketAddr {
        (self.receiving.ip(), PORT).into()
    }

    /// Checks that the overflow is within its user's limit, and each pool within its own.
    #[track_caller]
    pub fn assert_within_limits(&self) {
        let overflow = self.receiving.daemon.pool_bytes("overflow");
        assert!(overflow <= self.flood.overflow_limit_bytes, "{overflow} bytes of overflow");
        for pool in [&self.sending, &self.receiving].iter().flat_map(|it| it.daemon.status().pools)
        {
            // A live peer whose queue is empty takes one message even beyond the budget.
            let peers = if pool.name == "send log" { self.peers.len() } else { 0 };
            let beyond_bytes = (peers * self.flood.bytes) as u64;
            assert!(pool.used_bytes <= pool.limit_bytes + beyond_bytes, "{pool:?}");
        }
    }

    /// Reads the rest of the flood. Then each sender that is left flushes and sends once more.
    #[track_caller]
    pub fn finish(&mut self) {
        let (messages, read) = (self.flood.messages, self.reader.counts().sum::<u64>());
        self.reader.receive(self.flood.total() - read);
        assert!(self.reader.counts().all(|count| count == messages));
        for (socket, stream) in &self.senders {
            socket.rds().flush().expect("nothing was lost");
            stream.send(socket, messages..messages + 1);
            self.reader.receive(1);
        }
        self.reader.socket.assert_empty();
    }
}
