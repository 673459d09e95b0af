"""The area inside a chart's axes: layers of braille dots and symbols, each in one colour."""

import numpy as np
from numpy.typing import NDArray

from tui_trainer.dashboard.data.series import Floats
from tui_trainer.dashboard.lines import Line, Span

DOTS_ACROSS, DOTS_DOWN = 2, 4  # in a cell

_BLANK = 0x2800  # the braille cell without dots; each dot is a bit on top of it
_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]], np.uint32).reshape(1, DOTS_DOWN, 1, DOTS_ACROSS)
_SPACE = ord(" ")
_TURN = 2  # cells


def trace(x: Floats, y: Floats, width: int, height: int) -> NDArray[np.bool_]:
    """The dots of a line through these points, with the top row first. Takes any floats."""
    dots, finite = np.zeros((height, width), bool), np.isfinite(x) & np.isfinite(y)
    if dots.size and finite.any():
        points = np.array([x[finite].clip(0, width - 1), y[finite].clip(0, height - 1)]).round()
        way = np.append(0, np.abs(np.diff(points)).max(axis=0).cumsum())  # in dots, up to each point
        across, up = (np.interp(np.arange(way[-1] + 1), way, along).round().astype(int) for along in points)
        dots[height - 1 - up, across] = True
    return dots


class Canvas:
    """Positions are in dots, from the bottom left."""

    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        self.top = height * DOTS_DOWN - 1
        self._symbols = np.full((height, width), _SPACE, np.uint32)
        self._colours = np.zeros((height, width), np.intp)
        self._has_line = np.zeros((height, width), bool)
        self._roles: list[str] = []

    def line(self, x: Floats, y: Floats, role: str, marker: str = "") -> None:
        dots = trace(x, y, self.width * DOTS_ACROSS, self.height * DOTS_DOWN)
        self._paint(self._braille(dots), role, marker, shares=True)

    def set_back(self) -> None:
        """Later lines hide those so far, and share no cell with them."""
        self._has_line[:] = False

    def band(self, x: Floats, low: Floats, high: Floats, role: str, marker: str = "") -> None:
        """Fill between the extremes of each column, joined to its neighbour's so that it has no gaps."""
        columns = np.arange(self.width * DOTS_ACROSS)
        low = np.interp(columns, x, low, np.nan, np.nan).round()
        high = np.interp(columns, x, high, np.nan, np.nan).round()
        low[1:], high[1:] = np.fmin(low[1:], high[:-1] + 1), np.fmax(high[1:], low[:-1] - 1)
        self.fill(np.where(columns <= x[-1], low, np.nan), high, role, marker)

    def fill(self, low: Floats | int, high: Floats, role: str, marker: str = "") -> None:
        """Takes a height for each column of dots, or NaN."""
        rows = np.arange(self.top, -1, -1)[:, None]
        self._paint(self._braille((rows >= low) & (rows <= high)), role, marker)

    def _braille(self, dots: NDArray[np.bool_]) -> NDArray[np.uint32]:
        bits = dots.reshape(self.height, DOTS_DOWN, self.width, DOTS_ACROSS) * _BITS
        return np.asarray(bits.sum(axis=(1, 3)), np.uint32)

    def rows_of(self, y: Floats | int) -> NDArray[np.intp]:
        return np.asarray((self.top - np.round(y)) // DOTS_DOWN, np.intp)

    def symbols(self, x: Floats, y: Floats | int, symbol: str, role: str) -> None:
        if len(x):
            cells = np.zeros((self.height, self.width), np.uint32)
            cells[self.rows_of(y), x.astype(int) // DOTS_ACROSS] = 1
            self._paint(cells, role, symbol)

    def rule(self, column: int, role: str) -> None:
        """A vertical line behind what is drawn."""
        cells = np.zeros((self.height, self.width), np.uint32)
        cells[:, column] = self._symbols[:, column] == _SPACE
        self._paint(cells, role, "│")

    def _paint(self, cells: NDArray[np.uint32], role: str, marker: str, *, shares: bool = False) -> None:
        """A cell has one colour. Lines that share cells keep all their dots, and take turns with it."""
        inked = cells > 0
        shared = inked & self._has_line & (shares and not marker)
        cells = cells | np.where(shared, self._symbols & 0xFF, 0)
        self._symbols[inked] = ord(marker) if marker else cells[inked] + _BLANK
        self._has_line[inked] = shares and not marker
        self._colours[inked & ~(shared & (np.arange(self.width) // _TURN % 2 == 1))] = len(self._roles)
        self._roles.append(role)

    def rows(self) -> list[Line]:
        text = self._symbols.tobytes().decode("utf-32-le")
        roles = self._roles or [""]
        lines = []
        for row, colours in enumerate(self._colours.tolist()):
            symbols = text[row * self.width : (row + 1) * self.width]
            line, start, colour = [], 0, colours[-len(symbols.lstrip())]
            for column, symbol in enumerate(symbols):
                if symbol != " " and colours[column] != colour:
                    line.append(Span(symbols[start:column], roles[colour]))
                    start, colour = column, colours[column]
            lines.append([*line, Span(symbols[start:], roles[colour])])
        return lines
