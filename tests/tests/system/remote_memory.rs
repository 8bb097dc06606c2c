//! Offers, READs, WRITEs and atomics on TCP and within one host, and the ways in which they fail.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use rds::{Access, Cookie, Event, Region, Socket, Status, Transfer};
use rds_proto::wire::{Extension, Extensions, Header, TCP_PORT, TransferRequest};
use rds_tests::scripted_peer::{ScriptedPeer, frame};
use rds_tests::{Cluster, Daemon, Host, Member, Network, atomics, remote, run, scale, wait_until};

use crate::support::{ABSENT, MIB, bystander, random, random_pause};

fn region_bytes(daemon: &Daemon) -> u64 {
    daemon.status().pools.iter().find(|pool| pool.name == "regions").unwrap().used_bytes
}

fn cycles_and_refusals(owner: &Member, mover: &Member) {
    let traffic = bystander(owner, mover);
    remote::between(owner.bind(4200).rds(), mover.bind(4201).rds(), |offers| {
        offers.cycles();
        offers.refusals(|| owner.bind(4202));
    });
    traffic.finish();
    assert_eq!(owner.daemon.counter("link_errors"), 0);
    assert_eq!(mover.daemon.counter("transfer_errors"), 14);
    for member in [owner, mover] {
        wait_until("the regions to be freed", || region_bytes(&member.daemon) == 0);
    }
}

#[test]
fn cycles_and_refusals_on_tcp() {
    let Cluster { members: [owner, mover], network: _network } =
        Cluster::start(Daemon::builder().workers(3));
    cycles_and_refusals(&owner, &mover);
}

#[test]
fn cycles_and_refusals_on_one_host() {
    let Cluster { members: [only], network: _network } =
        Cluster::start(Daemon::builder().workers(3));
    cycles_and_refusals(&only, &only);
}

#[test]
fn resets_and_crashes_end_transfers_and_spare_datagrams() {
    let Cluster { members, network: _network } =
        Cluster::<2>::start(Daemon::builder().supervised());
    let [owner, mover] = &members;
    let traffic = bystander(owner, mover);
    let (owning, moving) = (owner.bind(4200), mover.bind(4201));
    let (mut succeeded, mut failed) = (0, 0);
    remote::between(owning.rds(), moving.rds(), |offers| {
        while failed < scale(5, 100) {
            std::thread::scope(|scope| {
                let faults = scope.spawn(|| {
                    let mut random = random();
                    for round in 0..12 {
                        random_pause(&mut random, Duration::from_millis(30));
                        match round % 3 {
                            2 => drop(run(owner
                                .daemon
                                .rdsctl()
                                .arg("reset")
                                .arg(mover.ip().to_string()))),
                            victim => _ = members[victim].daemon.crash(),
                        }
                    }
                });
                while !faults.is_finished() {
                    let writes = (succeeded + failed) % 2 == 0;
                    *if offers.transfer(writes, 1 << 20) { &mut succeeded } else { &mut failed } +=
                        1;
                }
            });
            assert!(succeeded < 100_000, "no fault lands in a transfer");
        }
        members.iter().for_each(|member| member.ping(&members[1]));
        offers.cycles();
    });
    println!(
        "{succeeded} transfers succeeded and {failed} failed; beside them {}",
        traffic.finish()
    );
}

#[test]
fn atomics_count_once_through_resets_and_crashes() {
    let Cluster { members: [owner, near, far], network: _network } =
        Cluster::start(Daemon::builder().supervised().workers(2));
    let owning = owner.bind(4200);
    let region = owning.rds().allocate_region(8).unwrap();
    let offer = region.offer_with_atomics(.., Access::Read).unwrap();
    let (target, losses) = (((owner.ip(), 4200).into(), offer.cookie()), scale(5, 200));
    let tallies = std::thread::scope(|scope| {
        let remote = [&near, &far, &far].map(|member| {
            let socket = member.bind(0);
            let is_enough = move |it: &atomics::Tally| it.unknown >= losses && it.found.len() > 100;
            scope.spawn(move || atomics::add(socket.rds(), target, is_enough))
        });
        let (mut random, socket, mut tallies) = (random(), owner.bind(0), Vec::new());
        while !remote.iter().all(|thread| thread.is_finished()) {
            let count = random.usize(1..500);
            tallies.push(atomics::add(socket.rds(), target, |it| it.found.len() >= count));
            let member = [&near, &far][random.usize(..2)];
            if random.u8(..4) == 0 {
                _ = member.daemon.crash()
            } else {
                owner.daemon.reset(member.ip())
            }
            member.ping(&owner);
        }
        tallies.extend(remote.map(|thread| thread.join().unwrap()));
        tallies
    });
    atomics::check(&tallies, region.atomic_u64(0).load(std::sync::atomic::Ordering::SeqCst));
    owning.assert_empty();
}

