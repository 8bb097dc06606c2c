//! The same unchanged programs on rdsd and on the kernel.

use std::process::Command;

use rds_tests::{Daemon, Host, Lab, Network, Process, repository, run, sh, wait_until};

use crate::{PYTHON, preloaded};

const SILENT: &str = "198.18.0.77";
const LINK_LOCAL: &str = "fe80::99";

/// Runs `af_rds.py`, and returns the number of cases that passed, which is all of them.
fn pass_suite(python: &mut Command) -> usize {
    python.arg(repository().join("tests/conformance/af_rds.py")).env("RDS_TEST_TIMEOUT", "90");
    run(python).lines().filter(|line| line.starts_with("ok ")).count()
}

/// The same on addresses of `interface`, where no case is left out.
fn pass_whole_suite(python: &mut Command, interface: &str) {
    python.env("RDS_TEST_ADDR", "198.18.0.1").env("RDS_TEST_ADDR6", "fd00:18::1");
    python.env("RDS_TEST_SILENT_ADDR", SILENT);
    python.env("RDS_TEST_LINK_LOCAL", format!("{LINK_LOCAL}%{interface}"));
    let written = sh(&format!("cat '{}'/tests/conformance/*.py", repository().display()));
    assert_eq!(pass_suite(python), written.matches("    def test_").count());
}

fn add_link_local(interface: &str) -> String {
    format!("ip address add {LINK_LOCAL}/64 dev {interface} nodad")
}

fn pass_cpython_tests(python: &mut Command) {
    let output = run(python.args(["-m", "test", "test_socket", "-v", "-m", "*RDS*"]));
    assert!(output.contains("Ran 8 tests") && !output.contains("skipped"), "{output}");
}

#[test]
fn suite_passes_on_loopback() {
    let host = Host::isolated();
    let daemon = Daemon::builder().on(&host).start();
    assert!(pass_suite(&mut preloaded(&daemon, PYTHON)) > 160);
}

#[test]
fn suite_passes_on_a_tcp_address() {
    let (_network, [host]) = Network::with_hosts();
    host.sh(&add_link_local("eth0"));
    let daemon = Daemon::builder().on(&host).tcp("eth0").workers(3).start();
    pass_whole_suite(&mut preloaded(&daemon, PYTHON), "eth0");
}

#[test]
fn suite_passes_on_an_rdma_address_and_on_the_kernel() {
    Lab::guests(2).run(|node| {
        if node.number() == 1 {
            sh(&add_link_local("eth0"));
            let daemon = Daemon::builder().start();
            let is_rdma =
                |a: &rds_client::admin::Address| a.address == node.ipv4(1) && a.device.is_some();
            assert!(daemon.status().addresses.iter().any(is_rdma));
            pass_whole_suite(&mut preloaded(&daemon, PYTHON), "eth0");
        } else {
            // An interface with no HCA, and nobody else on it, has the same addresses on TCP.
            sh(&format!(
                "modprobe rds_tcp; ip address flush dev eth0; ip link add own type dummy
                 ip link set own up; ip address add 198.18.0.1/24 dev own
                 ip address add fd00:18::1/64 dev own nodad; {}",
                add_link_local("own")
            ));
            pass_whole_suite(&mut Command::new(PYTHON), "own");
        }
    });
}

#[test]
fn cpython_passes_its_rds_tests() {
    let host = Host::isolated();
    let daemon = Daemon::builder().on(&host).start();
    pass_cpython_tests(&mut preloaded(&daemon, PYTHON));
}

#[test]
fn qperf_measures_latency_and_bandwidth() {
    let (_network, hosts) = Network::with_hosts::<2>();
    let [near, far] = hosts.each_ref().map(|host| Daemon::builder().on(host).tcp("eth0").start());
    // qperf's server names a port before it listens on it, so it must not lose the CPU in between.
    let _server = Process::spawn(preloaded(&far, "chrt").args(["--fifo", "1", "qperf"]));
    wait_until("qperf to listen", || hosts[1].sh("ss -Hltn").contains(":19765"));
    let mut client = preloaded(&near, "qperf");
    let output =
        run(client.arg(hosts[1].ipv4().to_string()).args(["-t", "1", "rds_lat", "rds_bw"]));
    // The bandwidth is one figure if both ends saw the same, and otherwise two.
    for names in [&["latency"][..], &["bw", "recv_bw"]] {
        let value = output.lines().find_map(|line| {
            let (name, value) = line.split_once('=')?;
            names.contains(&name.trim()).then(|| value.split_whitespace().next()?.parse().ok())?
        });
        assert!(value.is_some_and(|value: f64| value > 0.0), "no {names:?} in {output}");
    }
    assert!(far.counter("messages_received") > 0);
}
