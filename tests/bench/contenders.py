"""The stacks under comparison. Each runs once in a place and gives its figures by name."""

import re

from places import Place
from running import (
    LIMIT,
    SERVER_PORT,
    SIZES,
    Contender,
    Figures,
    Program,
    daemons,
    exchange,
    listening,
    wait_until,
)


def plain(kind: str) -> Contender:
    """The yardstick on TCP, Unix datagrams or ZeroMQ."""
    unix_ready = wait_until(f"ss -Hxa | grep -q yardstick.{SERVER_PORT}")

    def contend(place: Place, seconds: float) -> Figures:
        command = f"{LIMIT} {place.programs}/yardstick {kind}"
        ready = unix_ready if kind == "unix" else listening(SERVER_PORT)
        return Program(place, lambda _: command, ready).run(str(seconds))

    return contend


def kernel(module: str) -> Contender:
    """The yardstick on the kernel's RDS, whose module is loaded only meanwhile."""

    def contend(place: Place, seconds: float) -> Figures:
        command = f"{LIMIT} {place.programs}/yardstick rds"
        for end in place.ends:
            # rdsd grants the yardstick its buffers unasked, so the kernel must too.
            end.run(f"modprobe {module}; sysctl -q net.core.{{r,w}}mem_max=4194304")
        try:
            # Nothing shows a bound RDS socket without rds-tools.
            return Program(place, lambda _: command, "sleep 2").run(str(seconds))
        finally:
            for end in place.ends:
                end.run(wait_until(f"rmmod {module} 2>/dev/null || ! test -d /sys/module/{module}"))

    return contend


def preloaded(tcp: bool, security: str | None = None) -> Contender:
    """The yardstick on rdsd, through the preload library."""

    def contend(place: Place, seconds: float) -> Figures:
        with daemons(place, tcp, security) as running:
            return running.program("yardstick rds", preloaded=True).run(str(seconds))

    return contend


def transfers(tcp: bool) -> Contender:
    """1 MiB WRITEs and READs on regions, and a bulk transfer."""

    def contend(place: Place, seconds: float) -> Figures:
        with daemons(place, tcp) as running:
            return running.program("rds-transfer-rate").run(str(2 * seconds))

    return contend


def transfers_on_slow_line(place: Place, seconds: float) -> Figures:
    """For guests only. The line then sets the pace, as with an HCA, and not Soft-RoCE's use of the CPU."""
    for end in place.ends:
        end.run("tc qdisc add dev eth0 root tbf rate 80mbit burst 128k limit 32m")
    try:
        return transfers(tcp=False)(place, seconds)
    finally:
        for end in place.ends:
            end.run("tc qdisc del dev eth0 root")


def rust(style: str, tcp: bool) -> Contender:
    """The same workload through the Rust API: `batch`, `in-place` or `epoll`."""

    def contend(place: Place, seconds: float) -> Figures:
        with daemons(place, tcp) as running:
            return running.program(f"rds-yardstick {style}").run(str(seconds))

    return contend


def costs(place: Place, seconds: float, tcp: bool) -> dict[int, Figures]:
    """What one message of each size costs the two daemons together, in a stream."""
    counted = ("work_requests", "doorbells", "completions", "frames_sent")
    table = {}
    for size in SIZES:
        with daemons(place, tcp) as running:
            before_ns = running.cpu_ns()
            figures = running.program("rds-yardstick single").run(f"{seconds} {size}")
            totals = {"daemon_cpu_ns": float(running.cpu_ns() - before_ns)}
            totals["sender_cpu_ns"] = figures["cpu_ns"]
            counters = [running.status(end)["counters"] for end in place.ends]
            totals |= {name: sum(each[name] for each in counters) for name in counted}
            table[size] = {name: total / figures["messages"] for name, total in totals.items()}
    return table


def idle_peer_bytes(place: Place, sessions: int = 100) -> float:
    """The resident memory of an idle RDMA session. Each ToS has its own queue pair."""
    with daemons(place, tcp=False) as running:
        end = place.client

        def resident_bytes_with(count: int) -> int:
            program = f"{place.programs}/rds-yardstick single sessions"
            end.run(f"{running.client(end, program)} {end.address} {place.server.address} {count}")
            status = end.run(f"sleep 3; cat /proc/{running.status(end)['pid']}/status")
            return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) << 10

        first = resident_bytes_with(1)
        return (resident_bytes_with(1 + sessions) - first) / sessions


def last_row(output: str) -> list[float]:
    """The last line of a tool's table that holds only numbers."""
    rows = re.findall(r"^(?:Final:)?((?:\s+[\d.]+){5,})\s*$", output, re.MULTILINE)
    return [float(cell) for cell in rows[-1].split()]


def verbs(place: Place, seconds: float) -> Figures:
    """Bare verbs with perftest, sleeping on completions except for WRITEs, where it cannot."""
    # It spins even so, which on one CPU would starve Soft-RoCE's own threads and flatter rdsd.
    launcher = f"{LIMIT} chrt --idle 0"

    def run(tool: str, size: int, count: float, least: int = 200) -> list[float]:
        command = f"{launcher} {tool} -R -F -s {size} -n {max(int(count * seconds), least)}"
        client = f"{command} {place.server.address}"
        try:
            return last_row(exchange(place, command, "sleep 2", client))
        except RuntimeError as error:
            # Its client makes a second connection without waiting for the server to listen.
            if "RDMA_CM_EVENT_REJECTED" not in f"{error} {error.__context__}":
                raise
            return last_row(exchange(place, command, "sleep 2", client))

    # Its latency is half a round trip, and its rate is in millions.
    latency = run("ib_send_lat -e", 64, 1000)
    figures = {"rtt_p50_us": 2 * latency[4], "rtt_p99_us": 2 * latency[7]}
    for size, count in zip(SIZES, (10000, 4000, 300), strict=True):
        figures[f"per_s_{size}"] = run("ib_send_bw -e", size, count)[4] * 1e6
    # Its bandwidth is in MiB a second.
    for name, tool in (("writes_per_s", "ib_write_bw"), ("reads_per_s", "ib_read_bw -e")):
        figures[name] = run(f"{tool} -t 8", 1 << 20, 60, least=16)[3]
    return figures


def ucx(place: Place, seconds: float) -> Figures:
    """Tagged messages on TCP with UCX's own tool, which spins."""

    def run(test: str, size: int, count: int) -> list[float]:
        tool = f"{LIMIT} env UCX_TLS=tcp UCX_NET_DEVICES=eth0 ucx_perftest"
        options = f"-t {test} -s {size} -n {max(int(count * seconds), 200)} -w 100 -f"
        return last_row(
            exchange(place, tool, listening(13337), f"{tool} {place.server.address} {options}")
        )

    figures = {"rtt_p50_us": 2 * run("tag_lat", 64, 20000)[1]}
    for size, count in zip(SIZES, (60000, 40000, 10000), strict=True):
        figures[f"per_s_{size}"] = run("tag_bw", size, count)[-1]
    return figures