/// A daemon, and a peer at a higher address that does only what the test says.
struct Scripted {
    member: Member,
    far: Host,
    listener: TcpListener,
    _network: Network,
}

impl Scripted {
    fn start() -> Self {
        let (network, [near, far]) = Network::with_hosts();
        let listener = far.enter(|| TcpListener::bind((far.ipv4(), TCP_PORT))).unwrap();
        let daemon = Daemon::builder().supervised().config("[timeouts]\npeer = \"1h\"");
        Self { member: Member::start(near, daemon), far, listener, _network: network }
    }

    fn address(&self) -> SocketAddr {
        (self.far.ipv4(), 9).into()
    }

    fn accept(&self, incarnation: Option<u64>) -> ScriptedPeer {
        ScriptedPeer::over(self.listener.accept().unwrap().0).greet(incarnation)
    }
}

/// The next frame that is not a mere ack.
fn next_frame(peer: &mut ScriptedPeer) -> (Header, Vec<u8>) {
    let is_ack =
        |header: &Header| matches!(header.extensions.iter().next(), Some(Extension::Floor(_)));
    std::iter::repeat_with(|| peer.read_frame()).find(|(header, _)| !is_ack(header)).unwrap()
}

fn transfer_frame(extension: Extension, payload: &[u8]) -> Vec<u8> {
    frame(Header { extensions: Extensions::of([extension]), ..Header::default() }, payload)
}

fn read(socket: &Socket, region: &Region, token: u64, to: SocketAddr) {
    let transfer = Transfer::read(region, .., Cookie::new(7, 0)).token(token);
    socket.send_transfer(b"follows the transfer", transfer, to).unwrap();
}

#[track_caller]
fn expect_completion(socket: &Socket, token: u64, status: Status) {
    let completion = socket.recv_completion().unwrap();
    assert_eq!((completion.token, completion.status), (token, status));
}

#[test]
fn a_transfer_that_is_cut_short_is_dropped_with_its_message() {
    let scene = Scripted::start();
    let endpoint = scene.member.bind(4200);
    let (socket, to) = (endpoint.rds(), scene.address());
    let mut region = socket.allocate_region(100).unwrap();
    socket.send_to(b"first", to).unwrap();
    let mut peer = scene.accept(Some(77));
    let (first, _) = next_frame(&mut peer);
    peer.write(&frame(Header { ack: first.sequence, ..Header::default() }, &[]));
    socket.flush().unwrap();

    let short_answer = transfer_frame(Extension::TransferAnswer { allowed: true }, &[1; 99]);
    for (token, fault) in (1..).zip(["hang-up", "crash", "short answer"]) {
        read(socket, &region, token, to);
        socket.send_to(fault.as_bytes(), to).unwrap();
        let request = next_frame(&mut peer).0.extensions.iter().next();
        assert!(matches!(request, Some(Extension::TransferRequest(it)) if it.length == 100));
        assert!(region.get_mut().is_none(), "lent in the middle of a READ");
        match fault {
            "hang-up" => drop(peer),
            "crash" => _ = scene.member.daemon.crash(),
            _ => assert!(peer.write(&short_answer)),
        }
        expect_completion(socket, token, Status::Dropped);
        assert_eq!(region.get_mut().unwrap(), [0; 100]);
        peer = scene.accept(Some(77));
        let (header, payload) = next_frame(&mut peer);
        assert_eq!(payload, fault.as_bytes(), "the transfer or its message was sent again");
        peer.write(&frame(Header { ack: header.sequence, ..Header::default() }, &[]));
        assert_eq!(socket.flush().map_err(|it| it.errno()), Err(libc::EIO), "{fault}");
    }
}

