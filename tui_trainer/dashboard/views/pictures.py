"""Confusion matrices and logged images, drawn in cells."""

import math
import zlib

import numpy as np
from numpy.typing import NDArray

from tui_trainer.dashboard.lines import Line, Span, gap, in_the_middle, note
from tui_trainer.run.events import Confusion, Image

_SHADES = " .:-=+*#%@"
_GREENS = (22, 28, 29)
_REDS = (52, 124, 160)


def draw_confusion(confusion: Confusion, width: int, height: int, *, colour: bool) -> list[Line]:
    """Counts where they fit, else shades. Classes are pooled when there are more of them than cells."""
    size = len(confusion.counts)
    if not size or any(len(row) != size for row in confusion.counts):
        return note("no counts", width, height)
    counts = np.array(confusion.counts)
    margin = len(str(size - 1)) + 1
    rows = height - 1 if size == height - 1 else height - 2  # the caption gives way to the last class
    pooled = math.ceil(size / max(min(rows, (width - margin) // 2), 1))
    starts = np.arange(0, size, pooled)
    table = np.add.reduceat(np.add.reduceat(counts, starts), starts, axis=1)
    digits = len(str(table.max()))
    cell = min(
        (width - margin) // len(table), max(max(digits, margin - 1) + 2, (height - 2) // len(table) * 2 + 1)
    )
    tall = max(min((height - 2) // len(table), cell // 2), 1)  # rows to a class
    shares = table / np.maximum(table.sum(axis=1, keepdims=True), 1)
    every = math.ceil(margin / max(cell, 1))
    labels = "".join(f"{start} ".rjust(cell).ljust(cell * every) for start in starts[::every])
    lines = [[gap(margin), Span(labels[: cell * len(table)], "muted")]]
    for row, start in enumerate(starts):
        cells = [
            _cell(int(table[row, column]), shares[row, column], row == column, cell, cell > digits, colour)
            for column in range(len(table))
        ]
        block = [[gap(margin), *(Span(" " * cell, span.role) for span in cells)]] * tall
        block[(tall - 1) // 2] = [Span(f"{start} ".rjust(margin), "muted"), *cells]
        lines += block
    grouping = f"; {pooled} classes a cell" if pooled > 1 else ""
    lines.append(
        [Span(f"true ↓  predicted →  {counts.trace() / max(counts.sum(), 1):.1%} right{grouping}", "muted")]
    )
    return in_the_middle(lines, width, height)


def _cell(count: int, share: float, right: bool, width: int, numbered: bool, colour: bool) -> Span:
    if not count:
        return Span("· ".rjust(width), "frame")
    strength = share if right else math.sqrt(share)  # mistakes are rare, and are what one looks for
    shade = _SHADES[1 + min(int(strength * 9), 8)] * width
    text = f"{count} ".rjust(width) if numbered else " " * width if colour else shade
    if not colour:
        return Span(text, "bold" if right else "")
    paper = (_GREENS if right else _REDS)[min(int(strength * 3), 2)]
    return Span(text, f"color(231) on color({paper})")


def _resized(pixels: NDArray[np.uint8], count: int, zoom: float) -> NDArray[np.uint8]:
    """Along the first axis. Shrinking averages, since skipping pixels makes stripes of fine patterns."""
    starts = (np.arange(count) / zoom).astype(int).clip(0, len(pixels) - 1)
    sizes = np.diff(starts, append=len(pixels)).clip(1)
    means: NDArray[np.float64] = np.add.reduceat(pixels, starts, dtype=float) / sizes[:, None, None]
    return means.round().astype(np.uint8)


def draw_image(image: Image, width: int, height: int, *, colour: bool) -> list[Line]:
    """Two pixels to a cell, one above the other; without colour, a character for their brightness."""
    if width < 1 or height < 1:
        return []
    try:
        data = zlib.decompressobj().decompress(image.preview, image.width * image.height * 3)
        pixels = np.frombuffer(data, np.uint8).reshape(image.height, image.width, 3)
        zoom = min(width / image.width, 2 * height / image.height)
    except (zlib.error, ValueError, ZeroDivisionError):
        return note("the preview is damaged", width, height)
    zoom = math.floor(zoom) if zoom >= 1 else zoom  # whole factors keep pixels square
    scaled = _resized(pixels, 2 * max(math.ceil(image.height * zoom / 2), 1), zoom)
    scaled = _resized(scaled.swapaxes(0, 1), max(int(image.width * zoom), 1), zoom).swapaxes(0, 1)
    lines = []
    for upper, lower in zip(scaled[::2], scaled[1::2], strict=True):
        if colour:
            pairs = zip(upper.tolist(), lower.tolist(), strict=True)
            lines.append(
                [Span("▀", f"#{bytes(top).hex()} on #{bytes(bottom).hex()}") for top, bottom in pairs]
            )
        else:
            levels = (upper.mean(axis=1) + lower.mean(axis=1)) / 512 * len(_SHADES)
            lines.append([Span("".join(_SHADES[int(level)] for level in levels))])
    return in_the_middle(lines, width, height)
