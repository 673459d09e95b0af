"""Text as the dashboard handles it: lines of spans. No markup is ever parsed, so users' text stays text."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise, zip_longest
from typing import Any

from msgspec import Struct
from rich.cells import cell_len, chop_cells, set_cell_size
from rich.console import Console
from rich.text import Text

from tui_trainer.run.text import duration, printable

_CONSOLE = Console()  # never printed to: wrapping asks for one
_NARROW = re.compile("[ -~\u2500-\u25fc\u2800-\u28ff]*")  # Rich measures braille a character at a time
_PLAIN = re.compile(r"(?!(null|true|false)$)[A-Za-z_/][\w./:@+-]*(?<!:)", re.IGNORECASE)


class Span(Struct, gc=False):
    text: str
    role: str = ""  # words that the theme turns into a style, such as "bold good"
    key: str = ""  # what a click on it presses
    width: int = 0  # in cells; set from the text

    def __post_init__(self) -> None:
        if not self.text.isprintable():
            self.text = " ".join(printable(self.text).expandtabs(4).splitlines())
        is_narrow = self.text.isascii() or _NARROW.fullmatch(self.text)
        self.width = len(self.text) if is_narrow else cell_len(self.text)


Line = list[Span]
Part = Line | Span | str  # of a line or a table's row


def line_of(part: Part) -> Line:
    if isinstance(part, list):
        return part
    span = Span(part) if isinstance(part, str) else part
    return [span] if span.text else []


def muted(text: str) -> Span:
    return Span(text, "muted")


def width_of(line: Line) -> int:
    return sum([span.width for span in line])


def gap(width: int = 1) -> Span:
    return Span(" " * width)


def crop(line: Line, width: int) -> Line:
    """At most `width` cells, with an ellipsis where something was cut."""
    if width_of(line) <= width:
        return line
    kept: Line = []
    for span in line:
        if span.width >= width:
            break
        kept.append(span)
        width -= span.width
    return [*kept, Span(set_cell_size(span.text, width - 1) + "…", span.role, span.key)] if width > 0 else []


def fit(line: Line, width: int, *, right: bool = False) -> Line:
    """Exactly `width` cells."""
    if (spare := width - width_of(line)) <= 0:
        return crop(line, width) if spare else line
    return [gap(spare), *line] if right else [*line, gap(spare)]


def tail(text: str, width: int) -> str:
    """Shorten a path or a dotted name from the left, since its end says the most."""
    text = Span(text).text
    return text if cell_len(text) <= width else "…" + set_cell_size(text[::-1], max(width - 1, 0))[::-1]


def as_yaml(value: Any) -> str:
    """A config value, spelled as one would type it."""
    if isinstance(value, str) and _PLAIN.fullmatch(value):
        return value
    text = json.dumps(value, ensure_ascii=False, default=str)
    return {"Infinity": ".inf", "-Infinity": "-.inf", "NaN": ".nan"}.get(text, text)


def age(seconds: float) -> str:
    """In coarse steps, so that a paused dashboard has next to nothing to send."""
    if seconds < 60:
        return f"{seconds // 5 * 5:.0f}s ago" if seconds >= 5 else "just now"
    return f"{seconds // 60:.0f}m ago" if seconds < 3600 else f"{duration(seconds)} ago"


def centred(lines: Sequence[Line], width: int, height: int) -> list[Line]:
    above: list[Line] = [[]] * ((height - len(lines)) // 2)
    return above + [fit([gap((width - width_of(line)) // 2), *line], width) for line in lines]


def spread(left: Part, right: Part, width: int) -> Line:
    """One part at each end. The left one gives way."""
    right = crop(line_of(right), width)
    return [*fit(line_of(left), width - width_of(right)), *right]


def joined(parts: Iterable[Part], separator: Span) -> Line:
    return [span for line in map(line_of, parts) if line for span in (separator, *line)][1:]


def first_fitting(choices: Sequence[Line], width: int) -> Line:
    return next((line for line in choices if width_of(line) <= width), crop(choices[-1], width))


def wrapped(text: str, width: int, role: str = "") -> list[Line]:
    paragraphs = (Text(Span(paragraph).text) for paragraph in text.splitlines())
    rows = (row for paragraph in paragraphs for row in paragraph.wrap(_CONSOLE, max(width, 2)))
    return [[Span(row.plain.rstrip(), role)] for row in rows]


def folded(line: Line, width: int, indent: int = 0) -> list[Line]:
    """Over as many rows as it needs, with its blanks and roles kept. Rows break between words if they can."""
    text, start = "".join(span.text for span in line), 0
    rows: list[Line] = []
    while start < len(text) or not rows:
        margin = min(indent, width // 4) if rows else 0
        room = max(width - margin, 2)
        piece = (chop_cells(text[start : start + room], room) or [""])[0]
        if start + len(piece) < len(text):
            breaks = (piece.rfind(blanks) + len(blanks) for blanks in ("  ", " "))
            piece = piece[: next((at for at in breaks if at > room // 2), None)]
        rows.append([gap(margin), *_part(line, start, start + len(piece))])
        start += len(piece) or 1
    return rows


def _part(line: Line, start: int, end: int) -> Iterator[Span]:
    for span in line:
        if text := span.text[max(start, 0) : max(end, 0)]:
            yield Span(text, span.role, span.key)
        start, end = start - len(span.text), end - len(span.text)


def note(text: str, width: int, height: int) -> list[Line]:
    """A quiet message in the middle of an area that has nothing to show."""
    return centred(wrapped(text, min(width, 64), "muted"), width, height)


def key_hint(key: str, text: str) -> Line:
    return [Span(key, "bold accent", key), Span(f" {text}", "muted", key)]


def meter(share: float, width: int, role: str = "accent") -> Line:
    filled = round(min(share, 1.0) * width) if share > 0 else 0
    return [Span("━" * filled, role), Span("─" * (width - filled), "frame")]


def beside(blocks: Sequence[list[Line]]) -> list[Line]:
    """Blocks of even lines, side by side."""
    return [[span for line in row if line for span in line] for row in zip_longest(*blocks)]


def shares(total: int, weights: Sequence[float]) -> list[int]:
    """Whole parts of `total` that add up to it."""
    edges = [round(total * reached / sum(weights)) for reached in accumulate(weights)]
    return [end - start for start, end in pairwise([0, *edges])]


def edge(corners: str, left: Line, right: Line, width: int, role: str = "frame") -> Line:
    """The top or bottom of a box, with a caption near either end."""
    left = [gap(), *crop(left, width - 6), gap()] if left and width > 6 else []
    right = [gap(), *right, gap()] if right and width_of(left) + width_of(right) + 6 <= width else []
    rule = "─" * (width - 4 - width_of(left) - width_of(right))
    return [Span(corners[0] + "─", role), *left, Span(rule, role), *right, Span("─" + corners[1], role)]


def box(
    name: str, body: list[Line], width: int, height: int, top: Part = "", foot: Part = "", role: str = "frame"
) -> list[Line]:
    """A frame with a cell of padding at the sides: `body` has 4 columns and 2 rows less.

    `top` and `foot` are captions, at the right of its edges.
    """
    rows = [body[index] if index < len(body) else [] for index in range(height - 2)]
    return [
        edge("╭╮", line_of(Span(name, "bold")), line_of(top), width, role),
        *([Span("│ ", role), *fit(row, width - 4), Span(" │", role)] for row in rows),
        edge("╰╯", [], line_of(foot), width, role),
    ]
