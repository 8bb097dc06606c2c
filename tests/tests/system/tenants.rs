//! Further client sockets, each with its own rules, limits, loopback and view.

use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rds::{Access, Transfer};
use rds_proto::admin::{Message, Queue, Request, Status};
use rds_tests::traffic::{Exchange, Plan, Sizes};
use rds_tests::{
    Cluster, Daemon, Endpoint, Stack, admin, as_user, built, checks, errno, ip, remote, run,
    wait_until,
};

use crate::support::{ABSENT, NOBODY};

const TWO: &str = "
    [tenants.web]
    addresses = ['198.18.0.0/24']
    ports = ['3900-4199', 4300]
    [tenants.db]
    addresses = ['198.18.0.0/24']
    ports = '5000-5001'
";

fn socket_of(daemon: &Daemon, tenant: &str) -> PathBuf {
    daemon.directory().join("tenants").join(tenant).join("rdsd.sock")
}

fn stack_of(daemon: &Daemon, tenant: &str) -> Stack {
    Stack::Rdsd(socket_of(daemon, tenant))
}

fn status_of(daemon: &Daemon, tenant: &str) -> Status {
    admin::request(&socket_of(daemon, tenant), &Request::Status).unwrap()
}

fn loopback(port: u16) -> SocketAddr {
    (ip("127.0.0.1"), port).into()
}

#[track_caller]
fn assert_refused(stack: &Stack, address: (IpAddr, u16), expected: i32, rule: &str) {
    let Stack::Rdsd(path) = stack else { unreachable!() };
    let bind = || rds::Socket::options().daemon(path).bind(SocketAddr::from(address));
    let error = bind().unwrap_err();
    assert!(error.errno() == expected && error.to_string().contains(rule), "{address:?}: {error}");
}

#[track_caller]
fn assert_receives(socket: &Endpoint, expected: &[u8]) {
    let mut buffer = [0; 64];
    let (length, _) = socket.recv_from(&mut buffer).unwrap();
    assert_eq!(&buffer[..length], expected);
}

#[test]
fn a_tenant_binds_only_what_its_rules_allow() {
    let cluster = Cluster::<1>::start(Daemon::builder().config(&format!("{TWO}[tenants.bare]")));
    let [a] = &cluster.members;
    let [web, db, bare] = ["web", "db", "bare"].map(|it| stack_of(&a.daemon, it));
    assert_refused(&web, (a.ip(), 4200), libc::EACCES, "tenants.NAME.ports");
    assert_refused(&web, (a.host.ipv6(), 4000), libc::EACCES, "tenants.NAME.addresses");
    assert_refused(&bare, (a.ip(), 0), libc::EACCES, "tenants.NAME.addresses");
    assert!(a.daemon.log().contains(&format!("tenant web is refused {}:4200", a.ip())));
    let chosen = [0, 0].map(|port| db.bind((a.ip(), port).into()));
    let mut ports = chosen.each_ref().map(|it| it.rds().local_addr().unwrap().port());
    ports.sort_unstable();
    assert_eq!(ports, [5000, 5001]);
    assert_refused(&db, (a.ip(), 0), libc::EADDRINUSE, "every port");
    let _own = [web.bind((a.ip(), 4300).into()), bare.bind(loopback(9)), a.bind(4200)];

    let reset =
        admin::request::<usize>(&socket_of(&a.daemon, "web"), &Request::Reset { peer: ABSENT });
    assert!(reset.unwrap_err().to_string().contains("a tenant may ask only"));
}

