"""The tables that sections report, and their forms as Markdown, JSON and SVG."""

import collections
import json
import random
import statistics
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

FORMAT = 1  # Of results.json.

# Of the chart.
_WIDTH, _LABELS, _LONGEST, _ROW = 760, 290, 400, 18
_OURS, _OTHERS, _INK = "#0b6e99", "#a9b4bc", "#1c2429"


@dataclass(frozen=True)
class Spread:
    """A median, between its quartiles unless its table says otherwise."""

    median: float
    low: float
    high: float

    @staticmethod
    def of(values: Iterable[float], scale: float = 1) -> "Spread":
        scaled = [value * scale for value in values]
        low, median, high = statistics.quantiles(scaled, n=4, method="inclusive")
        return Spread(median, low, high)

    @staticmethod
    def of_ratios(above: Sequence[float], below: Sequence[float]) -> "Spread":
        return Spread.of(a / b for a, b in zip(above, below, strict=True))

    @staticmethod
    def of_medians(above: Sequence[float], below: Sequence[float]) -> "Spread | None":
        """The ratio of two medians, within its 90% bootstrap interval, for values that noise may
        take through zero. None if that leaves no ratio to speak of."""
        draw, ratios = random.Random(0), []
        for _ in range(1000):
            picks = draw.choices(range(len(above)), k=len(above))
            top, bottom = (statistics.median(side[i] for i in picks) for side in (above, below))
            if bottom <= 0:
                return None
            ratios.append(top / bottom)
        low, *_, high = statistics.quantiles(ratios, n=20)
        return Spread(statistics.median(above) / statistics.median(below), low, high)


Cell = Spread | float | int | str | None
Row = dict[str, Cell]  # By a column's heading. The first cell names the row.


@dataclass(frozen=True)
class Table:
    title: str
    rows: list[Row]
    note: str = ""
    charted: list[str] = field(default_factory=list)  # The columns that the chart shows as bars.
    chart_unit: str = ""

    @property
    def headings(self) -> list[str]:
        return list(dict.fromkeys(heading for row in self.rows for heading in row))


def digits(value: float) -> str:
    """Three significant ones, and never an exponent."""
    size = abs(value)
    return f"{value:.{0 if size >= 100 else 1 if size >= 10 else 2 if size >= 0.1 else 3}f}"


def text_of(cell: Cell) -> str:
    if isinstance(cell, Spread):
        return f"{digits(cell.median)} ({digits(cell.low)} to {digits(cell.high)})"
    return digits(cell) if isinstance(cell, float) else "" if cell is None else str(cell)


class Report:
    """Prints tables, and keeps the three files up to date, so a run cut short loses nothing."""

    def __init__(self, folder: Path, machine: dict[str, object]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        self._folder, self._machine = folder, machine
        self._tables: list[tuple[str, Table]] = []
        facts = (f"- {key}: {value}" for key, value in machine.items() if value is not None)
        self._text = "\n".join(["# bucketred's benchmarks", "", *facts])
        print(self._text, flush=True)

    def add(self, section: str, table: Table) -> None:
        text = f"\n{markdown(table)}"
        print(text, flush=True)
        self._text += f"\n{text}"
        self._tables.append((section, table))

        tables = [
            {"section": name, "title": each.title, "note": each.note, "rows": each.rows}
            for name, each in self._tables
        ]
        machine = self._machine
        results = {"format": FORMAT, "machine": machine, "tables": tables}
        processor = machine["gpu"] or machine["cpu"]
        caption = f"{machine['ranks']} ranks, {processor}, torch {machine['torch']}"
        as_json = json.dumps(results, indent=1, default=asdict)
        chart = draw(caption, [each for _, each in self._tables])
        for suffix, contents in (("md", self._text), ("json", as_json), ("svg", chart)):
            (self._folder / f"results.{suffix}").write_text(contents + "\n", encoding="utf-8")


def markdown(table: Table) -> str:
    headings = table.headings
    cells = [[text_of(row.get(key)).replace("|", r"\|") for key in headings] for row in table.rows]
    widths = [max(3, *map(len, column)) for column in zip(headings, *cells, strict=True)]
    lines = [
        "| " + " | ".join(map(str.ljust, line, widths)) + " |"
        for line in (headings, ["-" * width for width in widths], *cells)
    ]
    parts = (f"## {table.title}", "\n".join(lines) if table.rows else "", table.note)
    return "\n\n".join(filter(None, parts))


Bars = list[tuple[str, Cell]]


def _groups(table: Table) -> list[Bars]:
    """The bars of a group share a scale. They are a row's charted columns, if there are several.
    Or else they are rows, grouped by their first cell if a "By" column tells them apart."""
    name, groups = table.headings[0], collections.defaultdict(list)
    for row in table.rows:
        for key in table.charted:
            who = key if len(table.charted) > 1 else row.get("By")
            label = f"{row[name]}: {who}" if who else str(row[name])
            groups[row[name] if who else None].append((label, row.get(key)))
    return list(groups.values())


class _Page:
    def __init__(self) -> None:
        self.root = Element("svg", xmlns="http://www.w3.org/2000/svg", fill=_INK)
        self.root.attrib.update({"font-family": "sans-serif", "font-size": "12"})
        self.shape("rect", width="100%", height="100%", fill="white")
        self.y = 8

    def shape(self, tag: str, **attributes: object) -> Element:
        named = {key.replace("_", "-"): str(value) for key, value in attributes.items()}
        return SubElement(self.root, tag, named)

    def text(self, x: float, words: str, **attributes: object) -> None:
        self.shape("text", x=round(x), y=self.y + 13, **attributes).text = words

    def heading(self, words: str, size: int) -> None:
        self.text(12, words, font_size=size, font_weight="bold")
        self.y += _ROW + 6

    def bars(self, bars: Bars) -> None:
        most = max((cell.high for _, cell in bars if isinstance(cell, Spread)), default=0)
        for label, cell in bars:
            self.text(_LABELS - 8, label, text_anchor="end")
            if isinstance(cell, Spread) and most > 0:
                median, low, high = (
                    round(_LONGEST * max(0, value) / most, 1)
                    for value in (cell.median, cell.low, cell.high)
                )
                color = _OURS if "bucketred" in label else _OTHERS
                self.shape("rect", x=_LABELS, y=self.y + 2, width=median, height=14, fill=color)
                self.shape("path", d=f"M{_LABELS + low} {self.y + 9}H{_LABELS + high}", stroke=_INK)
                self.text(_LABELS + high + 6, digits(cell.median))
            else:
                self.text(_LABELS, str(cell or ""), font_style="italic")
            self.y += _ROW
        self.y += 8


def draw(caption: str, tables: list[Table]) -> str:
    """As bars, in SVG. The benchmark must run on offline clusters with torch alone."""
    page = _Page()
    page.heading(caption, 15)
    page.text(12, "Bars are medians, and lines join their quartiles. Each group has its own scale.")
    page.y += 2 * _ROW
    for table in tables:
        if table.charted:
            page.heading(f"{table.title} ({table.chart_unit})", 13)
            for bars in _groups(table):
                page.bars(bars)
            page.y += 6
    page.root.attrib.update(width=str(_WIDTH), height=str(page.y), viewBox=f"0 0 {_WIDTH} {page.y}")
    return tostring(page.root, encoding="unicode")
