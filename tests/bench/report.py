"""Medians, spreads and ratios, as Markdown tables."""

from dataclasses import dataclass
from statistics import median

from running import Figures

MEASURES = {
    "rtt_p50_us": "64 B round trip, µs",
    "rtt_p99_us": "its p99, µs",
    "per_s_64": "64 B per s",
    "per_s_4096": "4 KiB per s",
    "per_s_65536": "64 KiB per s",
    "writes_per_s": "1 MiB WRITEs per s",
    "reads_per_s": "1 MiB READs per s",
    "bulk_mib_per_s": "Bulk transfer, MiB per s",
    "busy_rtt_p50_us": "Round trip beside busy loops, µs",
    "busy_rtt_p99_us": "its p99 there, µs",
    "churn_per_s": "Open, bind, send and close, per s",
    "blocked_rtt_p50_us": "Round trip to blocked threads, µs",
}

Runs = dict[str, list[Figures]]


@dataclass(frozen=True)
class Target:
    """The subject's figure over a peer's: at least `ratio` for a rate, at most for a time."""

    measure: str
    peer: str
    ratio: float
    subject: str = "rdsd"
    # The peer's figure, if that is of another measure.
    peer_measure: str | None = None

    @property
    def title(self) -> str:
        return MEASURES[self.measure] + self.subject.removeprefix("rdsd")

    @property
    def against(self) -> str:
        return MEASURES[self.peer_measure] if self.peer_measure else self.peer

    @property
    def is_time(self) -> bool:
        return self.measure.endswith("_us")

    def reached(self, runs: Runs) -> float:
        pairs = ((self.subject, self.measure), (self.peer, self.peer_measure or self.measure))
        ours, theirs = (median(run[measure] for run in runs[name]) for name, measure in pairs)
        return ours / theirs


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(rows: list[list[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def figures_table(runs: Runs) -> str:
    """Each median, with half the range of the runs as a share of it."""

    def cell(values: list[float]) -> str:
        if not values:
            return ""
        middle = median(values)
        return f"{number(middle)} ±{(max(values) - min(values)) / 2 / middle:.0%}"

    keys = [key for key in MEASURES if key in next(iter(runs.values()))[0]]
    rows = [
        [name, *(cell([run[key] for run in each if key in run]) for key in keys)]
        for name, each in runs.items()
    ]
    return table([["", *(MEASURES[key] for key in keys)], *rows])


def targets_table(runs: Runs, targets: list[Target]) -> str:
    rows = [["Measure", "Against", "Ratio", "Target", "Met"]]
    for target in targets:
        ratio = target.reached(runs)
        met = ratio <= target.ratio if target.is_time else ratio >= target.ratio
        bound = f"{'at most' if target.is_time else 'at least'} {target.ratio:g}"
        verdict = "yes" if met else "**no**"
        rows.append([target.title, target.against, f"{ratio:.2f}", bound, verdict])
    return table(rows)


def costs_table(costs: dict[int, Figures]) -> str:
    names = [name for name in costs[64] if any(each[name] for each in costs.values())]
    rows = [[f"{size} B", *(number(each[name]) for name in names)] for size, each in costs.items()]
    return table([["Per message", *(name.replace("_", " ") for name in names)], *rows])


def cpu_table(costs: dict[str, Figures]) -> str:
    rows = [[name, *map(number, each.values())] for name, each in costs.items()]
    return table([["CPU µs per", *costs["rdsd"]], *rows])
