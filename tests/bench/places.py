"""Where a benchmark runs: two ends that take shell scripts, in namespaces, guests or over SSH."""

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass

GUEST_SHELL_PORT = 2323
DONE = "bench-script-succeeded"
SCRIPT_LIMIT_S = 240


class Script:
    """A script that has been started on one end."""

    def __init__(self, shell: list[str], text: str) -> None:
        self.text = text
        self.process = subprocess.Popen(
            shell, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert self.process.stdin
        # A guest's shell is behind a TCP connection, which carries no exit status.
        self.process.stdin.write(f"(set -e\n{text}\necho {DONE}) </dev/null 2>&1; exit\n")
        self.process.stdin.flush()

    def output(self) -> str:
        """Waits for the script, which must succeed."""
        try:
            output, _ = self.process.communicate(timeout=SCRIPT_LIMIT_S)
        finally:
            self.process.kill()
        if DONE not in output:
            raise RuntimeError(f"this failed:\n{self.text}\nwith:\n{output}")
        return output.replace(DONE, "")


@dataclass(frozen=True)
class End:
    """One host."""

    shell: list[str]
    address: str

    def start(self, text: str) -> Script:
        return Script(self.shell, text)

    def run(self, text: str) -> str:
        return self.start(text).output()


@dataclass(frozen=True)
class Place:
    """Two ends, which may be one host, and the directory that holds the programs on both."""

    server: End
    client: End
    programs: str
    shares_kernel: bool = False

    @property
    def ends(self) -> list[End]:
        return [self.server] if self.server == self.client else [self.server, self.client]

    @property
    def machines(self) -> list[End]:
        return [self.server] if self.shares_kernel else self.ends


@contextlib.contextmanager
def namespace() -> Iterator[int]:
    """A network namespace, named by the process that holds it."""
    holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
    try:
        while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
            time.sleep(0.01)
        yield holder.pid
    finally:
        holder.communicate()


def inside(pid: int, address: str) -> End:
    end = End(["nsenter", f"--net=/proc/{pid}/ns/net", "bash"], address)
    end.run("ip link set lo up")
    return end


@contextlib.contextmanager
def one_host(programs: str) -> Iterator[Place]:
    with namespace() as pid:
        end = inside(pid, "127.0.0.1")
        yield Place(end, end, programs, shares_kernel=True)


@contextlib.contextmanager
def two_namespaces(programs: str) -> Iterator[Place]:
    with namespace() as first, namespace() as second:
        ends = inside(first, "198.18.0.1"), inside(second, "198.18.0.2")
        place = Place(*ends, programs, shares_kernel=True)
        place.server.run(f"ip link add eth0 type veth peer name eth0 netns {second}")
        for end in place.ends:
            end.run(f"ip addr add {end.address}/24 dev eth0; ip link set eth0 up")
            # rdsd avoids BBR's pacing, so its peers are spared it too.
            setting = "/proc/sys/net/ipv4/tcp_congestion_control"
            end.run(f"! grep -q ^bbr {setting} || echo cubic >{setting} || echo reno >{setting}")
        yield place


def two_guests(programs: str) -> Place:
    """The guests of tests/guests/run, seen from its native node. Each offers a shell on TCP."""
    server, client = (
        End(["busybox", "nc", address, str(GUEST_SHELL_PORT)], address)
        for address in ("198.18.0.1", "198.18.0.2")
    )
    return Place(server, client, programs)


@contextlib.contextmanager
def real_hosts(specifications: list[str], files: list[str]) -> Iterator[Place]:
    """Two hosts given as SSH_DESTINATION=RDMA_ADDRESS. The programs are copied to each."""
    programs = f"/tmp/rdsd-bench-{os.urandom(8).hex()}"
    ends: list[End] = []
    try:
        for specification in specifications:
            destination, _, address = specification.rpartition("=")
            end = End(["ssh", destination, "bash"], address)
            end.run(f"mkdir {programs}")
            ends.append(end)
            subprocess.run(["scp", "-q", *files, f"{destination}:{programs}/"], check=True)
        yield Place(ends[0], ends[1], programs)
    finally:
        for end in ends:
            end.run(f"rm -r {programs}")


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    """One busy loop for each core of this machine."""
    spin = ["timeout", str(SCRIPT_LIMIT_S), "bash", "-c", "while :; do :; done"]
    loops = [subprocess.Popen(spin) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for loop in loops:
            loop.terminate()
            loop.wait()
