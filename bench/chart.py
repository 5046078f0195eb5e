"""Draws docs/images/speed.svg from the tables of docs/benchmarks.md. It needs only Python."""

import re
from dataclasses import dataclass
from pathlib import Path
from xml.sax.saxutils import escape

DOCS = Path(__file__).resolve().parents[1] / "docs"
FIGURES, CHART = DOCS / "benchmarks.md", DOCS / "images" / "speed.svg"

_SHARED, _GLOO, _OTHERS, _INK, _FAINT = "#0b6e99", "#7cc0dd", "#a9b4bc", "#1c2429", "#57636b"
_WIDTH, _HEIGHT, _LABELS, _LONGEST, _BAR = 880, 430, 165, 205, 14

Row = dict[str, str]
Bar = tuple[str, str]  # The figure as it is written, and a colour.


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    groups: dict[str, list[Bar]]
    marks_one: bool = True


def table(page: str, heading: str) -> list[Row]:
    """The first under that heading."""
    section = page.split(f"\n## {heading}\n")[1]
    lines = re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    names, _, *rows = ([cell.strip() for cell in line[1:-1].split("|")] for line in lines)
    return [dict(zip(names, row, strict=True)) for row in rows]


def row_of(rows: list[Row], *first_cells: str) -> Row:
    (found,) = (row for row in rows if tuple(row.values())[: len(first_cells)] == first_cells)
    return found


def figure(cell: str, place: int = 0) -> str:
    return str(re.findall(r"\d+(?:,\d{3})*(?:\.\d+)?", cell)[place])


def on_both(shared: str, gloo: str, place: int = 0) -> list[Bar]:
    return [(figure(shared, place), _SHARED), (figure(gloo, place), _GLOO)]


def costs(page: str) -> Panel:
    groups = {
        row["Model"]: on_both(row["Share"], row['Share with `transport="c10d"`'])
        for row in table(page, "A step")
        if row["Share"]
    }
    unit = "Share of what stock DDP's best setting adds. Lower is better."
    return Panel("Time that bucketred adds to a step", unit, groups)


def sharded_steps(page: str) -> Panel:
    row = row_of(table(page, "Sharding"), "Transformer", "Default")
    torch, deepspeed = (
        (row[f"Against {peer}'s"], row[f"Over Gloo, against {peer}'s"])
        for peer in ("torch", "DeepSpeed")
    )
    shared, gloo = (
        row_of(table(page, "Sharded parameters"), "Transformer", "Default", transport)
        for transport in ("Shared memory", "Gloo")
    )
    fsdp, stage_3 = "Against FSDP2", "Against DeepSpeed's stage 3"
    groups = {
        "Torch's ZeRO, stage 1": on_both(*torch),
        "DeepSpeed, stage 2": on_both(*deepspeed, place=1),
        "FSDP2": on_both(shared[fsdp], gloo[fsdp]),
        "DeepSpeed, stage 3": on_both(shared[stage_3], gloo[stage_3]),
    }
    unit = "Times as fast, with AdamW's defaults. Higher is better."
    return Panel("A sharded step of the transformer, against", unit, groups)


def recoveries(page: str) -> Panel:
    times = {row[""]: row["After the kill"] for row in table(page, "Lost ranks")}
    ours = on_both(times.pop("bucketred, shared memory"), times.pop("bucketred, c10d"))
    groups = {"bucketred": ours}
    groups |= {name.replace("`", ""): [(figure(time), _OTHERS)] for name, time in times.items()}
    unit = "Milliseconds, with one of three ranks killed. Lower is better."
    return Panel("From kill -9 to the end of a backward", unit, groups, marks_one=False)


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style and " "}{style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR - 1}" fill="{colour}"/>'


def plot(panel: Panel, left: int, top: int, gap: int) -> list[str]:
    def value(written: str) -> float:
        return float(written.replace(",", ""))

    most = max(value(written) for bars in panel.groups.values() for written, _ in bars)
    start, y, scale = left + _LABELS, top + 30, _LONGEST / most
    shapes = [
        text(left, top, panel.title, 'font-size="15" font-weight="bold"'),
        text(left, top + 18, panel.unit, f'fill="{_FAINT}"'),
    ]
    for label, bars in panel.groups.items():
        shapes.append(text(start - 8, y + len(bars) * _BAR / 2 + 4, label, 'text-anchor="end"'))
        for written, colour in bars:
            width = value(written) * scale
            # A figure that would lie across the line at 1 goes inside its bar.
            end = width - 36 if panel.marks_one and 0 < scale - width < 36 else width
            shapes += [box(start, y, width, colour), text(start + end + 5, y + 11, written)]
            y += _BAR
        y += gap
    if panel.marks_one:
        line = f"M{start + scale:.1f} {top + 26}V{y - gap + 3}"
        shapes.append(f'<path d="{line}" stroke="{_INK}" stroke-dasharray="3 3"/>')
    return shapes


def draw(page: str) -> str:
    """It has a background of its own, since an image cannot know the colour of its page."""
    key = _HEIGHT - 26
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif" font-size="12" fill="{_INK}">',
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="8" fill="white"/>',
        *plot(costs(page), 20, 30, gap=32),
        *plot(sharded_steps(page), 450, 30, gap=12),
        *plot(recoveries(page), 450, 270, gap=12),
        box(20, key, _BAR, _SHARED),
        text(40, key + 11, "bucketred in shared memory"),
        box(230, key, _BAR, _GLOO),
        text(250, key + 11, "bucketred over Gloo"),
        text(
            450, key + 11, "Medians on two CPU cores. A dashed line is a tie.", f'fill="{_FAINT}"'
        ),
        "</svg>\n",
    ]
    return "\n".join(shapes)


if __name__ == "__main__":
    CHART.write_text(draw(FIGURES.read_text(encoding="utf-8")), encoding="utf-8")
