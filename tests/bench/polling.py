"""The peers that poll and never sleep: the model, Aeron and iceoryx2.

Each has the best of the settings that were tried on two cores.
"""

import contextlib
from collections.abc import Iterator

from places import End, Place
from running import LIMIT, Contender, Figures, Program, listening, services

MODEL_PORT = 4790
AERON = (
    "AERON_THREADING_MODE=SHARED AERON_TERM_BUFFER_SPARSE_FILE=false "
    "AERON_CLIENT_PRE_TOUCH_MAPPED_MEMORY=true AERON_DIR_DELETE_ON_SHUTDOWN=true"
)
AERON_ON_UDP = (
    "AERON_SHARED_IDLE_STRATEGY=yield AERON_MTU_LENGTH=65504 AERON_TERM_BUFFER_LENGTH=1m "
    "AERON_RCV_INITIAL_WINDOW_LENGTH=512k AERON_SOCKET_SO_SNDBUF=4m AERON_SOCKET_SO_RCVBUF=4m "
    "AERON_SENDER_IO_VECTOR_CAPACITY=16 AERON_RECEIVER_IO_VECTOR_CAPACITY=16 "
    "AERON_NETWORK_PUBLICATION_MAX_MESSAGES_PER_SEND=16"
)
AERON_ON_IPC = (
    "AERON_SHARED_IDLE_STRATEGY=backoff SPINS=200 AERON_IPC_MTU_LENGTH=65504 "
    "AERON_IPC_TERM_BUFFER_LENGTH=1m"
)


def model(place: Place, seconds: float) -> Figures:
    """The yardstick on relay-model.c, which sends from one ring and reads into the other."""

    def command(end: End) -> str:
        peer = place.client if end == place.server else place.server
        settings = f"MODEL=direct PEER={peer.address} LD_PRELOAD={place.programs}/relay-model.so"
        return f"{LIMIT} env {settings} {place.programs}/yardstick rds"

    return Program(place, command, listening(MODEL_PORT)).run(str(seconds))


@contextlib.contextmanager
def large_mtu(place: Place) -> Iterator[None]:
    """UDP lacks the segmentation offload that gives TCP packets of this size."""
    try:
        for end in place.ends:
            end.run("ip link set eth0 mtu 65535")
        yield
    finally:
        for end in place.ends:
            end.run("ip link set eth0 mtu 1500")


@contextlib.contextmanager
def aeron_program(place: Place, peers: str) -> Iterator[Program]:
    """Aeron's client, with a media driver on each end. On one host it uses IPC."""
    is_ipc = place.server == place.client
    settings = f"env {AERON} {AERON_ON_IPC if is_ipc else AERON_ON_UDP}"

    def command(program: str, directory: str) -> str:
        return f"{settings} AERON_DIR={directory}/aeron {peers}/{program}"

    with (
        contextlib.nullcontext() if is_ipc else large_mtu(place),
        services(place, lambda _, it: command("aeronmd", it), "aeron/cnc.dat") as directories,
    ):
        yield Program(place, lambda end: command("aeron", directories[end.address]), "sleep 0.3")


def aeron(peers: str) -> Contender:
    def contend(place: Place, seconds: float) -> Figures:
        with aeron_program(place, peers) as program:
            return program.run(str(seconds))

    return contend


def iceoryx2(peers: str) -> Contender:
    """Each end has a core to itself."""

    def contend(place: Place, seconds: float) -> Figures:
        root, cpus = place.server.run("mktemp -d").strip(), iter((0, 1))
        program = f"{LIMIT} env SPINS=2000 WINDOW=16 ROOT={root} {peers}/iceoryx2"
        try:
            pinned = Program(place, lambda _: f"taskset -c {next(cpus)} {program}", "sleep 0.3")
            return pinned.run(str(seconds))
        finally:
            place.server.run(f"rm -r {root}")

    return contend
