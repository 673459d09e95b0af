"""The one gate to plotext. A NaN or a point far outside the limits would abort the whole process."""

import threading
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tui_trainer.dashboard.data.series import Floats

BLANK = 0x2800  # the braille cell without dots; each dot is a bit on top of it
DOTS_ACROSS, DOTS_DOWN = 2, 4

Cells = NDArray[np.uint32]

loaded = threading.Event()


def load() -> Any:
    """Takes half a second the first time, so the dashboard calls it from a thread."""
    plotext = import_module("plotext")
    plotext.terminal.limit(False, False)
    loaded.set()
    return plotext.figure


def trace(x: Floats, y: Floats, width: int, height: int) -> Cells:
    """The braille dots of a line through points given in dots from the bottom left. Takes any floats."""
    finite = np.isfinite(x) & np.isfinite(y)
    if width < 1 or height < 1 or not finite.any():
        return np.zeros((max(height, 0), max(width, 0)), np.uint32)
    across = x[finite].clip(0, width * DOTS_ACROSS - 1).round()
    up = y[finite].clip(0, height * DOTS_DOWN - 1).round()
    # plotext's time goes by the point, and those inside a level stretch add nothing.
    needed = np.ones(len(up), bool)
    needed[1:-1] = (up[1:-1] != up[:-2]) | (up[1:-1] != up[2:])
    return _trace(tuple(across[needed].tolist()), tuple(up[needed].tolist()), width, height)


@lru_cache(maxsize=128)
def _trace(across: tuple[float, ...], up: tuple[float, ...], width: int, height: int) -> Cells:
    figure = _figure(width, height)
    figure.clear.data()
    signal = figure.signal([dot + 0.5 for dot in across], [dot + 0.5 for dot in up], marker="braille")
    figure.draw(signal.lines())
    rows = figure.build().string(colorless=True).split("\n")
    text = "".join(row.ljust(width) for row in rows[:height]).replace(" ", chr(BLANK))
    return (np.frombuffer(text.encode("utf-32-le"), np.uint32) - BLANK).reshape(height, width)


@lru_cache(maxsize=1)
def _figure(width: int, height: int) -> Any:
    """A bare canvas whose units are dots. We draw the axes ourselves, to give them round labels."""
    figure = load()
    figure.plot_size(width, height)
    figure.axes(False)
    for axis, dots in (("x", width * DOTS_ACROSS), ("y", height * DOTS_DOWN)):
        figure.ruler(axis).frequency(0).lim(0, dots).alignment(lim="edge")
    return figure
