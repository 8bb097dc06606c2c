//! READs and WRITEs by the HCA: between daemons, and with the kernel's `rds_rdma`.

use std::net::SocketAddr;
use std::process::Command;

use rds::{Access, Cookie, DropCause, Event, PeerChange, PeerState, Status, Transfer};
use rds_tests::traffic::{End, Plan, Sizes};
use rds_tests::{
    Daemon, Lab, Node, PATIENCE, Process, built, bulk, checks, remote, repository, run, scale, sh,
    wait_until,
};

use crate::support::{PATIENT, other, resources, wait_until_served};

const PORT: u16 = 4300;
const OWNER: u8 = 1;

#[test]
fn between_daemons_and_with_the_kernel() {
    // Guests see this machine's files, and compiling there would take minutes.
    let program = built("rdsd").with_file_name("remote-memory-in-c");
    if !Lab::is_node() {
        let source = repository().join("tests/programs/remote.c");
        run(Command::new("cc").args(["-O2", "-o"]).arg(&program).arg(source));
    }
    Lab::guests(2).providers(&["mlx4", "mlx5"]).nics(2).hcas(1).run(|node| {
        // For `cut_short`, but added before any traffic. That stops the interface for a moment, and
        // if Soft-RoCE sends just then, it may never connect again. Changing a qdisc is safe.
        if node.number() != OWNER {
            sh("tc qdisc add dev eth0 root netem");
        }
        let unused = resources();
        let mut daemon = Daemon::builder().supervised().tcp("eth1").config(PATIENT).start();
        let (local, remote) = (node.ipv4(node.number()), node.ipv4(other(node)));
        let plan =
            Plan::endless(1, Sizes::UpTo(8 << 10)).paced(std::time::Duration::from_millis(50));
        let mut datagrams = End::bind(&daemon.stack(), local, remote, plan);
        node.barrier("bound for datagrams");
        datagrams.start();
        cycles_and_refusals(node, &daemon);
        crate::atomics::on_every_transport_at_once(node, &daemon);
        cut_short(node, &daemon);
        bulk_and_events(node, &daemon);
        println!("datagrams beside them: {}", datagrams.finish());
        an_hca_is_let_go_of_with_offers_standing(node, &daemon);
        node.barrier("done with two daemons");
        if node.number() != OWNER {
            assert!(daemon.terminate().success());
            wait_until("every verbs object to be freed", || resources() == unused);
            sh("modprobe rds_rdma");
        }
        with_the_kernel(node, &daemon, &program);
    });
}

fn cycles_and_refusals(node: &Node, daemon: &Daemon) {
    let bind = |port| daemon.stack().bind((node.ipv4(node.number()), port).into());
    let socket = bind(PORT);
    node.barrier("bound for cycles");
    if node.number() == OWNER {
        let mut owner = remote::Owner::new(socket.rds(), (node.ipv4(other(node)), PORT).into());
        owner.cycles();
        assert_eq!(daemon.counter("link_errors"), 0);
        owner.refusals(|| bind(PORT + 1));
        // Within the host, the daemon copies under the HCA's keys.
        remote::between(bind(PORT + 2).rds(), bind(PORT + 3).rds(), |owner| {
            owner.cycles();
            owner.refusals(|| bind(PORT + 1));
        });
    } else {
        remote::serve(socket.rds());
    }
    node.barrier("cycles and refusals done");
}

/// A bulk transfer goes on through a reset and a kill of each daemon, under keys that those end.
fn bulk_and_events(node: &Node, daemon: &Daemon) {
    let length = scale((48 << 20) + 5, 1 << 30);
    let endpoint = daemon.stack().bind((node.ipv4(node.number()), PORT + 4).into());
    let (socket, peer) = (endpoint.rds(), SocketAddr::new(node.ipv4(other(node)), PORT + 4));
    node.barrier("bound for bulk");
    let is_sender = node.number() == OWNER;
    let transfer = |length| match is_sender {
        true => socket.send_bulk(&bulk::pattern(length), peer).unwrap(),
        false => {
            let mut buffer = vec![0; length];
            assert_eq!(socket.recv_bulk(&mut buffer).unwrap(), (length, peer));
            assert!(bulk::is_pattern(&buffer));
        }
    };
    [0, 1, 1 << 20, (1 << 20) + 1].into_iter().for_each(transfer);
    // An emulated guest takes long to make a gibibyte, and to check it.
    endpoint.set_timeouts(10 * PATIENCE);
    std::thread::scope(|scope| {
        let transfer = scope.spawn(|| transfer(length));
        for fault in ["a reset", "the receiver's kill", "the sender's kill"] {
            if !is_sender {
                let before = daemon.counter("transfers");
                wait_until("progress", || daemon.counter("transfers") > before);
            }
            node.barrier(fault);
            assert!(!transfer.is_finished(), "it ended before {fault}");
            match (fault, is_sender) {
                ("a reset", false) => daemon.reset(peer.ip()),
                ("the receiver's kill", false) | ("the sender's kill", true) => _ = daemon.crash(),
                _ => {}
            }
        }
    });

    socket.set_peer_events(true).unwrap();
    socket.send_to(b"", (peer.ip(), PORT + 5)).unwrap();
    socket.send_to_before(b"", peer, std::time::Instant::now()).unwrap();
    let mut missing = vec![(DropCause::Unbound, PORT + 5), (DropCause::Deadline, PORT + 4)];
    while !missing.is_empty() {
        let Event::Peer(event) = socket.recv_event(&mut []).unwrap() else { panic!("a message") };
        if let PeerChange::Dropped { cause, .. } = event.change {
            missing.retain(|&it| it != (cause, event.peer.port()));
        }
    }
    assert_eq!(socket.peer_status(peer).unwrap().state, PeerState::Up);
    node.barrier("bulk and events done");
}