#[test]
fn requests_and_answers_out_of_turn_cost_the_link() {
    let scene = Scripted::start();
    let request = |writes, length| {
        Extension::TransferRequest(TransferRequest { writes, key: 1, address: 0, length })
    };
    let offences = [
        transfer_frame(Extension::TransferAnswer { allowed: true }, &[]),
        transfer_frame(request(true, 5), &[0; 4]),
        transfer_frame(request(false, 4), &[0; 4]),
        transfer_frame(request(false, u32::MAX), &[]),
        transfer_frame(request(false, 4), &[]).repeat(2),
    ];
    scene.member.bind(0).send_to(&[], scene.address()).unwrap();
    for (count, offence) in (1..).zip(offences) {
        let mut peer = scene.accept(Some(77));
        peer.write(&offence);
        peer.wait_for_hang_up();
        wait_until("the violation to be counted", || {
            scene.member.daemon.counter("peer_violations") == count
        });
    }
}

#[test]
fn a_kernel_on_tcp_has_no_remote_memory() {
    let scene = Scripted::start();
    let endpoint = scene.member.bind(4200);
    let (socket, to) = (endpoint.rds(), scene.address());
    let region = socket.allocate_region(100).unwrap();
    socket.send_to(b"first", to).unwrap();
    let mut peer = scene.accept(None);
    peer.read_frame();
    let offer = region.offer(.., Access::Read).unwrap();
    assert_eq!(socket.send_offer(&[], &offer, to).unwrap_err().errno(), libc::EOPNOTSUPP);
    let transfer = Transfer::write(&region, .., offer.cookie());
    for transfer in [transfer, Transfer::fetch_add(&region, 0, offer.cookie(), 1)] {
        assert_eq!(socket.send_transfer(&[], transfer, to).unwrap_err().errno(), libc::EOPNOTSUPP);
    }
}

#[test]
fn transfers_to_a_dead_peer_are_cancelled_or_given_up() {
    let daemon = Daemon::builder().config("[timeouts]\nconnect = \"3s\"");
    let Cluster { members: [only], network: _network } = Cluster::start(daemon);
    let endpoint = only.bind(4200);
    let socket = endpoint.rds();
    let region = socket.allocate_region(100).unwrap();
    read(socket, &region, 1, (ABSENT, 1).into());
    socket.cancel((ABSENT, 1)).unwrap();
    expect_completion(socket, 1, Status::Cancelled);

    read(socket, &region, 2, (ABSENT, 2).into());
    drop(region);
    assert_eq!(region_bytes(&only.daemon), 4096, "freed while a transfer had it");
    expect_completion(socket, 2, Status::Dropped);
    let _other = socket.allocate_region(8192).unwrap();
    assert_eq!(region_bytes(&only.daemon), 8192);
}

#[test]
fn regions_and_offers_count_against_the_users_limit() {
    let daemon = Daemon::builder().config("[limits]\nregion_bytes_per_user = \"3M\"");
    let Cluster { members: [only], network: _network } = Cluster::start(daemon);
    let (one, other) = (only.bind(0), only.bind(0));
    let region = one.rds().allocate_region(2 << 20).unwrap();
    let offer = region.offer(..1 << 20, Access::Read).unwrap();
    assert_eq!(region_bytes(&only.daemon), 3 * MIB);
    for error in
        [other.rds().allocate_region(1).unwrap_err(), region.offer(..1, Access::Read).unwrap_err()]
    {
        assert_eq!(error.errno(), libc::ENOBUFS);
        assert!(error.to_string().contains("limits.region_bytes_per_user"), "{error}");
    }
    drop(region);
    assert_eq!(region_bytes(&only.daemon), 3 * MIB, "freed while it was offered");
    drop(offer);
    assert_eq!(other.rds().allocate_region(3 << 20).unwrap().len(), 3 << 20);
    assert_eq!(one.rds().allocate_region(2 << 20).unwrap().get_mut().unwrap(), vec![0; 2 << 20]);
}

fn becomes_readable(socket: &Socket) -> bool {
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], 60_000u16) == Ok(1)
}