#[test]
fn each_has_a_loopback_of_its_own_with_its_own_congestion() {
    let cluster = Cluster::<1>::start(Daemon::builder().workers(2).supervised().config(TWO));
    let [a] = &cluster.members;
    let stacks = [a.daemon.stack(), stack_of(&a.daemon, "web"), stack_of(&a.daemon, "db")];
    for address in [loopback(7000), (ip("::1"), 7000).into()] {
        let readers = stacks.each_ref().map(|stack| stack.bind(address));
        let senders = stacks.each_ref().map(|stack| stack.bind((address.ip(), 7001).into()));
        let is_congested = |index: usize| {
            senders[index].set_nonblocking(true);
            let sent = senders[index].send_to(&[index as u8; 60], address);
            sent.is_err_and(|error| errno(&error) == Some(libc::ENOBUFS))
        };
        for full in 0..3 {
            readers[full].set_receive_buffer(4096);
            wait_until("congestion", || (0..100).any(|_| is_congested(full)));
            a.daemon.crash();
            a.daemon.status();
            for index in 0..3 {
                assert_eq!(is_congested(index), index <= full, "{index} beside {full}");
            }
            (full + 1..3).for_each(|other| assert_receives(&readers[other], &[other as u8; 60]));
        }
    }
    checks::congestion((&stacks[1], loopback(0).ip()), (&stacks[1], loopback(0).ip()));

    // A sender on one loopback must not pass for one on another.
    let [mains, webs] = [a.bind(4000), stacks[1].bind((a.ip(), 4001).into())];
    let [from_main, from_web] = [0, 1].map(|index| stacks[index].bind(loopback(7002)));
    for (sender, text) in [(&from_main, b"main's"), (&from_web, b"web's!")] {
        [4000, 4001].iter().for_each(|&it| _ = sender.send_to(text, (a.ip(), it).into()).unwrap());
        sender.rds().flush().unwrap();
    }
    webs.send_to(b"shared", (a.ip(), 4000).into()).unwrap();
    [b"main's", b"shared"].iter().for_each(|text| assert_receives(&mains, *text));
    assert_receives(&webs, b"web's!");
    [mains, webs].iter().for_each(Endpoint::assert_empty);
}

#[test]
fn a_tenant_talks_to_peers_through_reloads_and_restarts() {
    let cluster = Cluster::<2>::start(Daemon::builder().supervised().config("version = 1"));
    let [a, b] = &cluster.members;
    a.daemon.reload(TWO);
    let (web, far) = (stack_of(&a.daemon, "web"), b.daemon.stack());
    checks::congestion((&web, a.ip()), (&far, b.ip()));
    checks::congestion((&far, b.ip()), (&web, a.ip()));
    let traffic =
        Exchange::start((&web, a.ip()), (&far, b.ip()), Plan::endless(2, Sizes::UpTo(9000)));
    let doomed = stack_of(&a.daemon, "db").bind(loopback(1000));
    let without_db = TWO.replace("tenants.db", "tenants.cache");
    for disturb in
        [&(|| _ = a.daemon.crash()) as &dyn Fn(), &|| a.daemon.reload(&without_db), &|| {
            _ = a.daemon.crash()
        }]
    {
        disturb();
        traffic.wait_for_progress();
        assert_refused(&web, (a.ip(), 5000), libc::EACCES, "ports");
    }
    traffic.finish();
    let assert_evicted = |socket: Endpoint| {
        let error = socket.rds().recv_from(&mut [0; 8]).unwrap_err();
        assert!(error.to_string().contains("no longer in the configuration"), "{error}");
    };
    assert_evicted(doomed);
    assert!(!socket_of(&a.daemon, "db").exists());

    // The same if it is gone from the file when the daemon restarts.
    let doomed = stack_of(&a.daemon, "cache").bind(loopback(1000));
    std::fs::write(a.daemon.config_path(), TWO).unwrap();
    a.daemon.crash();
    assert_evicted(doomed);
    assert_eq!(a.daemon.status().problems, [""; 0]);
    assert!(!socket_of(&a.daemon, "cache").exists());
    stack_of(&a.daemon, "db").bind(loopback(1000));

    let [webs, dbs] = ["web", "db"].map(|it| socket_of(&a.daemon, it));
    let swapped = format!("tenants.web.socket = {dbs:?}\ntenants.db.socket = {webs:?}");
    std::fs::write(a.daemon.config_path(), swapped).unwrap();
    a.daemon.crash();
    wait_until("both sockets to be made again", || a.daemon.status().problems.is_empty());
    assert_eq!(["web", "db"].map(|it| status_of(&a.daemon, it).tenant.unwrap()), ["db", "web"]);
}

