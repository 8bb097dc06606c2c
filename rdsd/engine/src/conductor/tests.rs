//! The policies of redialling, admitting and reaping, with a transport that the test plays by hand.

use std::fmt::Display;
use std::time::Duration;

use parking_lot::Mutex;
use rds_proto::Transport;
use rds_proto::wire::Violation;
use rdsd_base::{
    Admission, Capabilities, Decision, Errand, FrameSink, Limits, Link, LinkError, LinkId, LinkKey,
    Outbox, Peer, Scheduler, Severity, Silence,
};
use rdsd_fakes::{host, start_time, state_memory, zeroed};
use rdsd_store::layout::Envelope;
use rdsd_store::{SessionKey, SocketId};

use super::*;
use rdsd_store::Uid;

const USER: Principal = Principal::User(Uid(1000));
const MILLISECOND: Duration = Duration::from_millis(1);

/// Keeps what the conductor says.
#[derive(Default)]
struct Mail {
    reports: Mutex<Vec<Report>>,
    commands: Mutex<Vec<Command>>,
    events: Mutex<Vec<String>>,
}

impl EventLog for Mail {
    fn record(&self, _: Severity, _: Topic, _: &dyn Display, text: &dyn Display) {
        self.events.lock().push(text.to_string());
    }
}

impl Scheduler for Mail {
    fn schedule(&self, _: WorkerId, _: Task) {}
}

impl Runtime for Mail {
    fn command(&self, _: WorkerId, command: Command) {
        self.commands.lock().push(command);
    }

    fn report(&self, report: Report) {
        self.reports.lock().push(report);
    }

    fn defer(&self, _: Duration, errand: Errand) {
        errand();
    }

    fn unix_micros(&self) -> u64 {
        1
    }

    fn clock(&self) -> Duration {
        Duration::ZERO
    }

    /// With this, each pause is half of the longest that it may be.
    fn random(&self) -> u64 {
        0
    }
}

/// The conductor only passes a link on.
struct Undriven;

impl Link for Undriven {
    fn capabilities(&self) -> Capabilities {
        Capabilities::of_stream()
    }

    fn watch(&mut self, _: WorkerId, _: Task) -> Result<(), LinkError> {
        unreachable!()
    }

    fn unwatch(&mut self, _: WorkerId) {}

    fn receive(
        &mut self,
        _: &mut dyn FrameSink,
        _: &Counters,
        _: Instant,
    ) -> Result<bool, LinkError> {
        unreachable!()
    }

    fn transmit(&mut self, _: &mut Outbox, _: &Counters) -> Result<bool, LinkError> {
        unreachable!()
    }

    fn pending_bytes(&self) -> usize {
        unreachable!()
    }

    fn arm(&mut self, _: bool) -> Result<bool, LinkError> {
        unreachable!()
    }

    fn shrink(&mut self) -> bool {
        false
    }
}

struct Rig {
    conductor: Conductor,
    mail: Arc<Mail>,
    transport: Transport,
    now: Instant,
}

fn to(peer: u8) -> SessionKey {
    SessionKey { local: host(1), remote: host(peer), tos: 0 }
}

fn tcp(key: SessionKey) -> LinkKey {
    LinkKey::direct(key, Transport::Tcp)
}

impl Rig {
    fn new(limits: Limits) -> Self {
        Self::on(Transport::Tcp, limits)
    }

    fn on(transport: Transport, limits: Limits) -> Self {
        let (mail, now) = (Arc::new(Mail::default()), start_time());
        let policy = Policy { limits, ..Policy::default() };
        let options = Options { page_bytes: 4096, workers: 1, registered_log_bytes: 0, policy };
        let (state, board) =
            (State::create(state_memory(), 2), zeroed(size_of::<rds_proto::client::Board>()));
        let mut conductor = Conductor::create(mail.clone(), options, state, board);
        let networked = [(host(1), (transport, None))].into();
        conductor.set_addresses(Addresses { networked, ..Addresses::default() }, now);
        Self { conductor, mail, transport, now }
    }

    /// Opens a session as a send by `user` would.
    fn open(&mut self, peer: u8, user: Principal) -> Result<Arc<Session>, Refusal> {
        let session = self.conductor.router.sessions.open(to(peer), self.transport, Some(user));
        for report in std::mem::take(&mut *self.mail.reports.lock()) {
            self.conductor.handle(report, self.now);
        }
        session
    }

