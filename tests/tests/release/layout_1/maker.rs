//! Has the release make the image, for `make release-images`.

use std::sync::atomic::Ordering::Acquire;
use std::time::SystemTime;

use rds::{Access, Cookie, Offer, Region, Socket, Transfer};
use rds_proto::wire::{Extension, Extensions, Header, flag};
use rds_tests::raw_client::RawClient;
use rds_tests::scripted_peer::frame;
use rds_tests::{Daemon, as_user, on_network, released, wait_until};

use super::scene::*;
use crate::image::{Capture, Image};

/// More steps than it takes to set the scene, so that the daemon dies under the streamer.
const FIRST_FATAL_STEP: u64 = 2500;

#[test]
#[ignore = "it rewrites a checked-in image"]
fn make_the_image() {
    // The number of steps varies a little, and only some of a commit's leave it half applied.
    let mut attempts = (FIRST_FATAL_STEP..FIRST_FATAL_STEP + 100).map(run_until_killed);
    let (image, mut facts) = attempts.find(|(image, _)| is_half_applied(image)).unwrap();

    let hosts = Hosts::new();
    let (daemon, _clients) = image.hand_to(released::daemon());
    let daemon = hosts.start(daemon, "");
    let messages = LOGGED.len() + facts.streamed_messages + IN_SENDERS_RING.len();
    wait_until("the rings to be drained", || {
        daemon.session(MAIN.ip).unwrap().next_sequence == facts.first_sequence + messages as u64
            && daemon.session(NEIGHBOUR.ip).unwrap().queued_messages == QUEUED_FOR_NEIGHBOUR
    });
    facts.status = stored_status(&daemon);
    image.save(IMAGE, &facts);
}

/// Whether the redo record has been applied in part, whichever part that is.
fn is_half_applied(image: &Image) -> bool {
    let pairs = image.word(word::SECOND_REDO_RECORD);
    let is_applied = |index: &u64| {
        let pair = word::SECOND_REDO_RECORD + 1 + 2 * index;
        image.word(image.word(pair)) == image.word(pair + 1)
    };
    let applied = (0..pairs).filter(is_applied).count() as u64;
    println!("{applied} of {pairs} words were applied");
    (1..pairs).contains(&applied)
}

fn bind(daemon: &Daemon, client: Client) -> Socket {
    let options = Socket::options().daemon(daemon.socket_path());
    as_user(client.uid, 0, || options.bind(client.address())).unwrap()
}

fn send(socket: &Socket, message: Message, peer: Peer) {
    socket.send_to(&message.payload(), on_network(peer.ip, message.destination_port)).unwrap();
}

/// Waits until the daemon has taken what the socket sent, as it must before it answers a request.
fn wait_until_taken(socket: &Socket) {
    socket.cancel((MAIN.ip, 9)).unwrap();
}

fn run_until_killed(fatal_step: u64) -> (Image, Facts) {
    let hosts = Hosts::new();
    let capture = Capture::start("rdsd-crash-points", |daemon| {
        hosts.start(daemon.workers(2).env("RDSD_CRASH_AFTER_STEPS", fatal_step.to_string()), "")
    });
    let daemon = &capture.daemon;
    // They get their slots in this order.
    let [sender, parted, reader, skipper, orphan, to_kernel] =
        [SENDER, PARTED, READER, SKIPPER, ORPHAN, TO_KERNEL].map(|client| bind(daemon, client));
    let _unbound = as_user(UNBOUND_UID, 0, || RawClient::attach(&daemon.socket_path()));
    sender.set_send_buffer_size(1_000_000).unwrap();
    sender.connect((MAIN.ip, 5001)).unwrap();
    reader.set_recv_buffer_size(200_000).unwrap();
    reader.set_timestamps(true).unwrap();

    let mut facts = Facts::default();
    let region = sender.allocate_region(4096).unwrap();
    let (mut main, _offer) = fill_send_log(&hosts, [&sender, &parted], &region, &mut facts);
    fill_overflow(daemon, &mut main, &reader, &mut facts);
    let _neighbour = skip_to_the_rings_start(daemon, &hosts, &skipper);
    // The first send to a host needs a daemon, and the orphan will have none.
    send(&orphan, from(ORPHAN, 9, 1), NEIGHBOUR);
    orphan.cancel(on_network(NEIGHBOUR.ip, 9)).unwrap();
    let _kernel = log_ack_pings(&hosts, &to_kernel);
    drop(hosts.dial(STRANGER));
    wait_until("the stranger to have come and gone", || {
        daemon.log().contains(&STRANGER.ip.to_string()) && daemon.session(STRANGER.ip).is_none()
    });

    close_and_retire(daemon, parted);
    let streamer = bind_streamer(daemon);
    let latest = bind(daemon, LATEST);
    send(&latest, FROM_LATEST, NEIGHBOUR);
    close_and_retire(daemon, latest);
    stream_until_death(&capture, &streamer, &mut facts);

    IN_SENDERS_RING.into_iter().for_each(|message| send(&sender, message, MAIN));
    IN_ORPHANS_RING.into_iter().for_each(|message| send(&orphan, message, NEIGHBOUR));
    let image = capture.image();
    image.set_connected(ORPHANS_SLOT, false);
    // An offer and a region would wait for a daemon when they are dropped.
    drop(capture);
    (image, facts)
}

