"""Runs a server and its client in a place, on whatever a stack needs started first."""

import contextlib
import json
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from places import End, Place

Figures = dict[str, float]
Contender = Callable[[Place, float], Figures]

SIZES = (64, 4096, 65536)
SERVER_PORT = 4700
LIMIT = "timeout 120"


def wait_until(condition: str) -> str:
    return f"for _ in $(seq 600); do {condition} && break; sleep 0.05; done; {condition}"


def listening(port: int, protocol: str = "tcp") -> str:
    return wait_until(f"ss -Hln --{protocol} sport = {port} | grep -q .")


def exchange(place: Place, serve: str, ready: str, run: str) -> str:
    """Starts a server, waits until it is `ready`, runs its client, and gives all the output."""
    server = place.server.start(serve)
    try:
        place.server.run(ready)
        started_s = time.monotonic()
        output = place.client.run(run)
        times = f"started_s={started_s:f} ended_s={time.monotonic():f}"
    finally:
        server_output = server.output()
    return f"{times}\n{server_output}{output}"


@dataclass(frozen=True)
class Program:
    """A workload that is ready to run on one stack."""

    place: Place
    command: Callable[[End], str]
    ready: str

    def run(self, tail: str, roles: tuple[str, str] = ("serve", "run"), threads: int = 1) -> Figures:
        """Gives what both ends print as NAME=NUMBER, and when the client started and ended."""
        server, client = self.place.server, self.place.client
        serve = f"{self.command(server)} {roles[0]} {server.address} {client.address} {threads}"
        run = f"{self.command(client)} {roles[1]} {client.address} {server.address} {tail}"
        output = exchange(self.place, serve, self.ready, run)
        return {name: float(value) for name, value in re.findall(r"(\w+)=([\d.]+)", output)}


class Daemons:
    """An rdsd with default settings on each end."""

    def __init__(self, place: Place, directories: dict[str, str]) -> None:
        self.place = place
        self.directories = directories

    def client(self, end: End, program: str) -> str:
        socket = f"{self.directories[end.address]}/socket"
        return f"{LIMIT} env RDSD_SOCKET={socket} {program}"

    def rdsctl(self, end: End) -> str:
        return self.client(end, f"{self.place.programs}/rdsctl")

    def status(self, end: End) -> Any:
        return json.loads(end.run(f"{self.rdsctl(end)} status --json"))

    def program(self, name: str, preloaded: bool = False) -> Program:
        programs, status = self.place.programs, f"{self.rdsctl(self.place.server)} status --json"
        preload = f"LD_PRELOAD={programs}/librds_preload.so " if preloaded else ""
        ready = wait_until(f"{status} | grep -q '\"port\": *{SERVER_PORT}'")
        return Program(self.place, lambda end: self.client(end, f"{preload}{programs}/{name}"), ready)

    def cpu_ns(self) -> int:
        pids = ((end, f"$(cat {self.directories[end.address]}/pid)") for end in self.place.ends)
        threads = "".join(end.run(f"cat /proc/{pid}/task/*/schedstat") for end, pid in pids)
        return sum(int(line.split()[0]) for line in threads.splitlines() if line)


@contextlib.contextmanager
def services(place: Place, command: Callable[[End, str], str], file: str) -> Iterator[dict[str, str]]:
    """A process on each end, which is ready once it has made `file` in a directory of its own."""
    directories: dict[str, str] = {}
    try:
        for end in place.ends:
            directory = directories[end.address] = end.run("mktemp -d -p /dev/shm").strip()
            start = f"{command(end, directory)} >{directory}/log 2>&1 & echo $! >{directory}/pid"
            end.run(f"{start}\n" + wait_until(f"test -e {directory}/{file}"))
        yield directories
    finally:
        for end in place.ends:
            if directory := directories.get(end.address, ""):
                gone = wait_until(f"! test -e {directory}/{file}")
                end.run(f"kill $(cat {directory}/pid); {gone}; rm -r {directory}")


@contextlib.contextmanager
def daemons(place: Place, tcp: bool, security: str | None = None) -> Iterator[Daemons]:
    """With `security`, which is a value of security.rdma, they share a new key."""
    keygen = f"d=$(mktemp -d); {place.programs}/rdsctl keygen $d/key >/dev/null; tail -n 1 $d/key"
    key = place.server.run(f"{keygen}; rm -r $d").strip() if security else ""

    def command(end: End, directory: str) -> str:
        flags = f" --tcp {end.address}" if tcp else ""
        if security:
            settings = f'security = {{ key_file = "key", rdma = "{security}" }}'
            end.run(f"(cd {directory}; umask 77; echo '{key}' >key; echo '{settings}' >rdsd.toml)")
            flags += f" --config {directory}/rdsd.toml"
        return f"{place.programs}/rdsd --socket {directory}/socket{flags}"

    with services(place, command, "socket") as directories:
        started = Daemons(place, directories)
        for end in place.ends:
            end.run(wait_until(f"{started.rdsctl(end)} status >/dev/null 2>&1"))
        yield started
