"""The results as a Markdown table and an SVG plot."""

from html import escape

from .rows import Line
from .runner import Figures

LABEL_WIDTH, BARS_WIDTH, LINE_HEIGHT = 310, 400, 26


def seconds_text(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def both(line: Line, name: str, unit: float) -> str:
    sides: tuple[Figures, ...] = (line.own, line.peer)
    return " / ".join(f"{side[name] / unit:.2f}" for side in sides if name in side)


def cells(line: Line) -> dict[str, str]:
    failed = "".join(f", {name}" for name, holds in line.conditions.items() if not holds)
    limits = (line.limit_seconds, line.in_turn_seconds, line.with_disk_cpu_seconds)
    disk_shares = map(line.share_of, ("best_disk_rate", "disk_rate"))
    return {
        "Case": line.case,
        "Overspill": seconds_text(line.own["seconds"]),
        "Peer": f"{seconds_text(line.peer['seconds'])} ({line.peer_name})",
        "Ratio": f"**{line.ratio:.2f}x**",
        "Target": f"{line.target:.2g}x" + ("" if line.met else f" (missed{failed})"),
        "Peak RAM, GiB": both(line, "ram_bytes", 2**30),
        "Disk, GB a step": both(line, "disk_bytes", 1e9),
        "Of fio, best / sustained": " / ".join(f"{share:.0%}" for share in disk_shares if share),
        "Of the limit, overlapped / in turn / with the disk's CPU": " / ".join(
            f"{limit / line.own['seconds']:.0%}" for limit in limits if limit
        ),
    }


def table(lines: list[Line]) -> str:
    rows = [cells(line) for line in lines]
    grid = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "".join(f"| {' | '.join(row)} |\n" for row in grid)


def plot(lines: list[Line]) -> str:
    """A bar for each ratio, with a tick at its target."""
    unit = BARS_WIDTH / max(max(line.ratio, line.target) for line in lines)
    width, height = LABEL_WIDTH + BARS_WIDTH + 70, LINE_HEIGHT * (len(lines) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LABEL_WIDTH}" y="20">Speed over the peer; a tick marks the target</text>',
    ]
    for number, line in enumerate(lines):
        top = LINE_HEIGHT * number + 36
        bar, tick = unit * line.ratio, unit * line.target
        colour = "#2b6cb0" if line.met else "#dd8a2b"
        parts += [
            f'<g transform="translate({LABEL_WIDTH} {top})">',
            f'<text x="-8" y="14" text-anchor="end">{escape(line.case)}</text>',
            f'<rect width="{bar:.0f}" height="18" fill="{colour}"/>',
            f'<rect x="{tick:.0f}" y="-2" width="2" height="22"/>',
            f'<text x="{max(bar, tick) + 8:.0f}" y="14">{line.ratio:.2f}x</text></g>',
        ]
    return "\n".join([*parts, "</svg>\n"])
