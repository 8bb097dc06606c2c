//! A flush never reports a loss as success.

use rds::{Access, Status, Transfer};
use rds_tests::Cluster;

use super::*;

/// A socket with a link to a peer, at which its destination is not bound.
struct Linked {
    socket: Socket,
    to: SocketAddr,
    cluster: Cluster<2>,
}

impl Linked {
    fn start() -> Self {
        let daemon = Daemon::builder().supervised().config("timeouts.peer = '1min'");
        let cluster = Cluster::start(daemon);
        let [a, b] = &cluster.members;
        let (socket, to) = (try_bind(&a.daemon, (a.ip(), 0)).unwrap(), (b.ip(), 5000).into());
        socket.send_to(b"x", to).unwrap();
        socket.flush().expect("a message for an unbound port is acknowledged");
        Self { socket, to, cluster }
    }

    /// Stops the peer, and sends it messages that it will therefore not acknowledge.
    fn send_to_the_stopped_peer(&self) {
        let [a, b] = &self.cluster.members;
        b.daemon.stop();
        (0..100).for_each(|_| _ = self.socket.send_to(b"x", self.to).unwrap());
        a.daemon.wait_for_unacknowledged(b.ip(), 100);
    }

    fn lose_the_peers_state(&mut self) {
        let [a, b] = &mut self.cluster.members;
        b.daemon.restart_from_nothing();
        wait_until("the new daemon", || a.daemon.counter("peer_restarts") > 0);
        a.ping(b);
    }

    #[track_caller]
    fn assert_recovered(&self) {
        self.socket.flush().expect("a loss is reported once");
        self.socket.send_to(b"x", self.to).unwrap();
        self.socket.flush().expect("later messages are acknowledged");
    }
}

#[track_caller]
fn assert_lost(outcome: rds::Result<()>) {
    assert_eq!(outcome.map_err(|error| error.errno()), Err(libc::EIO));
}

#[test]
fn a_waiting_flush_fails_once_when_the_peer_loses_its_state() {
    let mut linked = Linked::start();
    linked.send_to_the_stopped_peer();
    let socket = linked.socket.try_clone().unwrap();
    assert_lost(blocked_until(|| socket.flush(), || linked.lose_the_peers_state()));
    linked.assert_recovered();
}

#[test]
fn a_later_flush_reports_the_loss_to_its_own_socket_even_after_a_restart() {
    let mut linked = Linked::start();
    let a = &linked.cluster.members[0];
    let bystander = try_bind(&a.daemon, (a.ip(), 0)).unwrap();
    linked.send_to_the_stopped_peer();
    linked.socket.set_nonblocking(true).unwrap();
    assert_fails(linked.socket.flush(), libc::EAGAIN, "not acknowledged");
    linked.lose_the_peers_state();
    linked.cluster.members[0].daemon.crash();

    bystander.send_to(b"x", linked.to).unwrap();
    bystander.flush().expect("this socket lost nothing");
    assert_lost(linked.socket.flush());
    linked.socket.set_nonblocking(false).unwrap();
    linked.assert_recovered();
}

#[test]
fn an_asynchronous_flush_fails_once() {
    let mut linked = Linked::start();
    linked.send_to_the_stopped_peer();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let socket = rds::tokio::Socket::new(linked.socket.try_clone().unwrap()).unwrap();
        let flush = |limit| tokio::time::timeout(limit, socket.flush());
        assert!(flush(PAUSE).await.is_err(), "the flush did not wait");
        let mut waiting = Box::pin(flush(PATIENCE));
        assert!(tokio::time::timeout(PAUSE, &mut waiting).await.is_err());
        linked.lose_the_peers_state();
        assert_lost(waiting.await.unwrap());

        flush(PATIENCE).await.unwrap().expect("a loss is reported once");
        socket.send_to(b"x", linked.to).await.unwrap();
        flush(PATIENCE).await.unwrap().expect("later messages are acknowledged");
    });
}

#[test]
fn cancelled_messages_are_no_loss() {
    let mut linked = Linked::start();
    linked.send_to_the_stopped_peer();
    let Linked { socket, to, .. } = &linked;
    blocked_until(|| socket.flush(), || socket.cancel(to).unwrap()).unwrap();
    linked.lose_the_peers_state();
    linked.assert_recovered();
}

#[test]
fn a_flush_fails_once_for_a_destination_that_is_no_longer_allowed() {
    let linked = Linked::start();
    let daemon = &linked.cluster.members[0].daemon;
    daemon.reload("allow_peers = ['192.0.2.0/24']");
    linked.socket.send_to(b"x", linked.to).unwrap();
    assert_lost(linked.socket.flush());
    assert_eq!(daemon.counter("messages_unroutable"), 1);
    daemon.reload("");
    linked.assert_recovered();
}

#[test]
fn a_flush_fails_once_for_the_message_of_a_failed_transfer() {
    let linked = Linked::start();
    let Linked { socket, cluster, .. } = &linked;
    let source = socket.allocate_region(8).unwrap();
    for member in &cluster.members {
        let owner = try_bind(&member.daemon, (member.ip(), 0)).unwrap();
        let region = owner.allocate_region(8).unwrap();
        let offer = region.offer(.., Access::Read).unwrap();
        let write = Transfer::write(&source, .., offer.cookie());
        socket.send_transfer(b"written", write, owner.local_addr().unwrap()).unwrap();
        assert_lost(socket.flush());
        assert_eq!(socket.recv_completion().unwrap().status, Status::RemoteError);
        linked.assert_recovered();
    }
}
