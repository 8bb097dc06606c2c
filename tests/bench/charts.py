"""The charts of docs/performance.md, as SVG."""

import math

from report import Runs, Target

WIDTH_PX = 880
COLOURS = ("#4a7fb5", "#d0802c")


def svg(height_px: int, shapes: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH_PX}" height="{height_px}" '
        'font-family="sans-serif" font-size="13">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )


def ratios(results: list[tuple[str, Runs, list[Target]]]) -> str:
    """How many times better rdsd is than each peer, on a logarithmic scale, with the targets."""
    origin_px, decade_px, row_px = 590, 150, 22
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
                f'<text x="24" y="{y}">{target.title}, against {target.against}</text>',
                (f'<rect x="{left:.0f}" y="{y - 13}" width="{right - left:.0f}" height="16" '
                 f'fill="{COLOURS[0]}"/>'),
                f'<path d="M{mark:.0f} {y - 16}v22" stroke="#c33" stroke-width="2"/>',
                f'<text x="{max(right, mark) + 8:.0f}" y="{y}">{advantage:.2f}×</text>',
            ]
    legend = "Bars: how many times better rdsd is (logarithmic). Red marks: the targets."
    shapes.append(f'<path d="M{origin_px} 36V{y + 8}" stroke="#888"/>')
    return svg(y + 44, [*shapes, f'<text x="10" y="{y + 32}" fill="#555">{legend}</text>'])


def latency(curves: Runs) -> str:
    """One-way latency against offered load, on logarithmic scales."""
    left_px, bottom_px, load_decade_px, time_decade_px = 80, 390, 240, 70
    shapes = ['<text x="10" y="20" font-weight="bold">One-way latency of 64 B messages</text>']

    def x_of(per_s: float) -> float:
        return left_px + load_decade_px * (math.log10(per_s) - 4)

    def y_of(micros: float) -> float:
        return bottom_px - time_decade_px * min(math.log10(max(micros, 1)), 5)

    for power, label in enumerate(("1 µs", "10 µs", "100 µs", "1 ms", "10 ms", "100 ms")):
        y = y_of(10**power)
        shapes.append(f'<path d="M{left_px} {y:.0f}H{x_of(1e7):.0f}" stroke="#ddd"/>')
        shapes.append(f'<text x="{left_px - 8}" y="{y + 4:.0f}" text-anchor="end">{label}</text>')
    for per_s in (10**power for power in range(4, 8)):
        place = f'x="{x_of(per_s):.0f}" y="{bottom_px + 20}" text-anchor="middle"'
        shapes.append(f"<text {place}>{per_s:,} per s</text>")
    for index, ((name, points), colour) in enumerate(zip(curves.items(), COLOURS, strict=False)):
        for measure, dashes in (("one_way_p50_us", "none"), ("one_way_p99_us", "5 4")):
            line = " ".join(f"{x_of(it['offered_per_s']):.0f},{y_of(it[measure]):.0f}" for it in points)
            style = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
            shapes.append(f'<polyline points="{line}" {style}/>')
        shapes.append(f'<text x="{left_px + 10}" y="{60 + 18 * index}" fill="{colour}">{name}</text>')
    legend = "Across: the offered load. Solid: the median. Dashed: the 99th percentile."
    return svg(bottom_px + 56, [*shapes, f'<text x="10" y="{bottom_px + 44}" fill="#555">{legend}</text>'])
