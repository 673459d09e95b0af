"""A terminal screen as an SVG picture.

Rich's own export leaves braille and box drawing to the viewer's fonts, which tears charts apart. Here they
are shapes, as they are in most terminals.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from html import escape

from rich.cells import cell_len
from rich.color import Color
from rich.segment import Segment
from rich.style import Style

WIDTH, HEIGHT, MARGIN = 9, 19, 12  # in pixels: of a cell, and around the screen
FONTS = "'DejaVu Sans Mono',Menlo,Consolas,monospace"

_DOTS = ((0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (0, 3), (1, 3))  # by bit of a braille cell
_STROKES = {  # from the middle of a cell
    "─": "m-4.5 0h9",
    "│": "m0-9.5v19",
    "┊": "m0-7v4m0 5v4",
    "┴": "m-4.5 0h9m-4.5 0v-6",
    "╭": "m0 9.5v-5q0-4.5 4.5-4.5",
    "╮": "m0 9.5v-5q0-4.5-4.5-4.5",
    "╰": "m0-9.5v5q0 4.5 4.5 4.5",
    "╯": "m0-9.5v5q0 4.5-4.5 4.5",
}
_BLOCKS = {"▀": (0, 0.5), "━": (0.4, 0.2)} | {bar: (1 - n / 8, n / 8) for n, bar in enumerate("▁▂▃▄▅▆▇█", 1)}


class _Picture:
    def __init__(self, background: str) -> None:
        self.background = background
        self.fills: dict[tuple[bool, str], str] = defaultdict(str)  # whole cells first, as they lie behind
        self.strokes: dict[tuple[str, float], str] = defaultdict(str)
        self.texts: list[str] = []

    def add(self, text: str, style: Style, column: int, row: int) -> None:
        ink, paper = _hex(style.color, "#dadada"), _hex(style.bgcolor, self.background)
        ink, paper = (paper, ink) if style.reverse else (ink, paper)
        if paper != self.background and "▀" not in text:
            self._fill(paper, column, row, cell_len(text), 0, 1)
        for word in re.finditer(r"[!-~]+|\S", text):
            at = column + cell_len(text[: word.start()])
            if word[0] == "▀":
                self._fill(paper, at, row, 1, 0.5, 0.5)
            self._add_word(word[0], ink, bool(style.bold), at, row)

    def _add_word(self, word: str, ink: str, bold: bool, column: int, row: int) -> None:
        x, y = column * WIDTH, row * HEIGHT
        if word in _STROKES:
            self.strokes[ink, 1] += f"M{x + WIDTH / 2} {y + HEIGHT / 2}{_STROKES[word]}"
        elif word in _BLOCKS:
            self._fill(ink, column, row, 1, *_BLOCKS[word])
        elif "\u2800" <= word <= "\u28ff":
            for bit, (across, down) in enumerate(_DOTS):
                if ord(word) >> bit & 1:
                    self.strokes[ink, 2.8] += f"M{x + 2.2 + across * 4.5:.1f} {y + 2.4 + down * 4.75:.1f}h.1"
        else:
            weight = ' font-weight="bold"' * bold
            place = f'x="{x}" y="{y + 14.5}" textLength="{cell_len(word) * WIDTH}"'
            self.texts.append(f'<text {place} fill="{ink}"{weight}>{escape(word)}</text>')

    def _fill(self, colour: str, column: int, row: int, cells: int, top: float, height: float) -> None:
        corner = f"M{column * WIDTH} {(row + top) * HEIGHT:.1f}"
        self.fills[height < 1, colour] += f"{corner}h{cells * WIDTH}v{height * HEIGHT:.1f}h-{cells * WIDTH}z"


def _hex(colour: Color | None, default: str) -> str:
    return default if colour is None or colour.is_default else colour.get_truecolor().hex


def terminal_svg(rows: Iterable[Iterable[Segment]], background: str) -> str:
    picture, columns, row = _Picture(background), 0, 0
    for row, segments in enumerate(rows):
        columns = 0
        for text, style, _ in segments:
            picture.add(text, style or Style(), columns, row)
            columns += cell_len(text)
    width, height = columns * WIDTH + 2 * MARGIN, (row + 1) * HEIGHT + 2 * MARGIN
    stroke = '<path fill="none" stroke-linecap="round" stroke="{}" stroke-width="{}" d="{}"/>'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}">',
            f'<rect width="{width}" height="{height}" rx="8" fill="{background}"/>',
            f'<g transform="translate({MARGIN} {MARGIN})" font-family="{FONTS}" font-size="15">',
            *(
                f'<path fill="{ink}" shape-rendering="crispEdges" d="{d}"/>'
                for (_, ink), d in sorted(picture.fills.items())
            ),
            *(stroke.format(ink, size, path) for (ink, size), path in picture.strokes.items()),
            *picture.texts,
            "</g></svg>\n",
        ]
    )