#[test]
fn a_tenant_sees_only_what_is_its_own() {
    let cluster = Cluster::<3>::start(Daemon::builder().config(TWO));
    let [a, b, c] = &cluster.members;
    let (web, db) = (stack_of(&a.daemon, "web"), stack_of(&a.daemon, "db"));
    let sockets = [web.bind((a.ip(), 4000).into()), db.bind((a.ip(), 5000).into()), a.bind(6000)];
    for (socket, length) in sockets.iter().zip([1, 20, 300]) {
        socket.send_to(&vec![0; length], (ABSENT, 9).into()).unwrap();
    }
    let far = [b.bind(1000), c.bind(1000)];
    far[0].send_to(b"for web", (a.ip(), 4000).into()).unwrap();
    far[1].send_to(b"db", (a.ip(), 5000).into()).unwrap();
    checks::ping(&db, loopback(0).ip(), loopback(0).ip());
    wait_until("all to be queued", || {
        a.daemon.counter("socket_messages_received") == 3
            && a.daemon.session(ABSENT).is_some_and(|it| it.queued_bytes == 321)
    });

    let status = status_of(&a.daemon, "web");
    assert_eq!(status.tenant.as_deref(), Some("web"));
    assert_eq!(Vec::from_iter(status.sockets.iter().map(|it| it.port)), [4000]);
    let sessions = status.sessions.iter().map(|it| (it.remote, it.queued_bytes));
    assert_eq!(Vec::from_iter(sessions), [(b.ip(), 0), (ABSENT, 1)]);
    assert_eq!(status.counters["socket_bytes_sent"], 1);
    assert!(status.addresses.iter().all(|it| it.address == a.ip() || it.address.is_loopback()));
    for (queue, length) in [(Queue::Unsent, 1), (Queue::Unread, 7)] {
        let listed: Vec<Message> =
            admin::request(&socket_of(&a.daemon, "web"), &Request::Messages { queue }).unwrap();
        assert_eq!(Vec::from_iter(listed.iter().map(|it| it.length)), [length]);
    }
    let all = a.daemon.status().sockets.into_iter().filter(|it| it.address == Some(a.ip()));
    let tenants = [Some("web".to_owned()), Some("db".to_owned()), None];
    assert_eq!(Vec::from_iter(all.map(|it| it.tenant)), tenants);

    // RDS_INFO_SOCKETS has 28 bytes for each, and the program has one of its own.
    let script = "import socket
s = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET); s.bind(('127.0.0.1', 0))
print(len(s.getsockopt(276, 10006, 1024)) // 28)";
    let mut python = a.daemon.rdsctl();
    python.env("RDSD_SOCKET", socket_of(&a.daemon, "web")).args(["run", "python3", "-c", script]);
    assert_eq!(run(&mut python).trim(), "2");

    // Its container needs no network.
    let mut ping = std::process::Command::new("unshare");
    ping.env("RDSD_SOCKET", socket_of(&a.daemon, "web")).arg("--net").arg(built("rdsctl"));
    assert!(run(ping.args(["ping", "--count=1", &b.ip().to_string()])).contains("1 answered"));
}

#[test]
fn a_tenant_reaches_only_its_own_offers_on_this_host() {
    let cluster = Cluster::<2>::start(Daemon::builder().config(TWO));
    let [a, b] = &cluster.members;
    let (web, db) = (stack_of(&a.daemon, "web"), stack_of(&a.daemon, "db"));
    let on_network = |stack: &Stack, port| stack.bind((a.ip(), port).into());
    for (owner, mover) in [
        (web.bind(loopback(1000)), web.bind(loopback(1001))),
        (on_network(&web, 4000), on_network(&web, 4001)),
        (on_network(&web, 4002), b.bind(4000)),
    ] {
        remote::between(owner.rds(), mover.rds(), |owner| assert!(owner.transfer(true, 5000)));
    }
    for (owner, mover) in [
        (on_network(&web, 4003), on_network(&db, 5000)),
        (a.bind(4004), on_network(&db, 5001)),
        (web.bind(loopback(1002)), db.bind(loopback(1003))),
        (web.bind(loopback(1004)), a.daemon.stack().bind(loopback(1005))),
    ] {
        let (owner, mover) = (owner.rds(), mover.rds());
        let [mut offered, local] = [owner, mover].map(|it| it.allocate_region(4096).unwrap());
        offered.get_mut().unwrap().fill(7);
        let offer = offered.offer_with_atomics(.., Access::ReadWrite).unwrap();
        let (cookie, at) = (offer.cookie(), owner.local_addr().unwrap());
        for transfer in [
            Transfer::write(&local, .., cookie),
            Transfer::read(&local, .., cookie),
            Transfer::fetch_add(&local, 0, cookie, 1),
        ] {
            mover.send_transfer(&[], transfer.token(1), at).unwrap();
            assert_eq!(mover.recv_completion().unwrap().status, rds::Status::RemoteError);
        }
        offer.revoke().unwrap();
        assert!(offered.get_mut().unwrap().iter().all(|&byte| byte == 7));
    }
}

