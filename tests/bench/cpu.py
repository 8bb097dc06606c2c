"""The CPU time that a message costs on any stack, with the kernel's share.

The yardstick prints only when it ends. So the whole machine's busy time is sampled meanwhile, and
each row is found by its place in the run.
"""

import bisect
import subprocess
import threading
import time

from places import End, Place
from running import SIZES, Contender, Figures

# Only builtins, since starting a program is costly under emulation. It ends with its input.
SAMPLER = (
    "ticks=$(getconf CLK_TCK); while read -r _ user nice system _ _ irq softirq _ </proc/stat; "
    "echo $(((user + nice + system + irq + softirq) * 1000 / ticks)); "
    "read -rt 0.1; (($? > 128)); do :; done; exit\n"
)
# This much at each end of a row is left out, in case the rows are not quite where they should be.
MARGIN = 0.2


class Meter:
    """Samples how long one machine's cores have been busy."""

    def __init__(self, end: End) -> None:
        pipe = subprocess.PIPE
        self.shell = subprocess.Popen(end.shell, stdin=pipe, stdout=pipe, text=True, bufsize=1)
        assert self.shell.stdin
        self.shell.stdin.write(SAMPLER)
        self.samples: list[tuple[float, float]] = []
        self.reader = threading.Thread(target=self.read)
        self.reader.start()

    def read(self) -> None:
        for line in self.shell.stdout or ():
            self.samples.append((time.monotonic(), int(line) / 1000))

    def stop(self) -> None:
        assert self.shell.stdin
        self.shell.stdin.close()
        self.reader.join()
        self.shell.wait()

    def busy_cores(self, row_start_s: float, row_s: float) -> float:
        first = bisect.bisect(self.samples, (row_start_s + MARGIN * row_s,))
        last = bisect.bisect(self.samples, (row_start_s + (1 - MARGIN) * row_s,))
        last = min(max(last, first + 1), len(self.samples) - 1)
        (start_s, busy_before_s), (end_s, busy_s) = self.samples[min(first, last - 1)], self.samples[last]
        return (busy_s - busy_before_s) / (end_s - start_s)


def per_message(contend: Contender, place: Place, seconds: float) -> Figures:
    """Runs the yardstick's workload, and gives the CPU microseconds of each row's messages."""
    meters = [Meter(end) for end in place.machines]
    try:
        figures = contend(place, seconds)
    finally:
        for meter in meters:
            meter.stop()

    def cores(row_start_s: float) -> float:
        return sum(meter.busy_cores(row_start_s, seconds) for meter in meters)

    costs = {"round trip": cores(figures["started_s"]) * figures["rtt_p50_us"]}
    for rows_left, size in zip(range(len(SIZES), 0, -1), SIZES, strict=True):
        costs[f"{size} B"] = cores(figures["ended_s"] - rows_left * seconds) * 1e6 / figures[f"per_s_{size}"]
    return costs
