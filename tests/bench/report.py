"""Medians, spreads and ratios, as Markdown tables and as a chart."""

import math
from dataclasses import dataclass
from statistics import median

from contenders import Figures

MEASURES = {
    "rtt_p50_us": "64 B round trip, µs",
    "rtt_p99_us": "its p99, µs",
    "per_s_64": "64 B per s",
    "per_s_4096": "4 KiB per s",
    "per_s_65536": "64 KiB per s",
    "writes_per_s": "1 MiB WRITEs per s",
    "reads_per_s": "1 MiB READs per s",
}

Runs = dict[str, list[Figures]]


@dataclass(frozen=True)
class Target:
    """rdsd's figure over a peer's: at least `ratio` for a rate, at most for a time."""

    measure: str
    peer: str
    ratio: float

    @property
    def is_time(self) -> bool:
        return self.measure.startswith("rtt")

    def reached(self, runs: Runs) -> float:
        ours, theirs = (median(r[self.measure] for r in runs[name]) for name in ("rdsd", self.peer))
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

    keys = [key for key in MEASURES if key in runs["rdsd"][0]]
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
        rows.append([MEASURES[target.measure], target.peer, f"{ratio:.2f}", bound, verdict])
    return table(rows)


def costs_table(costs: dict[int, Figures]) -> str:
    names = [name for name in costs[64] if any(each[name] for each in costs.values())]
    rows = [[f"{size} B", *(number(each[name]) for name in names)] for size, each in costs.items()]
    return table([["Per message", *(name.replace("_", " ") for name in names)], *rows])


def chart(results: list[tuple[str, Runs, list[Target]]]) -> str:
    """How many times better rdsd is than each peer, on a logarithmic scale, with the targets."""
    origin_px, decade_px, row_px = 470, 170, 22
    shapes, y = [], 10

    def x_of(advantage: float) -> float:
        return origin_px + decade_px * math.log10(advantage)

    for title, runs, targets in results:
        y += row_px
        shapes.append(f'<text x="10" y="{y}" font-weight="bold">{title}</text>')
        for target in targets:
            y += row_px
            power = -1 if target.is_time else 1
            advantage = target.reached(runs) ** power
            left, right = sorted((origin_px, x_of(advantage)))
            mark = x_of(target.ratio**power)
            shapes += [
                f'<text x="24" y="{y}">{MEASURES[target.measure]}, against {target.peer}</text>',
                (f'<rect x="{left:.0f}" y="{y - 13}" width="{right - left:.0f}" height="16" '
                 'fill="#4a7fb5"/>'),
                f'<path d="M{mark:.0f} {y - 16}v22" stroke="#c33" stroke-width="2"/>',
                f'<text x="{max(right, mark) + 8:.0f}" y="{y}">{advantage:.2f}×</text>',
            ]
    legend = "Bars: how many times better rdsd is (logarithmic). Red marks: the targets."
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="880" height="{y + 44}" '
        'font-family="sans-serif" font-size="13">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(shapes)
        + f'\n<path d="M{origin_px} 36V{y + 8}" stroke="#888"/>\n'
        + f'<text x="10" y="{y + 32}" fill="#555">{legend}</text>\n</svg>\n'
    )
