//! What each HCA says of itself and its fabric: MTU, NUMA node and counters.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rds_proto::admin::{Port, Status};
use rds_proto::wire::FRAME_BYTES;

use super::Findings;

/// The counters run from boot and count every program's traffic. So only those that grow in this time
/// are a warning.
const WATCH_TIME: Duration = Duration::from_secs(1);
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/sbin:/sbin:/usr/bin";
const LARGEST_MTU_BYTES: u32 = 4096;

/// Something that devices count, under whatever name.
struct Symptom {
    name: &'static str,
    /// Those of mlx5 and bnxt_re, mlx4, irdma and Soft-RoCE, and those of InfiniBand's standard.
    counters: &'static [&'static str],
    meaning: &'static str,
    fix: &'static str,
}

const SYMPTOMS: [Symptom; 6] = [
    Symptom {
        name: "RNR pauses",
        counters: &["rnr_nak_retry_err", "sq_num_rnr", "RNR received", "rcvd_rnr_err"],
        meaning: "a peer had no receive posted, so this host waited",
        fix: "a few at the start of a burst are normal; otherwise run `rdsctl doctor` on the peers",
    },
    Symptom {
        name: "RNR refusals",
        counters: &["out_of_buffer", "rq_num_rnr", "RNR sent", "send_rnr_err"],
        meaning: "this host had no receive posted, so a peer waited",
        fix: "a few at the start of a burst are normal; otherwise give rdsd's workers cores of their \
              own, or raise rdma.receive_queue_depth",
    },
    Symptom {
        name: "retransmissions",
        counters: &[
            "local_ack_timeout_err",
            "roce_adp_retrans",
            "sq_num_to",
            "RTO",
            "completer_retry_err",
        ],
        meaning: "no ack came in time, and each stalls its link for rdma.ack_timeout",
        fix: LOSS,
    },
    Symptom {
        name: "sequence errors",
        counters: &[
            "out_of_sequence",
            "packet_seq_err",
            "implied_nak_seq_err",
            "rq_num_oos",
            "sq_num_oos",
            "Nak Sequence Error",
            "Rcvd Out of order packets",
            "out_of_seq_request",
            "rcvd_seq_err",
        ],
        meaning: "the fabric lost or reordered packets",
        fix: LOSS,
    },
    Symptom {
        name: "link errors",
        counters: &["symbol_error", "port_rcv_errors"],
        meaning: "packets came damaged",
        fix: "reseat or replace the cable",
    },
    Symptom {
        name: PAUSES,
        counters: &[
            "rx_pause_ctrl_phy",
            "rx_pause",
            "link_xoff_rx.nic",
            "rx_pause_frames",
            "rx_pfc_frames",
        ],
        meaning: "the switch told this port to stop sending",
        fix: "some are normal on a lossless fabric; if traffic is slow, find the full port on the switch",
    },
];
/// The Ethernet driver counts these, and only ethtool shows them.
const PAUSES: &str = "pause frames";
const LOSS: &str = "on RoCE, set rdma.traffic_class to the class that the switches keep lossless; \
                    check the cables, and that all hosts and switches have the same MTU";

type Counters = BTreeMap<String, u64>;

/// An active port, as sysfs shows it.
struct Subject {
    name: String,
    path: PathBuf,
    /// Its Ethernet interface, on RoCE.
    interface: Option<String>,
}

fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

pub fn check(status: &Status, findings: &mut Findings) {
    check_under(Path::new("/sys/class/infiniband"), status, findings, || {
        std::thread::sleep(WATCH_TIME)
    });
}

fn check_under(sysfs: &Path, status: &Status, findings: &mut Findings, wait: impl FnOnce()) {
    let mut subjects = Vec::new();
    for device in &status.devices {
        let path = sysfs.join(&device.name);
        findings.ok("numa", format!("{} {}", device.name, describe_place(&path.join("device"))));
        for port in device.ports.iter().filter(|port| port.state == "active") {
            let (name, path) = (
                format!("{} port {}", device.name, port.number),
                path.join(format!("ports/{}", port.number)),
            );
            let subject = Subject { name, interface: read(path.join("gid_attrs/ndevs/0")), path };
            findings.ok("mtu", subject.describe_mtu(port));
            subjects.push((subject.counters(), subject));
        }
    }
    if subjects.iter().any(|(counters, _)| SYMPTOMS.iter().any(|it| it.total(counters) > Some(0))) {
        wait();
    }
    subjects.iter().for_each(|(before, subject)| subject.judge(before, findings));
}

fn describe_place(device: &Path) -> String {
    let node = read(device.join("numa_node")).filter(|node| node != "-1");
    match node.zip(read(device.join("local_cpulist"))) {
        Some((node, cpus)) => format!(
            "is on NUMA node {node}; workers reach it fastest from CPUs {cpus}, which workers.cpus can name"
        ),
        None => "belongs to no NUMA node, so every CPU is as near as any other".into(),
    }
}

