//! The packages under real systemd, carrying RDMA traffic. Guest 1 installs them, afresh and then
//! over the last release's; guest 2 is its peer, and before and after that doctor's patient.

use std::fs;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::unistd::Group;
use rds_proto::Transport;
use rds_proto::admin::{SecurityMode, Status};
use rds_proto::client::DEFAULT_SOCKET_PATH;
use rds_tests::released::{self, Counterpart};
use rds_tests::traffic::{End, Plan, Sizes};
use rds_tests::{
    Daemon, Lab, Node, Process, Stack, as_user, checks, errno, run, soaking, wait_for, wait_until,
};

use crate::doctor;
use crate::packages::{packages, released_packages};
use crate::rpm::rpms;
use crate::support::{NOBODY, assert_row};

/// The wanted units are hidden, so that only the journal and rdsd start.
const BOOT: &str = r"
    mount -t cgroup2 none /sys/fs/cgroup
    # As at a real boot. Credentials reach a service by a mount that must spread.
    mount --make-rshared /
    for wants in /lib/systemd/system/sysinit.target.wants /etc/systemd/system/sysinit.target.wants; do
        [ ! -d $wants ] || mount -t tmpfs none $wants
    done
    mkdir -p /run/systemd/system
    printf '[Unit]\nWants=systemd-journald.service\n' > /run/systemd/system/lab.target
    export container=lab SYSTEMD_GENERATOR_PATH=/none
    exec /lib/systemd/systemd --unit=lab.target --show-status=no";

/// systemd as the first process of a PID namespace.
struct System {
    _launcher: Process,
    init: u32,
}

impl System {
    fn boot() -> Self {
        let mut unshare = Command::new("unshare");
        let mut launcher =
            Process::spawn(unshare.args(["--pid", "--fork", "--mount-proc", "sh", "-ec", BOOT]));
        let init = wait_for("systemd", || launcher.children().pop());
        // A boot can take long on a busy machine. The guest's own time limit bounds this.
        while !fs::exists("/run/systemd/journal/stdout").unwrap() {
            assert_eq!(launcher.ended(), None, "systemd ended");
            thread::sleep(Duration::from_millis(500));
        }
        Self { _launcher: launcher, init }
    }

    fn command(&self, script: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--pid", "--mount", "--target", &self.init.to_string(), "sh", "-ec", script]);
        command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("PACKAGES", packages());
        command.env("RELEASED", released_packages());
        command
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        run(&mut self.command(script))
    }

    /// dpkg with a database of its own: reading the host's through the guest's file system is slow.
    #[track_caller]
    fn dpkg(&self, arguments: &str) {
        self.sh(&format!(
            "mkdir -p /run/dpkg; dpkg --admindir /run/dpkg --force-depends {arguments}"
        ));
    }
}

impl Drop for System {
    fn drop(&mut self) {
        if thread::panicking() {
            let _ = self.command("journalctl --no-pager --lines 60").status();
        }
    }
}

/// A mount namespace that has the daemon's directory at `/mnt`, as a container would.
struct Container(Process);

impl Container {
    fn start() -> Self {
        let script = "mount --bind /run/rdsd /mnt; echo mounted; exec sleep infinity";
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "sh", "-ec", script]).stdout(Stdio::piped());
        let mut process = Process::spawn(&mut unshare);
        process.read_line();
        Self(process)
    }

    #[track_caller]
    fn assert_reaches_the_daemon(&self, node: &Node) {
        let socket = format!("/proc/{}/root/mnt/rdsd.sock", self.0.pid());
        checks::ping(&Stack::Rdsd(socket.into()), node.ipv4(1), node.ipv4(1));
    }
}

fn status() -> Status {
    wait_for("the service", || rds_client::admin::status(DEFAULT_SOCKET_PATH.as_ref()).ok())
}

fn plan() -> Plan {
    let plan = Plan::endless(1, Sizes::UpTo(16 << 10)).paced(Duration::from_millis(100));
    Plan { patience: 3 * plan.patience, ..plan }
}

#[test]
fn the_service_loses_nothing_and_doctor_knows_hcas() {
    packages();
    released_packages();
    soaking().then(rpms);
    Lab::guests(2)
        .limit(Duration::from_secs(900))
        .run(|node| if node.number() == 1 { operator(node) } else { peer(node) });
}

fn peer(node: &Node) {
    doctor::in_a_guest(node.ipv4(2), node.ipv4(1));
    let daemon = Daemon::builder().start();
    let mut end = End::bind(&daemon.stack(), node.ipv4(2), node.ipv4(1), plan());
    let mut counterpart = Counterpart::bind(&daemon.stack(), node.ipv4(2), node.ipv4(1));
    node.barrier("installed");
    end.start();
    counterpart.across_an_upgrade(node);
    node.barrier("disturbed");
    end.finish();
    node.barrier("checked");
    drop((end, daemon));
    node.barrier("removed");
    doctor::last_in_a_guest(node.ipv4(1));
    node.barrier("diagnosed");
}