    /// Waits for the next dial, and returns how long that took.
    fn dial(&mut self) -> Duration {
        let at = self.conductor.peers.next_dial(self.now).expect("a dial is planned");
        let pause = at - std::mem::replace(&mut self.now, at);
        assert!(self.conductor.peers.take_dial(at).is_some());
        pause
    }

    fn fail(&mut self, peer: u8) {
        self.conductor.peers.failed(tcp(to(peer)), Silence::NoGreeting.into(), self.now);
    }

    fn link_up(&mut self, peer: u8) {
        self.conductor.peers.established(
            (LinkKey::direct(to(peer), self.transport), rdsd_base::Dialler::We),
            LinkId(1),
            Box::new(Undriven),
            self.now,
        );
        self.conductor.peers.greeted(to(peer), LinkId(1), Peer::Kernel, self.now);
    }

    fn link_down(&mut self, peer: u8, age: Duration, reason: LinkError) {
        self.now += age;
        self.conductor.peers.link_ended(to(peer), LinkId(1), reason, self.now);
    }

    /// Why a peer's request is refused, if it is.
    fn refusal(&mut self, key: SessionKey) -> Option<String> {
        let is_refused = self.conductor.peers.admit(tcp(key), self.now) == Admission::Refused;
        is_refused.then(|| self.mail.events.lock().pop().expect("the operator is told"))
    }

    /// The peers that still have sessions after `time`.
    fn peers_after(&mut self, time: Duration) -> Vec<Host> {
        self.now += time;
        self.conductor.tick(self.now);
        self.conductor.router.sessions.all().iter().map(|session| session.key.remote).collect()
    }
}

#[test]
fn pauses_between_dials_double_up_to_a_limit_and_the_same_failure_is_told_once() {
    let mut rig = Rig::new(Limits::default());
    rig.open(2, USER).unwrap();
    let pauses = [(); 13].map(|()| (rig.dial().as_millis(), rig.fail(2)).0);
    assert_eq!(pauses, [0, 0, 2, 4, 8, 16, 32, 64, 128, 256, 500, 500, 500]);
    assert_eq!(rig.mail.events.lock().iter().filter(|it| it.starts_with("no link")).count(), 1);
}

#[test]
fn only_a_link_that_worked_is_redialled_at_once() {
    let mut rig = Rig::new(Limits::default());
    rig.open(2, USER).unwrap();
    rig.dial();
    rig.fail(2);
    rig.dial();
    let (brief, long, reset) = (MILLISECOND, 100 * MILLISECOND, LinkError::from(Decision::Reset));
    let ends = [(brief, reset.clone()), (long, Violation::Transfer.into()), (long, reset)];
    let is_prompt = ends.map(|(age, reason)| {
        rig.link_up(2);
        rig.link_down(2, age, reason);
        rig.dial().is_zero()
    });
    assert_eq!(is_prompt, [false, false, true]);
}

#[test]
fn the_limits_on_sessions_are_for_each_user_and_for_all() {
    let mut rig = Rig::new(Limits { sessions: 2, sessions_per_user: 1, ..Limits::default() });
    let opens = [(2, 1), (3, 1), (2, 1), (3, 2), (4, 3)];
    let refusals = opens.map(|(peer, user)| rig.open(peer, Principal::User(Uid(user))).err());
    let (user, daemon) = (Some(Refusal::UserSessions), Some(Refusal::DaemonSessions));
    assert_eq!(refusals, [None, user, None, None, daemon]);
}

#[test]
fn a_dead_peer_that_another_user_sends_to_leaves_room_for_a_live_one() {
    let mut rig = Rig::new(Limits { sessions_per_user: 2, ..Limits::default() });
    let refusals = [(2, USER), (3, USER), (4, USER), (4, Principal::User(Uid(2)))]
        .map(|(peer, user)| rig.open(peer, user).err());
    assert_eq!(refusals, [None, None, Some(Refusal::UserSessions), None]);
    rig.link_up(2);

    assert_eq!(rig.open(5, USER).err(), Some(Refusal::UserSessions));
    rig.link_up(5);
    assert!(rig.open(5, USER).is_ok());
}

#[test]
fn a_refused_peer_is_reported_with_the_cause() {
    let mut rig = Rig::new(Limits { handshakes: 1, ..Limits::default() });
    assert!(rig.refusal(to(1)).unwrap().contains("not another host's"));
    assert!(rig.refusal(SessionKey { local: host(9), ..to(2) }).unwrap().contains("not served"));
    assert_eq!((rig.refusal(to(2)), rig.refusal(to(2))), (None, None));
    assert!(rig.refusal(to(3)).unwrap().contains("limits.handshakes"));
    rig.link_up(2);
    assert_eq!(rig.refusal(to(3)), None);
}