/// Logs [`LOGGED`], and plays the peer's part in it.
fn fill_send_log(
    hosts: &Hosts,
    [sender, parted]: [&Socket; 2],
    region: &Region,
    facts: &mut Facts,
) -> (Link, Offer) {
    // The first send opens the session, which makes the sender's user its opener.
    send(sender, LOGGED[0].0, MAIN);
    let mut link = hosts.link(MAIN, &[CONGESTED_AT_MAIN]);
    let offer = region.offer(100..200, Access::Read).unwrap();
    (facts.incarnation, facts.offer) = (link.incarnation, offer.cookie().to_bits());

    let mut is_held_up = false;
    for (index, (message, kind)) in LOGGED.into_iter().enumerate() {
        let socket = if message.source_port == PARTED.port { parted } else { sender };
        let (payload, target) = (message.payload(), (MAIN.ip, message.destination_port));
        match kind {
            _ if index == 0 => {}
            Kind::Pong => {
                link.wire.write(&ping(target.1).frame(MAIN.first_sequence, None));
            }
            Kind::WithOffer => _ = socket.send_offer(&payload, &offer, target).unwrap(),
            Kind::AfterFinishedTransfer | Kind::AfterOpenTransfer => {
                is_held_up = kind == Kind::AfterOpenTransfer;
                let write = Transfer::write(region, ..64, Cookie::new(TRANSFER_KEY, 0));
                let token = if is_held_up { OPEN_TOKEN } else { FINISHED_TOKEN };
                socket.send_transfer(&payload, write.token(token), target).unwrap();
                let request = link.wire.read_message().0.extensions.iter().next();
                assert!(matches!(request, Some(Extension::TransferRequest(_))), "{request:?}");
                if !is_held_up {
                    let extensions = Extensions::of([Extension::TransferAnswer { allowed: true }]);
                    link.wire.write(&frame(Header { extensions, ..Header::default() }, &[]));
                }
            }
            _ => send(socket, message, MAIN),
        }
        wait_until_taken(socket);
        if is_held_up {
            continue;
        }
        let sent = link.wire.read_message();
        message.check(&sent);
        facts.first_sequence = sent.0.sequence - index as u64;
        facts.asking_for_acks.extend(sent.0.has(flag::ACK_REQUIRED).then_some(sent.0.sequence));
        if kind == Kind::Acknowledged {
            link.acknowledge(sent.0.sequence);
        }
    }
    assert!(!facts.asking_for_acks.is_empty());
    sender.cancel((MAIN.ip, 5999)).unwrap();
    (link, offer)
}

fn wait_until_delivered(daemon: &Daemon, peer: Peer, messages: usize) {
    let expected = peer.first_sequence + messages as u64;
    wait_until("delivery", || daemon.session(peer.ip).unwrap().expected_sequence == expected);
}

fn fill_overflow(daemon: &Daemon, link: &mut Link, reader: &Socket, facts: &mut Facts) {
    let now_micros = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64;
    let start_micros = now_micros();
    let offer = Extension::RdmaDestination { key: PEERS_OFFER.0, offset: PEERS_OFFER.1 };
    for (sequence, message) in (MAIN.first_sequence + 1..).zip(FOR_READER) {
        link.wire.write(&message.frame(sequence, (message == WITH_PEERS_OFFER).then_some(offer)));
    }
    wait_until_delivered(daemon, MAIN, 1 + FOR_READER.len());
    facts.arrival_micros = (start_micros, now_micros());
    // This moves one message from overflow to the ring, so that the log's head is past its start.
    reader.recv(&mut []).unwrap();
    wait_until_taken(reader);
    assert_eq!(daemon.counter("messages_overflowed"), 4);
}

fn skip_to_the_rings_start(daemon: &Daemon, hosts: &Hosts, skipper: &Socket) -> Link {
    let mut link = hosts.link(NEIGHBOUR, &[]);
    let ping = ping(PONG_FOR_NEIGHBOUR.destination_port);
    link.wire.write(&ping.frame(NEIGHBOUR.first_sequence - 1, None));
    PONG_FOR_NEIGHBOUR.check(&link.wire.read_message());
    for (sequence, message) in (NEIGHBOUR.first_sequence..).zip(FOR_SKIPPER) {
        link.wire.write(&message.frame(sequence, None));
        if message == FOR_SKIPPER[0] {
            skipper.recv(&mut []).unwrap();
        }
    }
    wait_until_delivered(daemon, NEIGHBOUR, FOR_SKIPPER.len());
    send(skipper, FOR_NEIGHBOUR, NEIGHBOUR);
    FOR_NEIGHBOUR.check(&link.wire.read_message());
    link
}

/// The daemon pings a kernel to learn what has arrived. This one never answers.
fn log_ack_pings(hosts: &Hosts, to_kernel: &Socket) -> Link {
    send(to_kernel, FOR_KERNEL, KERNEL);
    wait_until_taken(to_kernel);
    let mut link = hosts.link(KERNEL, &[]);
    let frames = std::iter::repeat_with(|| link.wire.read_message().0);
    frames.filter(|header| header.destination_port == 0).nth(1);
    link
}

fn bind_streamer(daemon: &Daemon) -> RawClient {
    let streamer = as_user(STREAMER.uid, 0, || RawClient::attach(&daemon.socket_path()));
    // The refusals give the request that binds it a number that no other word of its slot has.
    (0..4).for_each(|_| _ = streamer.try_bind(SENDER.address()).unwrap_err());
    streamer.try_bind(STREAMER.address()).unwrap();
    streamer
}

/// Has one message at a time committed, until that kills the daemon.
fn stream_until_death(capture: &Capture, streamer: &RawClient, facts: &mut Facts) {
    let header = streamer.mapping().header;
    while !capture.has_died() {
        let message = streamed(facts.streamed_messages);
        assert!(streamer.push((MAIN.ip, message.destination_port).into(), &message.payload()));
        facts.streamed_messages += 1;
        wait_until("the message to be taken", || {
            header.drained.read.load(Acquire) == header.sending.tail.load().position
                || capture.has_died()
        });
    }
}
