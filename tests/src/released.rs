//! The last release, as `tests/release/build` builds it from git history.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::daemon::start_test_client;
use crate::traffic::{Sizes, Stream};
use crate::{Daemon, DaemonBuilder, Endpoint, Node, PATIENCE, Process, Stack, built};

/// One of the release's programs or libraries, such as `rdsd`, or a file under its `source`.
#[track_caller]
pub fn path(name: &str) -> PathBuf {
    let path = built("rdsd").with_file_name("released").join(name);
    assert!(path.exists(), "{} is missing: run `make test-release-programs`", path.display());
    path
}

/// The release's daemon.
#[track_caller]
pub fn daemon() -> DaemonBuilder {
    Daemon::builder().program(path("rdsd"))
}

/// What goes each way between [`Clients`] and their [`Counterpart`]. A third of it is more than the
/// buffers on its way hold, so the sender cannot finish before the last third is asked for.
const MESSAGES: u64 = 75;
const MESSAGE_BYTES: usize = 70_001;
const COUNTERPART_BUFFER_BYTES: usize = 100_000;
const SENDER_PORT: u16 = 4600;
const RECEIVER_PORT: u16 = 4601;
const COUNTERPART_PORT: u16 = 4602;

/// A sender and a receiver of checked traffic: the release's `rds-test-client`, linked with the
/// release's crate. They work out the messages as [`Stream`] did in the release.
#[derive(Debug)]
pub struct Clients([Process; 2]);

impl Clients {
    /// Starts them at the daemon of `socket`. Their counterpart must be bound already.
    #[track_caller]
    pub fn start(socket: &Path, local: IpAddr, remote: IpAddr) -> Self {
        let remote = SocketAddr::new(remote, COUNTERPART_PORT);
        Self([("send", SENDER_PORT), ("receive", RECEIVER_PORT)].map(|(role, port)| {
            let local = SocketAddr::new(local, port);
            let arguments = format!("{role} {local} {remote} {MESSAGE_BYTES} {MESSAGES}");
            start_test_client(&mut Command::new(path("rds-test-client")), socket, &arguments)
        }))
    }

    /// Waits until both have ended, having found nothing wrong.
    #[track_caller]
    pub fn finish(mut self) {
        assert!(self.0.iter_mut().all(|client| client.wait().success()), "an old client failed");
    }

    /// Runs `upgrade` while another node runs [`Counterpart::across_an_upgrade`].
    pub fn across_an_upgrade(self, node: &Node, upgrade: impl FnOnce()) {
        node.barrier("the old clients are bound");
        node.barrier("the old clients are at work");
        upgrade();
        node.barrier("upgraded");
        node.barrier("the old clients' messages are checked");
        self.finish();
    }
}

/// The socket that [`Clients`] talk to. It sets their pace.
#[derive(Debug)]
pub struct Counterpart {
    socket: Endpoint,
    outgoing: Stream,
    incoming: Stream,
    exchanged: u64,
}

impl Counterpart {
    /// Binds it, for clients at `remote`.
    #[track_caller]
    pub fn bind(stack: &Stack, local: IpAddr, remote: IpAddr) -> Self {
        let (own, sizes) = (SocketAddr::new(local, COUNTERPART_PORT), Sizes::Fixed(MESSAGE_BYTES));
        let socket = stack.bind(own);
        socket.set_receive_buffer(COUNTERPART_BUFFER_BYTES);
        // An emulated guest takes long to install a package.
        socket.set_timeouts(3 * PATIENCE);
        Self {
            socket,
            outgoing: Stream::new(sizes, own, (remote, RECEIVER_PORT)),
            incoming: Stream::new(sizes, (remote, SENDER_PORT), own),
            exchanged: 0,
        }
    }

    /// Sends and checks the next third of the messages.
    #[track_caller]
    pub fn exchange_a_third(&mut self) {
        for index in self.exchanged..self.exchanged + MESSAGES / 3 {
            self.outgoing.send(&self.socket, index..index + 1);
            self.incoming.receive(&self.socket, index..index + 1);
        }
        self.exchanged += MESSAGES / 3;
    }

    /// Exchanges the last third, and checks that nothing follows it.
    #[track_caller]
    pub fn finish(&mut self) {
        self.exchange_a_third();
        assert_eq!(self.exchanged, MESSAGES);
        self.socket.rds().flush().expect("the last acks");
        self.socket.assert_empty();
    }

    /// Exchanges messages before, during and after another node's [`Clients::across_an_upgrade`].
    pub fn across_an_upgrade(&mut self, node: &Node) {
        node.barrier("the old clients are bound");
        self.exchange_a_third();
        node.barrier("the old clients are at work");
        self.exchange_a_third();
        node.barrier("upgraded");
        self.finish();
        node.barrier("the old clients' messages are checked");
    }
}