#[test]
fn a_reload_that_disallows_a_peer_ends_its_link_and_neither_dials_nor_admits_it() {
    let mut rig = Rig::new(Limits::default());
    for peer in [2, 3] {
        rig.open(peer, USER).unwrap();
        rig.link_up(peer);
    }
    rig.mail.commands.lock().clear();
    let allow_peers = vec![host(3).ip().into()];
    rig.conductor.set_policy(Policy { allow_peers, ..Policy::default() }, rig.now);
    let commands = std::mem::take(&mut *rig.mail.commands.lock());
    let [Command(CommandKind::Detach { slot, reason, .. })] = &commands[..] else { panic!() };
    assert_eq!(rig.conductor.router.sessions.in_slot(*slot).unwrap().key, to(2));

    rig.link_down(2, Duration::from_secs(1), reason.clone());
    assert_eq!(rig.conductor.peers.take_dial(rig.now), None);
    assert!(rig.refusal(to(2)).unwrap().contains("allow_peers"));
    assert_eq!(rig.open(2, USER).err(), Some(Refusal::PeerNotAllowed));
}

#[test]
fn a_stranger_that_never_spoke_is_forgotten_and_not_called_back() {
    let mut rig = Rig::new(Limits::default());
    assert_eq!(rig.refusal(to(2)), None);
    rig.fail(2);
    assert_eq!(
        (rig.conductor.peers.next_dial(rig.now), rig.peers_after(Duration::ZERO)),
        (None, vec![])
    );
}

#[test]
fn only_a_session_with_no_link_and_no_message_is_reaped() {
    let (mut rig, idle) = (Rig::new(Limits::default()), Policy::default().timeouts.idle_session);
    let [with_message, ..] = [2, 3, 4].map(|peer| rig.open(peer, USER).unwrap());
    let socket = SocketId::new(1, SocketSlot::new(0).unwrap());
    let envelope = Envelope {
        owner: Some(socket),
        source_port: 9,
        destination_port: 9,
        ..Envelope::default()
    };
    let mut appender = with_message.appender().unwrap();
    appender
        .append((USER, socket), envelope, rdsd_session::Payload::Copied([].as_slice().into()))
        .unwrap();
    appender.commit(&mut rig.conductor.journal, || ());
    rig.link_up(3);
    assert_eq!(rig.peers_after(idle - MILLISECOND), [2, 3, 4].map(host));
    assert_eq!(rig.peers_after(MILLISECOND), [2, 3].map(host));
}

#[test]
fn at_the_limit_an_idle_session_makes_way_within_a_second() {
    let mut rig = Rig::new(Limits { sessions: 1, ..Limits::default() });
    rig.open(2, USER).unwrap();
    assert_eq!(rig.peers_after(Duration::from_secs(1)), []);
    assert!(rig.open(3, USER).is_ok());
}

#[test]
fn a_queue_pair_that_was_dialled_for_a_reaped_session_is_not_used_for_the_next() {
    let mut rig = Rig::on(Transport::Rdma, Limits::default());
    rig.open(2, USER).unwrap();
    rig.dial();
    assert_eq!(rig.peers_after(Policy::default().timeouts.idle_session), []);
    rig.open(2, USER).unwrap();
    rig.link_up(2);
    assert!(rig.mail.commands.lock().is_empty());
    rig.dial();
    rig.link_up(2);
    assert_eq!(rig.conductor.peers.peer(to(2)), Some(Peer::Kernel));
}

/// A kernel may have sent on it already, and would not do so again.
#[test]
fn a_stream_that_was_dialled_for_a_reaped_session_is_kept() {
    for is_opened_again in [false, true] {
        let mut rig = Rig::new(Limits::default());
        rig.open(2, USER).unwrap();
        rig.dial();
        assert_eq!(rig.peers_after(Policy::default().timeouts.idle_session), []);
        if is_opened_again {
            rig.open(2, USER).unwrap();
        }
        rig.link_up(2);
        assert_eq!(rig.conductor.peers.peer(to(2)), Some(Peer::Kernel));
        assert_eq!(rig.conductor.peers.next_dial(rig.now), None);
    }
}