impl Symptom {
    /// None if the device does not count it.
    fn total(&self, counters: &Counters) -> Option<u64> {
        self.counters
            .iter()
            .filter_map(|&name| counters.get(name))
            .copied()
            .reduce(u64::saturating_add)
    }
}

impl Subject {
    fn describe_mtu(&self, port: &Port) -> String {
        let packets = (FRAME_BYTES as u32).div_ceil(port.mtu_bytes.max(1));
        let text = format!(
            "{} has MTU {}, so a 4 KiB message takes {packets} packets",
            self.name, port.mtu_bytes
        );
        match &self.interface {
            Some(interface) if port.mtu_bytes < LARGEST_MTU_BYTES => format!(
                "{text}; an MTU of 4200 on {interface}, the switches and the peers would make that 2"
            ),
            _ => text,
        }
    }

    fn counters(&self) -> Counters {
        let files = ["counters", "hw_counters"].map(|name| fs::read_dir(self.path.join(name)));
        let files = files.into_iter().flatten().flatten().flatten();
        let mut counters: Counters = files
            .filter_map(|file| {
                Some((file.file_name().into_string().ok()?, read(file.path())?.parse().ok()?))
            })
            .collect();
        // An ordinary user may run it, but seldom has it in PATH.
        let ethtool = |name| {
            Command::new("ethtool")
                .env("PATH", SYSTEM_PATH)
                .args(["--statistics", name])
                .output()
                .ok()
        };
        if let Some(output) = self.interface.as_deref().and_then(ethtool) {
            counters.extend(statistics(&String::from_utf8_lossy(&output.stdout)));
        }
        counters
    }

    fn judge(&self, before: &Counters, findings: &mut Findings) {
        let (now, mut none) = (self.counters(), Vec::new());
        for symptom @ Symptom { name, meaning, fix, .. } in &SYMPTOMS {
            let Some((before, total)) = symptom.total(before).zip(symptom.total(&now)) else {
                continue;
            };
            let text =
                |when: &str| format!("{} has had {total} {name}, {when}: {meaning}", self.name);
            match total.saturating_sub(before) {
                0 if total == 0 => none.push(*name),
                0 => findings.ok("counters", text("none in the last second")),
                more => findings.warn("counters", text(&format!("{more} in the last second")), fix),
            }
        }
        if !none.is_empty() {
            findings.ok("counters", format!("{} has had no {}", self.name, none.join(", ")));
        }
        let counts_pauses = SYMPTOMS.iter().any(|it| it.name == PAUSES && it.total(&now).is_some());
        if let Some(interface) = self.interface.as_ref().filter(|_| !counts_pauses) {
            findings.ok(
                "counters",
                format!("{PAUSES} are unknown: {interface} counts none, or ethtool is missing"),
            );
        }
    }
}

/// The counters in ethtool's output.
fn statistics(text: &str) -> impl Iterator<Item = (String, u64)> {
    let pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.filter_map(|(name, value)| Some((name.trim().into(), value.trim().parse().ok()?)))
}

#[cfg(test)]
mod tests {
    use rds_proto::admin::Device;

    use super::*;

    /// Soft-RoCE has no NUMA node, and its counters cannot be made to grow at a given moment.
    #[test]
    fn a_counter_is_a_warning_only_while_it_grows() {
        let sysfs = tempfile::tempdir().unwrap();
        let write = |file: &str, text: &str| {
            let path = sysfs.path().join("mlx5_0").join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        write("device/numa_node", "1");
        write("device/local_cpulist", "16-31");
        write("ports/1/hw_counters/out_of_buffer", "7");
        write("ports/1/hw_counters/out_of_sequence", "2");
        write("ports/1/hw_counters/packet_seq_err", "3");
        write("ports/1/hw_counters/local_ack_timeout_err", "0");
        let port = Port { number: 1, state: "active".into(), mtu_bytes: 4096, ..Port::default() };
        let device = Device { name: "mlx5_0".into(), ports: vec![port], ..Device::default() };
        let (status, mut findings) =
            (Status { devices: vec![device], ..Status::default() }, Findings::default());
        check_under(sysfs.path(), &status, &mut findings, || {
            write("ports/1/hw_counters/packet_seq_err", "9")
        });
        for words in [
            "NUMA node 1; workers reach it fastest from CPUs 16-31",
            "MTU 4096, so a 4 KiB message takes 2 packets\n",
            "7 RNR refusals, none in the last second",
            "11 sequence errors, 6 in the last second: the fabric lost",
            "has had no retransmissions\n",
        ] {
            assert!(findings.text.contains(words), "no {words:?} in\n{}", findings.text);
        }
        assert_eq!((findings.faults, findings.warnings), (0, 1));
    }

    #[test]
    fn pause_frames_are_found_in_ethtools_output() {
        let text = "NIC statistics:\n     rx_packets: 12\n     rx_pause_ctrl_phy: 34\n";
        let pauses = SYMPTOMS.iter().find(|it| it.name == PAUSES).unwrap();
        assert_eq!(pauses.total(&statistics(text).collect()), Some(34));
    }
}
