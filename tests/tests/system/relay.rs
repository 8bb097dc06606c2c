//! Someone on the path between two members, who records, replays, alters and truncates.
//!
//! The relay has an address between theirs, and each takes it for the other, as behind NAT.

use std::io::{Read, Write};
use std::net::{IpAddr, Shutdown, TcpListener, TcpStream};
use std::thread;

use rds_proto::wire::{Extension, HEADER_BYTES, Header, TCP_PORT};
use rds_tests::keys::{KeyFile, wait_for_problem};
use rds_tests::scripted_peer::{ScriptedPeer, frame, message};
use rds_tests::{Daemon, Host, Member, Network, on_network, wait_for};

const PORT: u16 = 4000;
const MARK: &[u8] = b"what the members tell each other";
const MESSAGES: u32 = 1500;

/// What is done to one frame.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Deed {
    Alter,
    Truncate,
    Repeat,
    /// A message in the clear takes its place.
    Replace,
    Omit,
}

struct Relay {
    _network: Network,
    host: Host,
    listener: TcpListener,
    dialler: Member,
    acceptor: Member,
    _key: KeyFile,
}

/// Passes frames on until either end hangs up, and gives those that it has seen. If it is to do a
/// deed, it does so to the frame with that number.
fn pump(mut from: &TcpStream, mut to: &TcpStream, plan: Option<(usize, Deed)>) -> Vec<u8> {
    let mut seen = Vec::new();
    for number in 0.. {
        let mut bytes = vec![0; HEADER_BYTES];
        let Ok(()) = from.read_exact(&mut bytes) else { break };
        let header = Header::decode(bytes.first_chunk().unwrap()).unwrap();
        let Ok(_) = from.take(header.length.into()).read_to_end(&mut bytes) else { break };
        seen.extend(&bytes);
        let (deed, length) = (plan.filter(|it| it.0 == number).map(|it| it.1), bytes.len());
        match deed {
            // In the clear this is a part of the map, or of an address.
            Some(Deed::Alter) if header.extensions.first() != Some(Extension::Records) => {
                bytes[HEADER_BYTES + 18] ^= 1;
            }
            Some(Deed::Alter) => bytes[length - 1] ^= 1,
            Some(Deed::Truncate) => bytes.truncate(length - 1),
            Some(Deed::Repeat) => bytes = bytes.repeat(2),
            Some(Deed::Replace) => bytes = frame(message(u64::MAX / 2, PORT), b"forged"),
            Some(Deed::Omit) => bytes.clear(),
            None => {}
        }
        if to.write_all(&bytes).is_err() || deed == Some(Deed::Truncate) {
            break;
        }
    }
    [from, to].iter().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
    seen
}

impl Relay {
    fn start() -> Self {
        let (_network, [low, host, high]) = Network::with_hosts();
        let listener = host.enter(|| TcpListener::bind(on_network(host.ipv4(), TCP_PORT))).unwrap();
        listener.set_nonblocking(true).unwrap();
        let _key = KeyFile::generate();
        // So a link ends only because a daemon has noticed the deed.
        let timeouts = "[timeouts]\nredial = '5ms'\nconnect = '10min'\npeer = '10min'";
        let builder = Daemon::builder().config(&(_key.setting("require") + timeouts));
        let [dialler, acceptor] = [low, high].map(|host| Member::start(host, builder.clone()));
        Self { _network, host, listener, dialler, acceptor, _key }
    }

    /// The dialler's next connection. The acceptor's are knocks, which it does not need.
    fn accept(&self) -> ScriptedPeer {
        let from_dialler =
            || self.listener.accept().ok().filter(|(_, it)| it.ip() == self.dialler.ip());
        ScriptedPeer::over(wait_for("a dial", from_dialler).0)
    }

    fn dial(&self, to: IpAddr) -> ScriptedPeer {
        ScriptedPeer::dial(&self.host, self.host.ipv4(), to)
    }

    /// Joins the next dial to `to` until it ends, and gives what went there and what came back.
    fn carry(&self, to: IpAddr, [there, back]: [Option<(usize, Deed)>; 2]) -> [Vec<u8>; 2] {
        let (ScriptedPeer(near), ScriptedPeer(far)) = (self.accept(), self.dial(to));
        let started = std::time::Instant::now();
        let seen = thread::scope(|scope| {
            let answers = scope.spawn(|| pump(&far, &near, back));
            [pump(&near, &far, there), answers.join().unwrap()]
        });
        assert!(started.elapsed() < rds_tests::PATIENCE, "{there:?} {back:?} went unnoticed");
        seen
    }

    fn links(&self) -> u64 {
        self.dialler.daemon.counter("links_established")
            + self.acceptor.daemon.counter("links_established")
    }
}

fn payload(number: u32) -> Vec<u8> {
    [&number.to_be_bytes()[..], &MARK.repeat(300)].concat()
}

#[test]
fn it_reads_nothing_and_changes_nothing() {
    let relay = Relay::start();
    let (sender, reader) = (relay.dialler.bind(PORT), relay.acceptor.bind(PORT));
    let (through, to) = (relay.host.ipv4(), relay.acceptor.ip());
    let capture = thread::scope(|scope| {
        scope.spawn(|| {
            (0..MESSAGES)
                .for_each(|it| _ = sender.send_to(&payload(it), (through, PORT).into()).unwrap());
        });
        scope.spawn(|| {
            let mut buffer = [0; 16 << 10];
            for number in 0..MESSAGES {
                let (length, _) = reader.recv_from(&mut buffer).unwrap();
                assert!(buffer[..length] == payload(number), "message {number} is wrong");
            }
            relay.dialler.daemon.wait_for_unacknowledged(through, 0);
            relay.dialler.daemon.reset(through);
        });
        // The dialler's handshake has four frames, and the acceptor's two.
        for deed in [Deed::Alter, Deed::Truncate, Deed::Repeat, Deed::Replace] {
            (0..4).for_each(|number| _ = relay.carry(to, [Some((number, deed)), None]));
            (0..2).for_each(|number| _ = relay.carry(to, [None, Some((number, deed))]));
            assert_eq!(relay.links(), 0, "a link has survived {deed:?}");
        }
        for deed in [Deed::Alter, Deed::Truncate, Deed::Repeat, Deed::Replace, Deed::Omit] {
            relay.carry(to, [Some((10, deed)), None]);
            relay.carry(to, [None, Some((6, deed))]);
        }
        relay.carry(to, [None; 2])
    });
    assert!(capture[0].len() > 500 * payload(0).len(), "the capture has missed the traffic");
    assert!(capture.iter().all(|bytes| bytes.windows(8).all(|it| it != &MARK[..8])));

    let links = relay.links();
    for (mut replayer, recorded) in [relay.dial(to), relay.accept()].into_iter().zip(&capture) {
        replayer.write(recorded);
        replayer.wait_for_hang_up();
    }
    // The dialler's own key would satisfy it.
    relay.carry(relay.dialler.ip(), [None; 2]);
    wait_for_problem(&relay.dialler.daemon, "leads back to this daemon");
    assert_eq!(relay.links(), links);
    [sender, reader].iter().for_each(|socket| socket.assert_empty());
}
