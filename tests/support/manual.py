"""The manual's pages, taken apart, and the sources that they speak of."""

import dataclasses
import functools
import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]

_FENCED = re.compile(r"^ *(`{3,}|~{3,})([^\n]*)\n(.*?)^ *\1 *$", re.MULTILINE | re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Block:
    page: str
    line: int  # That of its fence.
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(page):
    text = read(page)
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, found[2], textwrap.dedent(found[3]))
        for found in _FENCED.finditer(text)
    ]


def blocks(language):
    return [block for page in PAGES for block in blocks_of(page) if block.language == language]


def prose_of(page):
    return _FENCED.sub("", read(page))


def code_in(prose):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose)]


def links_of(page):
    return re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]+`", "code", prose_of(page)))


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    names = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    repeats = [names[:place].count(name) for place, name in enumerate(names)]
    return {
        f"{name}-{count}" if count else name for name, count in zip(names, repeats, strict=True)
    }


@functools.cache
def sources(*folders):
    """As one text, in which a string that runs over several lines is joined."""
    paths = [path for folder in folders for path in sorted((ROOT / folder).rglob("*"))]
    texts = [read(path) for path in paths if path.suffix in (".py", ".h", ".cpp", ".cu")]
    return re.sub(r"""["']\n\s*f?["']""", "", "\n".join(texts))
