"""The area inside a chart's axes: layers of braille dots and symbols, each in one colour."""

import numpy as np

from tui_trainer.dashboard.chart import plot
from tui_trainer.dashboard.chart.plot import BLANK, DOTS_ACROSS, DOTS_DOWN, Cells
from tui_trainer.dashboard.data.series import Floats
from tui_trainer.dashboard.lines import Line, Span

_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]], np.uint32).reshape(1, DOTS_DOWN, 1, DOTS_ACROSS)
_SPACE = ord(" ")


class Canvas:
    """Positions are in dots, from the bottom left."""

    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        self.top = height * DOTS_DOWN - 1
        self._symbols = np.full((height, width), _SPACE, np.uint32)
        self._colours = np.zeros((height, width), np.intp)
        self._roles: list[str] = []

    def line(self, x: Floats, y: Floats, role: str, marker: str = "") -> None:
        self._paint(plot.trace(x, y, self.width, self.height), role, marker)

    def band(self, x: Floats, low: Floats, high: Floats, role: str, marker: str = "") -> None:
        """Fill between the extremes of each column, joined to its neighbour's so that it has no gaps."""
        columns = np.arange(self.width * DOTS_ACROSS)
        low = np.interp(columns, x, low, np.nan, np.nan).round()
        high = np.interp(columns, x, high, np.nan, np.nan).round()
        low[1:], high[1:] = np.fmin(low[1:], high[:-1] + 1), np.fmax(high[1:], low[:-1] - 1)
        rows = np.arange(self.top, -1, -1)[:, None]
        dots = (rows >= low) & (rows <= high) & (columns <= x[-1])
        cells = dots.reshape(self.height, DOTS_DOWN, self.width, DOTS_ACROSS) * _BITS
        self._paint(cells.sum(axis=(1, 3), dtype=np.uint32), role, marker)

    def symbols(self, x: Floats, y: Floats | int, symbol: str, role: str) -> None:
        if len(x):
            cells = np.zeros((self.height, self.width), np.uint32)
            cells[(self.top - np.round(y).astype(int)) // DOTS_DOWN, x.astype(int) // DOTS_ACROSS] = 1
            self._paint(cells, role, symbol)

    def rule(self, column: int, role: str) -> None:
        """A vertical line behind what is drawn."""
        cells = np.zeros((self.height, self.width), np.uint32)
        cells[:, column] = self._symbols[:, column] == _SPACE
        self._paint(cells, role, "│")

    def _paint(self, cells: Cells, role: str, marker: str) -> None:
        inked = cells > 0
        if not marker and role in self._roles[-1:]:  # dots of one colour share a cell
            own = (self._colours == len(self._roles) - 1) & (self._symbols >= BLANK)
            cells = cells | np.where(own, self._symbols & 0xFF, 0)
        else:
            self._roles.append(role)
        self._symbols[inked] = ord(marker) if marker else cells[inked] + BLANK
        self._colours[inked] = len(self._roles) - 1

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