fn operator(node: &Node) {
    // Container images forbid packages to start services. The guest's writes are thrown away.
    let _ = fs::remove_file("/usr/sbin/policy-rc.d");
    let system = System::boot();
    system.dpkg("--install \"$PACKAGES\"/*.deb");
    assert_eq!(
        system.sh("systemctl is-active rdsd; systemctl is-enabled rdsd"),
        "active\nenabled\n"
    );
    assert_eq!(system.sh(&format!("stat -c %U:%G /proc/{}/task", status().pid)), "rdsd:rds\n");
    check_membership(&system);
    check_credential_and_tenant(&system);
    system.dpkg("--purge rdsd");
    system.dpkg("--install \"$RELEASED\"/rdsd_*.deb");

    let (stack, group) =
        (Stack::Rdsd(DEFAULT_SOCKET_PATH.into()), Group::from_name("rds").unwrap().unwrap());
    let (own, other) = (node.ipv4(1), node.ipv4(2));
    let mut end = as_user(NOBODY, group.gid.as_raw(), || End::bind(&stack, own, other, plan()));
    let container = Container::start();
    node.barrier("installed");
    end.start();
    upgrade(&system, &stack, node, &end);
    container.assert_reaches_the_daemon(node);
    disturb(&system, &stack, node, &end);
    assert_eq!(status().sessions[0].transport, Transport::Rdma);
    assert_row(&system.sh("rdsctl metrics"), "rdsd_port_active{device=\"rxe0\",port=\"1\"} 1");
    node.barrier("disturbed");
    end.finish();
    node.barrier("checked");

    system.sh("systemctl stop rdsd; systemctl start rdsd");
    container.assert_reaches_the_daemon(node);

    let socket = stack.bind((own, 7).into());
    system.dpkg("--remove rdsd");
    assert_eq!(socket.rds().recv(&mut []).unwrap_err().errno(), libc::ECONNRESET);
    node.barrier("removed");
    system.sh("test $(systemctl is-active rdsd) = inactive; test ! -e /run/rdsd; test -e /etc/rdsd/rdsd.toml");
    system.dpkg("--purge rdsd");
    system.sh(
        "test ! -e /etc/rdsd; test ! -L /etc/systemd/system/multi-user.target.wants/rdsd.service",
    );
    if soaking() {
        live_as_an_rpm(&system, &stack, node);
    }
    node.barrier("diagnosed");
}

/// From installation to erasure, with a message waiting during the upgrade.
fn live_as_an_rpm(system: &System, stack: &Stack, node: &Node) {
    let rpm = |arguments| {
        let script = format!("rpm --dbpath /run/rpm --nodeps {arguments}");
        run(system.command(&script).env("RPMS", rpms()))
    };
    rpm("--install \"$RPMS\"/older/rpm/rdsd-*.rpm");
    let (before, container) = (status().pid, Container::start());
    let address = (node.ipv4(1), 7).into();
    let socket = stack.bind(address);
    socket.send_to(b"kept", address).unwrap();
    rpm("--upgrade \"$RPMS\"/rpm/rdsd-*.rpm");
    assert_ne!(status().pid, before);
    socket.send_to(b"and more", address).unwrap();
    assert_eq!([(); 2].map(|()| socket.rds().recv(&mut [0; 8]).unwrap()), [4, 8]);
    container.assert_reaches_the_daemon(node);
    rpm("--erase rdsd");
    assert_eq!(socket.rds().recv(&mut []).unwrap_err().errno(), libc::ECONNRESET);
}

fn check_membership(system: &System) {
    let doctor = |groups| {
        move || {
            system.command(&format!(
                "setpriv --reuid {NOBODY} --regid {NOBODY} {groups} rdsctl doctor"
            ))
        }
    };
    doctor::expect(
        doctor("--clear-groups"),
        "FAIL permissions nobody may not use",
        "usermod -aG rds nobody",
    );
    system.sh("usermod -aG rds nobody");
    doctor::expect(doctor("--clear-groups"), "FAIL permissions", "this session began before");
    let text = run(&mut doctor("--init-groups")());
    assert_row(&text, "ok ports rxe0 port 1 is active");
    assert_row(
        &text,
        "ok mtu rxe0 port 1 has MTU 1024, so a 4 KiB message takes 5 packets; an MTU of 4200 on eth0",
    );
    assert_row(&text, "ok numa rxe0 belongs to no NUMA node");
    assert_row(&text, "has had no RNR pauses, RNR refusals, retransmissions, sequence errors");
    assert_row(&text, "ok memlock unlimited");
    assert_row(&text, "0 faults, 0 warnings.");
}

