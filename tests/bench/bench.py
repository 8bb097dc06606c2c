"""Runs rdsd and its peers in turn on one workload, and prints medians, spreads and ratios.

`make bench` builds the programs and runs this. docs/performance.md has the method.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import contenders
import places
import report
from contenders import Contender
from places import Place
from report import Target

GUESTS = Path(__file__).resolve().parent.parent / "guests" / "run"
GUEST_LIMIT_S = 1800
PROGRAMS = ("rdsd", "rdsctl", "librds_preload.so", "yardstick", "rds-yardstick", "rds-transfer-rate")


@dataclass(frozen=True)
class Suite:
    """What runs in one kind of place. `others` are reported, and have no target."""

    title: str
    tcp: bool
    ours: Contender
    peers: dict[str, Contender]
    others: dict[str, Contender]
    targets: list[Target]


def rust_styles(tcp: bool) -> dict[str, Contender]:
    return {f"rdsd, {s}": contenders.rust(s, tcp) for s in ("batch", "in-place", "epoll")}


def rdma_suite(title: str) -> Suite:
    return Suite(
        title,
        tcp=False,
        ours=contenders.preloaded_and_transfers,
        peers={"kernel rds_rdma": contenders.kernel("rds_rdma"), "bare verbs": contenders.verbs},
        others={"kernel rds_tcp": contenders.kernel("rds_tcp")},
        targets=[
            Target("per_s_64", "kernel rds_rdma", 10),
            Target("per_s_4096", "kernel rds_rdma", 1.1),
            Target("per_s_65536", "kernel rds_rdma", 1.1),
            Target("rtt_p50_us", "kernel rds_rdma", 1.25),
            Target("writes_per_s", "bare verbs", 0.9),
            Target("reads_per_s", "bare verbs", 0.9),
        ],
    )


SUITES = {
    "tcp": Suite(
        "Two namespaces, TCP link",
        tcp=True,
        ours=contenders.preloaded(tcp=True),
        peers={"plain TCP": contenders.plain("tcp"), "ZeroMQ": contenders.plain("zmq")},
        others={"UCX": contenders.ucx, **rust_styles(tcp=True)},
        targets=[
            Target("per_s_64", "ZeroMQ", 3),
            Target("per_s_4096", "ZeroMQ", 3),
            Target("per_s_65536", "plain TCP", 1),
            Target("rtt_p50_us", "plain TCP", 1.25),
            Target("rtt_p99_us", "ZeroMQ", 0.6),
        ],
    ),
    "local": Suite(
        "One host",
        tcp=False,
        ours=contenders.preloaded(tcp=False),
        peers={"Unix datagrams": contenders.plain("unix")},
        others=rust_styles(tcp=False),
        targets=[
            Target("per_s_64", "Unix datagrams", 25),
            Target("rtt_p50_us", "Unix datagrams", 0.8),
        ],
    ),
    "guests": rdma_suite("Two guests, Soft-RoCE"),
    "hosts": rdma_suite("Two hosts, RDMA"),
}


def measure(name: str, place: Place, options: argparse.Namespace) -> dict[str, Any]:
    """Runs every contender once a round, so that a slow spell of the machine hits them all."""
    suite = SUITES[name]
    entrants = {"rdsd": suite.ours, **suite.peers}
    entrants |= {} if options.targets_only else suite.others
    result: dict[str, Any] = {"runs": {entrant: [] for entrant in entrants}}
    for round_number in range(1, options.rounds + 1):
        for entrant, contend in entrants.items():
            figures = contend(place, options.seconds)
            print(f"{suite.title}, round {round_number}, {entrant}: {figures}", file=sys.stderr)
            result["runs"][entrant].append(figures)
    if not options.targets_only:
        result["costs"] = list(contenders.costs(place, options.seconds, suite.tcp).items())
        if name in ("guests", "hosts"):
            result["idle_peer_bytes"] = contenders.idle_peer_bytes(place)
    return result


def measure_in_guests() -> Any:
    """Boots the guests, each with a shell on a TCP port, and runs this program beside them."""
    with tempfile.TemporaryDirectory() as directory:
        guest, native, result = (Path(directory, name) for name in ("guest", "native", "result"))
        shell = f"busybox nc -ll -p {places.GUEST_SHELL_PORT} -e /bin/bash"
        # Waiting in `barrier` would poll, and that is costly under emulation.
        guest.write_text(f"{shell} & echo $! >/run/shell.pid\nbarrier up\nwait\n")
        again = shlex.join([sys.executable, "-B", *sys.argv, "--beside-guests", str(result)])
        native.write_text(f"barrier up\n{again}\n")
        command: list[str | Path] = [GUESTS, "--host", native, guest, guest]
        environment = os.environ | {"LIMIT": str(GUEST_LIMIT_S)}
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
        return json.loads(result.read_text())


def serve_beside_guests(options: argparse.Namespace) -> None:
    place = places.two_guests(options.programs)
    options.beside_guests.write_text(json.dumps(measure("guests", place, options)))
    for end in place.ends:
        end.run("kill $(cat /run/shell.pid)")


def run_suite(name: str, options: argparse.Namespace) -> Any:
    if name == "guests":
        return measure_in_guests()
    if name == "hosts":
        files = [f"{options.programs}/{program}" for program in PROGRAMS]
        opened = places.real_hosts(options.hosts, files)
    else:
        opened = (places.two_namespaces if name == "tcp" else places.one_host)(options.programs)
    with opened as place:
        return measure(name, place, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=os.path.abspath, help="the directory of the programs")
    parser.add_argument("--suites", default="tcp,local,guests,scale", help="which, by comma")
    parser.add_argument("--hosts", nargs=2, metavar="SSH_DESTINATION=RDMA_ADDRESS")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="for each measure of each run")
    parser.add_argument("--targets-only", action="store_true", help="skip what has no target")
    parser.add_argument("--chart", type=Path, help="write an SVG chart of the ratios here")
    parser.add_argument("--beside-guests", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.beside_guests:
        serve_beside_guests(options)
        return
    charted = []
    for name in ["hosts"] if options.hosts else options.suites.split(","):
        if name == "scale":
            print("### Scale\n", flush=True)
            scale = [f"{options.programs}/rds-scale", str(options.seconds), str(options.rounds)]
            subprocess.run(scale, check=True)
            continue
        suite, result = SUITES[name], run_suite(name, options)
        print(f"### {suite.title}\n\n{report.figures_table(result['runs'])}")
        print(report.targets_table(result["runs"], suite.targets))
        if "costs" in result:
            print(report.costs_table(dict(result["costs"])))
        if "idle_peer_bytes" in result:
            print(f"An idle RDMA session holds {result['idle_peer_bytes'] / 1024:.0f} KiB.\n")
        sys.stdout.flush()
        charted.append((suite.title, result["runs"], suite.targets))
    if options.chart:
        options.chart.write_text(report.chart(charted))


if __name__ == "__main__":
    main()
