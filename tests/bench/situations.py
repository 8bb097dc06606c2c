"""What datagrams.c measures: a busy machine, blocked threads, churn, and latency under load."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import polling
from places import Place, busy_cores
from running import LIMIT, SERVER_PORT, Contender, Figures, Program, daemons, listening

BLOCKED_THREADS = 128
OFFERED_PER_S = (10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000, 6_000_000)
ECHO = ("echo", "ping")

Stack = Callable[[], contextlib.AbstractContextManager[Program]]


@contextlib.contextmanager
def on_rdsd(place: Place) -> Iterator[Program]:
    with daemons(place, tcp=place.server != place.client) as running:
        yield running.program("datagrams rds", preloaded=True)


def busy_and_churning(program: Program, seconds: float) -> Figures:
    with busy_cores():
        busy = program.run(str(seconds), ECHO)
    churn = program.run(str(seconds), ("sink", "churn"))
    return {
        "busy_rtt_p50_us": busy["rtt_p50_us"],
        "busy_rtt_p99_us": busy["rtt_p99_us"],
        "churn_per_s": churn["churn_per_s"],
    }


def rdsd(place: Place, seconds: float) -> Figures:
    with on_rdsd(place) as program:
        return busy_and_churning(program, seconds)


def udp(place: Place, seconds: float) -> Figures:
    command = f"{LIMIT} {place.programs}/datagrams udp"
    return busy_and_churning(Program(place, lambda _: command, listening(SERVER_PORT, "udp")), seconds)


def blocked(threads: int) -> Contender:
    """The round trip to a server that has so many threads blocked on its socket."""

    def contend(place: Place, seconds: float) -> Figures:
        with on_rdsd(place) as program:
            return {"blocked_rtt_p50_us": program.run(str(seconds), ECHO, threads)["rtt_p50_us"]}

    return contend


def latency_under_load(
    place: Place, seconds: float, rounds: int, peers: str | None
) -> dict[str, list[Figures]]:
    """For each stack, the one-way latency at each of OFFERED_PER_S."""

    def run(stack: Stack, per_s: int) -> Figures:
        # Each run starts its stack anew, since Aeron's driver would give it the last one's image.
        with stack() as program:
            return program.run(f"{seconds} {per_s}", ("sink", "pace")) | {"offered_per_s": per_s}

    def point(stack: Stack, per_s: int) -> Figures:
        runs = [run(stack, per_s) for _ in range(rounds)]
        return {name: median(each[name] for each in runs) for name in runs[0]}

    stacks: dict[str, Stack] = {"rdsd": partial(on_rdsd, place)}
    if peers:
        stacks["Aeron"] = partial(polling.aeron_program, place, peers)
    points = [{name: point(stack, per_s) for name, stack in stacks.items()} for per_s in OFFERED_PER_S]
    return {name: [each[name] for each in points] for name in stacks}