/// The manual's steps for a key that only root can read, and for a tenant.
fn check_credential_and_tenant(system: &System) {
    let drop_in = "/run/systemd/system/rdsd.service.d";
    let printed = system.sh(&format!(
        r"rdsctl keygen /etc/rdsd/cluster.key
        sed -i 's/^#mode = .*/mode = '\''require'\''/' /etc/rdsd/rdsd.toml
        grep -q '^mode' /etc/rdsd/rdsd.toml
        mkdir {drop_in}
        printf '[Service]\nLoadCredential=cluster.key:/etc/rdsd/cluster.key\n' > {drop_in}/key.conf
        systemctl daemon-reload
        systemctl restart rdsd
        printf '[tenants.web]\ngroup = 1001\n' >> /etc/rdsd/rdsd.toml
        systemctl reload rdsd"
    ));
    let tenants = Stack::Rdsd("/run/rdsd/tenants/web/rdsd.sock".into());
    let may_bind =
        |group| as_user(NOBODY, group, || tenants.try_bind(([127, 0, 0, 1], 0).into()).is_ok());
    wait_until("the tenant's socket", || may_bind(1001));
    assert!(!may_bind(1002));
    let Status { security_mode, key_ids, problems, .. } = status();
    assert_eq!((security_mode, problems), (SecurityMode::Require, Vec::new()));
    assert!(printed.contains(&key_ids[0]), "{printed}");
    system.sh(&format!("rm -r {drop_in} /etc/rdsd/cluster.key"));
}

/// Installs this code's package over the release's, whose daemon has the release's clients.
fn upgrade(system: &System, stack: &Stack, node: &Node, end: &End) {
    let runs_the_installed_program = || {
        system.sh(&format!("test /proc/{}/exe -ef /usr/sbin/rdsd", status().pid));
    };
    runs_the_installed_program();
    system.sh("echo '# edited' >> /etc/rdsd/rdsd.toml");
    let clients =
        released::Clients::start(DEFAULT_SOCKET_PATH.as_ref(), node.ipv4(1), node.ipv4(2));
    end.wait_for_progress();
    clients.across_an_upgrade(node, || {
        let install = || system.dpkg("--force-confold --install \"$PACKAGES\"/rdsd_*.deb");
        while_clients_attach(stack, node, &install);
        runs_the_installed_program();
    });
    system.sh("grep -qx '# edited' /etc/rdsd/rdsd.toml; systemctl is-enabled rdsd");
}

fn disturb(system: &System, stack: &Stack, node: &Node, end: &End) {
    let start = Instant::now();
    let recovered = |what: &str| {
        checks::ping(stack, node.ipv4(1), node.ipv4(2));
        end.wait_for_progress();
        println!("{:6.1} s: traffic flows after {what}", start.elapsed().as_secs_f32());
        status().pid
    };
    let first = recovered("the start");
    system.sh("sed -i 's|^#allow_peers = .*|allow_peers = 198.18.0.0/24|' /etc/rdsd/rdsd.toml; systemctl reload rdsd");
    wait_until("the reload", || status().allowed_peers == ["198.18.0.0/24"]);
    system.sh("echo oops >> /etc/rdsd/rdsd.toml; if systemctl reload rdsd; then exit 1; fi");
    system.sh("sed -i '/^oops/d' /etc/rdsd/rdsd.toml");
    assert_eq!(recovered("a reload"), first);

    let restarts: [(&str, &(dyn Fn() + Sync)); 2] = [
        ("a restart", &|| drop(system.sh("systemctl restart rdsd"))),
        ("kill -9", &|| {
            drop(system.sh("kill -9 $(systemctl show --property MainPID --value rdsd)"))
        }),
    ];
    for (what, restart) in restarts {
        let before = status().pid;
        while_clients_attach(stack, node, restart);
        assert_ne!(recovered(what), before, "{what}");
    }
    assert_eq!(status().allowed_peers, ["198.18.0.0/24"], "the edited file was kept");

    let logged = |priority| {
        system.sh(&format!("journalctl --identifier rdsd --priority {priority} --output cat"))
    };
    assert!(
        logged("info").contains("\nreloaded the configuration\n")
            && !logged("notice").contains("reloaded")
    );
}

/// Runs `work` while new sockets are opened one after another. None may be turned away.
fn while_clients_attach(stack: &Stack, node: &Node, work: &(dyn Fn() + Sync)) {
    let address = node.ipv4(1);
    thread::scope(|scope| {
        let worker = scope.spawn(work);
        while !worker.is_finished() {
            while let Err(error) = stack.try_bind((address, 0).into()) {
                // An emulated restart on a busy machine can outlast librds's wait.
                assert_eq!(errno(&error), Some(libc::ETIMEDOUT), "{error}");
            }
            thread::sleep(Duration::from_millis(300));
        }
    });
}