#[test]
fn completions_keep_their_order_and_the_socket_readable() {
    let Cluster { members: [near, far], network: _network } = Cluster::start(Daemon::builder());
    for owner in [&near, &far] {
        let (moving, owning) = (near.bind(0), owner.bind(0));
        let (socket, to) = (moving.rds(), owning.rds().local_addr().unwrap());
        let (mut target, source) =
            (owning.rds().allocate_region(2048).unwrap(), socket.allocate_region(256).unwrap());
        source.copy_in(0, &Vec::from_iter(0..=255));
        let offer = target.offer(.., Access::Write).unwrap();
        let write = |index: usize| {
            let transfer = Transfer::write(&source, index % 256..=index % 256, offer.cookie());
            socket.send_transfer(&[], transfer.at(index as u64).token(index as u64).silent(), to)
        };
        (0..1024).for_each(|index| _ = write(index).unwrap());
        assert_eq!(write(1024).unwrap_err().errno(), libc::ENOBUFS);
        for index in 0..1024 {
            assert!(becomes_readable(socket), "completion {index} is not announced");
            let Event::Completed(completion) = socket.recv_event(&mut []).unwrap() else {
                panic!("a message")
            };
            assert_eq!((completion.token, completion.status), (index, Status::Success));
        }
        socket.flush().unwrap();
        owning.assert_empty();
        moving.assert_empty();
        offer.revoke().unwrap();
        let expected: Vec<_> =
            (0..2048).map(|index| if index < 1024 { index as u8 } else { 0 }).collect();
        assert_eq!(target.get_mut().unwrap(), expected);
    }
}

#[test]
fn a_plain_receive_leaves_a_completion_announced() {
    let Cluster { members: [only], network: _network } = Cluster::start(Daemon::builder());
    let endpoint = only.bind(4200);
    let (socket, own) = (endpoint.rds(), (only.ip(), 4200).into());
    let region = socket.allocate_region(1).unwrap();
    socket.set_nonblocking(true).unwrap();
    read(socket, &region, 1, own);
    assert!(becomes_readable(socket));
    assert_eq!(socket.recv(&mut []).unwrap_err().errno(), libc::EAGAIN);
    assert!(becomes_readable(socket), "after a receive that found nothing");
    socket.send_to(&[], own).unwrap();
    wait_until("the message", || socket.recv(&mut []).is_ok());
    assert!(becomes_readable(socket), "after a receive that took a message");
    expect_completion(socket, 1, Status::RemoteError);
}

#[test]
fn offers_survive_a_full_receive_ring() {
    let Cluster { members: [only], network: _network } = Cluster::start(Daemon::builder());
    let (sender, receiver) = (only.bind(0), only.bind(4200));
    receiver.set_receive_buffer(4 << 20);
    let region = sender.rds().allocate_region(10).unwrap();
    let offer = region.offer(.., Access::Read).unwrap();
    for _ in 0..4 {
        sender.rds().send_offer(&vec![0; (1 << 20) - 16], &offer, (only.ip(), 4200)).unwrap();
    }
    sender.rds().flush().unwrap();
    assert_eq!(only.daemon.counter("messages_overflowed"), 1);
    for _ in 0..4 {
        assert_eq!(receiver.rds().recv_in_place().unwrap().offer(), Some(offer.cookie()));
    }
}

#[test]
fn mistakes_are_refused_at_once() {
    let Cluster { members: [only], network: _network } = Cluster::start(Daemon::builder());
    let (one, other) = (only.bind(4200), only.bind(0));
    let (socket, cookie) = (one.rds(), Cookie::new(1, 0));
    let (region, foreign) =
        (socket.allocate_region(2 << 20).unwrap(), other.rds().allocate_region(1).unwrap());
    let send =
        |transfer| socket.send_transfer(&[], transfer, (only.ip(), 4200)).unwrap_err().errno();
    assert_eq!(send(Transfer::read(&region, ..=1 << 20, cookie)), libc::EMSGSIZE);
    assert_eq!(send(Transfer::read(&region, 5..5, cookie)), libc::EINVAL);
    assert_eq!(send(Transfer::read(&region, 2 << 20..=2 << 20, cookie)), libc::EINVAL);
    assert_eq!(send(Transfer::read(&foreign, .., cookie)), libc::EINVAL);
    for length in [0, rds::MAX_REGION_BYTES + 1] {
        assert_eq!(socket.allocate_region(length).unwrap_err().errno(), libc::EINVAL);
    }
}