#[test]
fn a_tenants_limits_are_its_own_and_cover_all_its_users() {
    let configuration = "
        limits.sockets_per_user = 1
        [tenants.small]
        group = 65534
        addresses = '198.18.0.0/24'
        sockets = 2
        sessions = 1
        send_bytes = '256K'
        region_bytes = '8K'";
    let cluster = Cluster::<1>::start(Daemon::builder().config(configuration));
    let ([a], small) = (&cluster.members, stack_of(&cluster.members[0].daemon, "small"));
    let mains = a.bind(4000);
    let sockets = [0, NOBODY].map(|user| as_user(user, NOBODY, || small.bind((a.ip(), 0).into())));
    as_user(7, NOBODY, || {
        assert_refused(&small, (a.ip(), 0), libc::EMFILE, "tenants.NAME.sockets")
    });

    let _regions = [sockets[0].rds(), mains.rds()].map(|it| it.allocate_region(8192).unwrap());
    let error = sockets[1].rds().allocate_region(1).unwrap_err();
    assert!(error.to_string().contains("tenants.NAME.region_bytes"), "{error}");
    sockets[0].rds().set_send_buffer_size(4 << 20).unwrap();
    sockets.iter().for_each(|it| it.set_nonblocking(true));
    wait_until("the limit on sends", || {
        let sent = sockets[0].rds().send_to(&[0; 60_000], (ABSENT, 9));
        sent.is_err_and(|error| error.to_string().contains("tenants.NAME.send_bytes"))
    });
    let pool = status_of(&a.daemon, "small").pools.remove(0);
    assert!((1..=pool.limit_bytes).contains(&pool.used_bytes) && pool.limit_bytes == 256 << 10);
    let error = sockets[1].rds().send_to(&[], (ip("198.18.0.251"), 9)).unwrap_err();
    assert!(error.to_string().contains("tenants.NAME.sessions"), "{error}");
    mains.send_to(&[], (ip("198.18.0.252"), 9).into()).unwrap();
}

/// The service is not root, and its umask would keep others out of a new directory.
#[test]
fn only_a_tenants_group_may_use_its_socket() {
    let copy = tempfile::tempdir().unwrap();
    run(std::process::Command::new("install").arg(built("rdsd")).arg(copy.path()));
    run(std::process::Command::new("chmod").arg("755").arg(copy.path()));
    for user in [0, NOBODY] {
        let ids = [format!("--reuid={user}"), format!("--regid={user}")];
        let launcher = [
            "setpriv",
            &ids[0],
            &ids[1],
            "--clear-groups",
            "sh",
            "-c",
            "umask 7; exec \"$@\"",
            "sh",
        ];
        let builder = Daemon::builder().program(copy.path().join("rdsd")).through(&launcher);
        let daemon = builder.config("tenants.web.group = 1001").start();
        let may_use = |path: PathBuf, group| as_user(4321, group, || admin::connect(&path).is_ok());
        let admitted = || [1001, 1002].map(|group| may_use(socket_of(&daemon, "web"), group));
        assert_eq!(admitted(), [true, false]);
        assert!(!may_use(daemon.socket_path(), 1001));
        assert!(user != 0 || socket_of(&daemon, "web").metadata().unwrap().gid() == 1001);

        daemon.reload("tenants.web.group = 1002");
        std::fs::remove_dir_all(daemon.directory().join("tenants")).unwrap();
        wait_until("the socket to be made again", || admitted() == [false, true]);
        daemon.reload("tenants.web.group = 'no-such-group'");
        rds_tests::keys::wait_for_problem(&daemon, "this host has no group \"no-such-group\"");
        assert_eq!(admitted(), [false, false]);
    }
}