/// The mover's packets are lost while its WRITE is under way, and then comes the fault.
fn cut_short(node: &Node, daemon: &Daemon) {
    let endpoint = daemon.stack().bind((node.ipv4(node.number()), PORT).into());
    let (socket, peer) = (endpoint.rds(), SocketAddr::new(node.ipv4(other(node)), PORT));
    let mut region = socket.allocate_region(1 << 20).unwrap();
    node.barrier("bound for faults");
    for (token, fault) in (1..).zip(["reset", "crash"]) {
        if node.number() == OWNER {
            let offer = region.offer(.., Access::Write).unwrap();
            socket.send_offer(&[], &offer, peer).unwrap();
            assert_eq!(&*socket.recv_in_place().unwrap(), fault.as_bytes());
            offer.revoke().unwrap();
            assert!(region.get_mut().unwrap().iter().all(|&byte| byte == 0), "it was repeated");
            continue;
        }
        region.get_mut().unwrap().fill(1);
        let cookie = socket.recv_in_place().unwrap().offer().unwrap();
        checks::ping(&daemon.stack(), node.ipv4(node.number()), peer.ip());
        let taken = daemon.counter("socket_bytes_sent");
        sh("tc qdisc change dev eth0 root netem loss 100%");
        socket
            .send_transfer(b"moved", Transfer::write(&region, .., cookie).token(token), peer)
            .unwrap();
        // A request is answered only after the sends before it are taken.
        socket.cancel((peer.ip(), 9)).unwrap();
        assert!(daemon.counter("socket_bytes_sent") > taken);
        match fault {
            "reset" => drop(run(daemon.rdsctl().arg("reset").arg(peer.ip().to_string()))),
            _ => _ = daemon.crash(),
        }
        let completion = socket.recv_completion().unwrap();
        assert_eq!((completion.token, completion.status), (token, Status::Dropped));
        sh("tc qdisc change dev eth0 root netem loss 0%");
        socket.send_to(fault.as_bytes(), peer).unwrap();
    }

    // The owner's restart ends its offers.
    if node.number() == OWNER {
        let offer = region.offer(.., Access::Write).unwrap();
        daemon.crash();
        checks::ping(&daemon.stack(), node.ipv4(OWNER), peer.ip());
        socket.send_offer(&[], &offer, peer).unwrap();
        assert_eq!(&*socket.recv_in_place().unwrap(), b"refused");
    } else {
        let cookie: Cookie = socket.recv_in_place().unwrap().offer().unwrap();
        socket.send_transfer(b"moved", Transfer::write(&region, .., cookie), peer).unwrap();
        assert_eq!(socket.recv_completion().unwrap().status, Status::RemoteError);
        socket.send_to(b"refused", peer).unwrap();
    }
    node.barrier("faults done");
}

fn an_hca_is_let_go_of_with_offers_standing(node: &Node, daemon: &Daemon) {
    let local = node.ipv4(node.number());
    let socket = daemon.stack().bind((local, PORT).into());
    node.barrier("bound for the HCA's removal");
    if node.number() != OWNER {
        return remote::serve(socket.rds());
    }
    let mut owner = remote::Owner::new(socket.rds(), (node.ipv4(other(node)), PORT).into());
    let region = socket.rds().allocate_region(4096).unwrap();
    let _standing = region.offer(.., Access::Read).unwrap();
    sh("timeout 60 rdma link delete rxe0");
    wait_until("offers to be refused", || {
        region.offer(.., Access::Read).is_err_and(|error| error.errno() == libc::ENODEV)
    });
    sh("rdma link add rxe0 type rxe netdev eth0");
    wait_until_served(daemon, local, "rxe0");
    checks::ping(&daemon.stack(), local, node.ipv4(other(node)));
    assert!(owner.transfer(true, 5000) && owner.transfer(false, 5000));
}

/// Each side drives the cycle against the other: the daemon's side once with regions, through
/// rdsctl, and once with ordinary memory, through the preload library.
fn with_the_kernel(node: &Node, daemon: &Daemon, program: &std::path::Path) {
    let [local, remote] = [node.number(), other(node)].map(|number| node.ipv4(number).to_string());
    let has_daemon = node.number() == OWNER;
    let in_c = || {
        let mut command = daemon.client(program);
        command.envs(has_daemon.then(|| ("LD_PRELOAD", built("librds_preload.so"))));
        command
    };
    for with_rdsctl in [true, false].map(|first| first && has_daemon) {
        let mut command = if with_rdsctl { daemon.rdsctl() } else { in_c() };
        match with_rdsctl {
            true => command.args(["stress", "--listen", &format!("{local}:{PORT}")]),
            false => command.args(["move", &local]),
        };
        let mut mover = Process::spawn(command.stdout(std::process::Stdio::piped()));
        mover.read_line();
        node.barrier("both are listening");
        if with_rdsctl {
            for size in ["1-64K", "1048575", "1M"] {
                let flags = ["stress", "--rdma", "--count", "4", "--size", size];
                run(daemon.rdsctl().args(flags).arg(format!("{remote}:{PORT}")));
            }
        } else {
            run(in_c().args(["own", &local, &remote]));
        }
        node.barrier("both have driven the cycle");
        assert_eq!(mover.ended(), None);
        mover.kill();
    }
}
