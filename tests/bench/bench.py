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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import charts
import contenders
import cpu
import places
import polling
import report
import situations
from places import Place
from report import Target
from running import Contender, Figures

GUESTS = Path(__file__).resolve().parent.parent / "guests" / "run"
GUEST_LIMIT_S = 3600
LOAD_ROUNDS = 3
ENCRYPTED = "rdsd, encrypted"
SLOW_LINE = "rdsd, slow line"
BULK_TARGET = Target("bulk_mib_per_s", "rdsd", 0.9, peer_measure="reads_per_s")
PROGRAMS = ("rdsd", "rdsctl", "librds_preload.so", "yardstick", "rds-yardstick", "rds-transfer-rate")


@dataclass(frozen=True)
class Suite:
    """What runs in one kind of place, by name."""

    title: str
    tcp: bool
    # The yardstick's workload.
    stacks: dict[str, Contender]
    # Other workloads, and other tools. Their figures join those of a stack of the same name.
    extras: dict[str, Contender]
    targets: list[Target]


def rust_styles(tcp: bool) -> dict[str, Contender]:
    return {f"rdsd, {s}": contenders.rust(s, tcp) for s in ("batch", "in-place", "epoll")}


def tcp_suite(peers: str | None) -> Suite:
    return Suite(
        "Two namespaces, TCP link",
        tcp=True,
        stacks={
            "rdsd": contenders.preloaded(tcp=True),
            ENCRYPTED: contenders.preloaded(tcp=True, security="encrypt"),
            "the model": polling.model,
            **({"Aeron": polling.aeron(peers)} if peers else {}),
            "plain TCP": contenders.plain("tcp"),
            "ZeroMQ": contenders.plain("zmq"),
        },
        extras={
            "rdsd": lambda *where: situations.rdsd(*where) | contenders.transfers(tcp=True)(*where),
            "UDP": situations.udp,
            "UCX": contenders.ucx,
            **rust_styles(tcp=True),
        },
        targets=[
            Target("busy_rtt_p50_us", "UDP", 8),
            Target("rtt_p50_us", "the model", 1.15),
            Target("per_s_64", "Aeron", 1.1),
            Target("per_s_4096", "the model", 0.85),
            Target("per_s_65536", "the model", 0.95),
            Target("per_s_65536", "plain TCP", 1.4),
            Target("churn_per_s", "UDP", 0.15),
            BULK_TARGET,
            Target("rtt_p50_us", "rdsd", 1.2, ENCRYPTED),
            Target("per_s_64", "rdsd", 0.7, ENCRYPTED),
            Target("per_s_65536", "rdsd", 0.4, ENCRYPTED),
        ],
    )


def local_suite(peers: str | None) -> Suite:
    polled = {"Aeron IPC": polling.aeron(peers), "iceoryx2": polling.iceoryx2(peers)} if peers else {}
    return Suite(
        "One host",
        tcp=False,
        stacks={
            "rdsd": contenders.preloaded(tcp=False),
            **polled,
            "Unix datagrams": contenders.plain("unix"),
        },
        extras={
            "rdsd": situations.blocked(situations.BLOCKED_THREADS),
            "rdsd, one thread": situations.blocked(1),
            **rust_styles(tcp=False),
        },
        targets=[
            Target("per_s_64", "Aeron IPC", 0.7),
            Target("blocked_rtt_p50_us", "rdsd, one thread", 2),
        ],
    )


def rdma_suite(title: str) -> Suite:
    return Suite(
        title,
        tcp=False,
        stacks={
            "rdsd": contenders.preloaded(tcp=False),
            "rdsd, authenticated": contenders.preloaded(tcp=False, security="authenticate"),
            ENCRYPTED: contenders.preloaded(tcp=False, security="encrypt"),
            "kernel rds_rdma": contenders.kernel("rds_rdma"),
            "kernel rds_tcp": contenders.kernel("rds_tcp"),
        },
        extras={"rdsd": contenders.transfers(tcp=False), "bare verbs": contenders.verbs},
        targets=[
            Target("per_s_64", "kernel rds_rdma", 20),
            Target("per_s_4096", "kernel rds_rdma", 1.3),
            Target("per_s_65536", "kernel rds_rdma", 1.3),
            Target("rtt_p50_us", "kernel rds_rdma", 2),
            Target("writes_per_s", "bare verbs", 0.9),
            Target("reads_per_s", "bare verbs", 0.9),
            BULK_TARGET,
        ],
    )


def guest_suite() -> Suite:
    suite = rdma_suite("Two guests, Soft-RoCE")
    return replace(
        suite,
        extras=suite.extras | {SLOW_LINE: contenders.transfers_on_slow_line},
        targets=[*suite.targets, replace(BULK_TARGET, subject=SLOW_LINE, peer=SLOW_LINE)],
    )


def suite_named(name: str, options: argparse.Namespace) -> Suite:
    return {
        "tcp": tcp_suite(options.peers),
        "local": local_suite(options.peers),
        "guests": guest_suite(),
        "hosts": rdma_suite("Two hosts, RDMA"),
    }[name]


def measure(name: str, place: Place, options: argparse.Namespace) -> dict[str, Any]:
    """Runs every contender once a round, so that a slow spell of the machine hits them all."""
    suite, seconds = suite_named(name, options), options.seconds
    wanted = {name for target in suite.targets for name in (target.subject, target.peer)}
    entrants = [*suite.stacks.items(), *suite.extras.items()]
    entrants = [it for it in entrants if it[0] in wanted or not options.targets_only]
    runs: dict[str, list[Figures]] = {it: [{} for _ in range(options.rounds)] for it, _ in entrants}
    for index in range(options.rounds):
        for entrant, contend in entrants:
            figures = {k: v for k, v in contend(place, seconds).items() if k in report.MEASURES}
            print(f"{suite.title}, round {index + 1}, {entrant}: {figures}", file=sys.stderr)
            runs[entrant][index] |= figures
    result: dict[str, Any] = {"runs": runs}
    if not options.targets_only:
        result["cpu"] = {it: cpu.per_message(run, place, 2 * seconds) for it, run in suite.stacks.items()}
        result["costs"] = list(contenders.costs(place, seconds, suite.tcp).items())
        if name == "tcp":
            rounds = min(options.rounds, LOAD_ROUNDS)
            result["load"] = situations.latency_under_load(place, seconds, rounds, options.peers)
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
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=1, help="for each measure of each run")
    parser.add_argument("--targets-only", action="store_true", help="skip what has no target")
    parser.add_argument("--peers", type=os.path.abspath, help="where Aeron and iceoryx2 are built")
    parser.add_argument("--charts", type=Path, help="write the SVG charts to this directory")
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
        suite, result = suite_named(name, options), run_suite(name, options)
        targets = [target for target in suite.targets if target.peer in result["runs"]]
        print(f"### {suite.title}\n\n{report.figures_table(result['runs'])}")
        print(report.targets_table(result["runs"], targets))
        if "cpu" in result:
            print(report.cpu_table(result["cpu"]))
        if "load" in result and options.charts:
            (options.charts / "latency.svg").write_text(charts.latency(result["load"]))
        if "costs" in result:
            print(report.costs_table(dict(result["costs"])))
        if "idle_peer_bytes" in result:
            print(f"An idle RDMA session holds {result['idle_peer_bytes'] / 1024:.0f} KiB.\n")
        sys.stdout.flush()
        charted.append((suite.title, result["runs"], targets))
    if options.charts:
        (options.charts / "performance.svg").write_text(charts.ratios(charted))


if __name__ == "__main__":
    main()
