"""The module tree with each layer's readings, the NaN diagnosis, and the pictures that the run logged."""

import math
import zlib
from functools import partial

import numpy as np
from numpy.typing import NDArray
from textual.app import ComposeResult
from textual.containers import Container
from textual.dom import DOMNode

from tui_trainer.dashboard.chart.curves import whole_range
from tui_trainer.dashboard.chart.draw import Chart, Curve
from tui_trainer.dashboard.data.history import LAYER_TRENDS
from tui_trainer.dashboard.data.summary import SampleRound
from tui_trainer.dashboard.lines import Line, Span, box, centred, gap, muted, note, shares, tail, wrapped
from tui_trainer.dashboard.opening import go_back
from tui_trainer.dashboard.shortcuts import Shortcut
from tui_trainer.dashboard.theme import CURVE_COLOURS
from tui_trainer.dashboard.views.base import ChartPanel, Cursor, View, ink_of, set_height, show
from tui_trainer.dashboard.widgets import Column, Panel, Row, Rows, Table
from tui_trainer.run.events import Confusion, Image, LayerReading, LayerStats, ModelSummary, ModuleInfo
from tui_trainer.run.text import plural, some_of

_SIDE_BY_SIDE = 140
_SAMPLES_NAMED = 12
_PICTURE_ROWS = 16
_READINGS = {
    "weight_norm": Column("weights", True, 3),
    "grad_norm": Column("gradient", True, 1),
    "update_ratio": Column("update", True, 2),
    "activation_mean": Column("act mean", True, 6),
    "activation_std": Column("act std", True, 4),
}
_SHADES = " .:-=+*#%@"
_GREENS = (22, 28, 29)
_REDS = (52, 124, 160)


class ModelView(View):
    _page = 0  # 0 is the layers, with the first picture beside them if there is room; then each picture

    def compose(self) -> ComposeResult:
        self._finding = Panel(self._draw_diagnosis)
        self._gallery = Panel(self._draw_gallery, id="gallery")
        self._trends = Container(*(ChartPanel(partial(self._trend, of)) for of in LAYER_TRENDS), id="trends")
        self._cursor = Cursor()
        self._drawn: tuple[object, list[Line]] = (None, [])
        yield self._finding
        yield Container(Table(self._layers), self._gallery, id="parts")
        yield self._trends

    def scopes(self) -> dict[str, DOMNode]:
        return ({"picture": self} if self._rounds() else {}) | super().scopes()

    def hints(self) -> list[Shortcut]:
        return super().hints() if self._pictures() else []

    def back(self) -> bool:
        page, self._page, self._cursor.step = self._page, 0, None
        return page > 0

    def _pictures(self) -> list[Confusion | Image]:
        pictures = self.session.history.facts.pictures.values()
        return sorted(pictures, key=lambda picture: (isinstance(picture, Image), picture.name))

    def action_next_picture(self) -> None:
        self._page = (self._page + 1) % (len(self._pictures()) + 1)

    def _rounds(self) -> list[SampleRound]:
        """Of the image that has the whole view, if one has."""
        shown = self._pictures()[self._page - 1 : self._page] if self._page else []
        return self.session.history.images.get(shown[0].name, []) if shown else []

    def action_turn(self, offset: int) -> None:
        self._cursor.move(self._rounds(), offset)

    def action_newest(self) -> None:
        self._cursor.step = None

    async def action_restore(self) -> None:
        step = (rounds := self._rounds())[self._cursor.index(rounds)].step
        if saved := [one for one in self.session.history.facts.checkpoints if one <= step]:
            await go_back(self.app, self.session, max(saved))
        else:
            self.session.notices.refuse(
                f"no checkpoint up to step {step:,} is left; checkpoint.keep keeps more"
            )

    def prepare(self) -> None:
        self._page = min(self._page, len(self._pictures()))
        rows = min(len(self._diagnosis(self.size.width - 4)), max(self.size.height // 3, 2))
        rows = rows + 2 if rows and not self._page else 0
        set_height(self._finding, rows)
        show(self.table, not self._page)
        show(self._gallery, self._page > 0 or (bool(self._pictures()) and self.size.width >= _SIDE_BY_SIDE))
        set_height(self._trends, self._room_for_trends(self.size.height - rows))

    def _room_for_trends(self, height: int) -> int:
        """What the table leaves, or in a tall window a third in any case."""
        history = self.session.history
        summary = history.facts.latest(ModelSummary)
        if self._page or summary is None or not any(history.layers.values()):
            return 0
        needed = max(len(summary.modules) + 3, _PICTURE_ROWS if self._gallery.display else 0)
        spare = max(height - needed, height // 3 if height >= 33 else 0)
        return min(spare, height * 2 // 5 if self._gallery.display else height) if spare >= 8 else 0

    def _colours(self) -> dict[str, str]:
        """Of the layers that have a curve."""
        names = dict.fromkeys(name for layers in self.session.history.layers.values() for name in layers)
        return {name: f"curve{index % CURVE_COLOURS}" for index, name in enumerate(names)}

    def _trend(self, reading: str) -> Chart:
        layers, colours = self.session.history.layers[reading], self._colours()
        curves = [Curve(layers[name].buckets, colours[name], tail(name or "model", 14)) for name in layers]
        return Chart(LAYER_TRENDS[reading], curves, whole_range(self.session, "step"), log=True)

    def _diagnosis(self, width: int) -> list[Line]:
        if (found := self.session.status.diagnosis) is None:
            return []
        samples = some_of(found.samples, _SAMPLES_NAMED)
        details = [f"samples {samples}"] if samples and "sample" not in found.text else []
        if found.file and found.file not in found.text:
            details.append(f"batch saved as {found.file}")
        text = found.text.removeprefix(f"step {found.step}: ")  # the title has it
        return wrapped(text[:2000], width) + wrapped("; ".join(details), width, "muted")

    def _draw_diagnosis(self, width: int, height: int) -> list[Line]:
        found = self.session.status.diagnosis
        title = f"NaN diagnosis, step {found.step:,}" if found else ""
        return box(title, self._diagnosis(width - 4), width, height, role="bad")

    def _layers(self, width: int) -> Rows:
        facts = self.session.history.facts
        summary, stats = facts.latest(ModelSummary), facts.latest(LayerStats)
        modules = summary.modules if summary else []
        readings = {layer.name: layer for layer in stats.layers} if stats else {}
        colours = self._colours() if self._trends.display else {}

        def cells(module: ModuleInfo) -> Row:
            own = _module_cells(module, colours.get(module.name, ""))
            return [*own, *_reading_cells(readings.get(module.name, LayerReading("")))]

        columns = [Column("module", least=14), Column("kind", need=3, least=12), Column("params", True)]
        if stats:
            columns += [*_READINGS.values(), Column("zeros", True, 5), Column()]
        title = "layers"
        if modules:
            frozen = f", {modules[0].frozen:,} frozen" if modules[0].frozen else ""
            title = plural(modules[0].trainable + modules[0].frozen, "parameter") + frozen
        flagged = sum(layer.flag is not None for layer in readings.values())
        caption = [Span(f"{plural(flagged, 'layer')} flagged, ", "bold bad")] if flagged else []
        caption += [muted(f"read at step {stats.step:,}")] if stats else []
        empty = (
            "a script's layers are not watched"
            if self.session.status.watched
            else "the model is not built yet"
        )
        return Rows(title, columns, modules, cells, empty, caption, 2)

    def _draw_gallery(self, width: int, height: int) -> list[Line]:
        """The chosen picture; beside the layers, as many as there is room for."""
        pictures = self._pictures()
        shown = [pictures[self._page - 1]] if self._page else pictures[: max(height // _PICTURE_ROWS, 1)]
        rounds = self._rounds()
        wanted = rounds[self._cursor.index(rounds)] if rounds else None
        key = ([picture.seq for picture in shown], wanted, self._cursor.step, len(pictures), width, height)
        if self._drawn[0] != key:
            lines, colour = [], ink_of(self) == "colour"
            place = [muted(", "), *self._cursor.caption(rounds)] if len(rounds) > 1 else []
            for newest, rows in zip(shown, shares(height, [1] * len(shown)), strict=True):
                picture = (wanted and self.session.history.image(wanted)) or newest
                if isinstance(picture, Image):
                    title, body = picture.name, draw_image(picture, width - 4, rows - 2, colour=colour)
                else:
                    title = picture.name if "confusion" in picture.name else f"confusion: {picture.name}"
                    body = draw_confusion(picture, width - 4, rows - 2, colour=colour)
                foot = Span(f"{pictures.index(newest) + 1} of {len(pictures)}", "muted", "v")
                lines += box(title, body, width, rows, [muted(f"step {picture.step:,}"), *place], foot)
            self._drawn = (key, lines)
        return self._drawn[1]


def _module_cells(module: ModuleInfo, colour: str) -> Row:
    depth, total = module.name.count(".") + bool(module.name), module.trainable + module.frozen
    name = Span(module.name.rpartition(".")[2] or "model", colour or ("" if depth else "bold"))
    count = [Span("" if module.trainable else "frozen ", "accent"), Span(f"{total:,}")] if total else []
    return [[Span("┊ " * min(depth, 8), "frame"), name], Span(module.kind, colour or "muted"), count]


def _reading_cells(reading: LayerReading) -> Row:
    texts = [_short(getattr(reading, name)) for name in _READINGS]
    texts.append("" if reading.zero_share is None else f"{reading.zero_share:.0%}")
    role = "bad" if reading.flag else ""
    return [*(Span(text, role) for text in texts), Span(reading.flag or "", "bold bad")]


def _short(value: float | None) -> str:
    if value is None:
        return ""
    if value == 0 or 0.01 <= abs(value) < 1000:
        return f"{value:#.3g}".rstrip(".")
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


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
    roomy = max(max(digits, margin - 1) + 2, (height - 2) // len(table) * 2 + 1)
    cell = min(roomy, (width - margin) // len(table))
    tall = max(min((height - 2) // len(table), cell // 2), 1)  # rows to a class
    shares = table / np.maximum(table.sum(axis=1, keepdims=True), 1)
    every = math.ceil(margin / max(cell, 1))
    labels = "".join(f"{start} ".rjust(cell).ljust(cell * every) for start in starts[::every])
    lines = [[gap(margin), muted(labels[: cell * len(table)])]]
    for row, start in enumerate(starts):
        cells = [
            _cell(int(table[row, column]), shares[row, column], row == column, cell, cell > digits, colour)
            for column in range(len(table))
        ]
        block = [[gap(margin), *(Span(" " * cell, span.role) for span in cells)]] * tall
        block[(tall - 1) // 2] = [muted(f"{start} ".rjust(margin)), *cells]
        lines += block
    grouping = f"; {pooled} classes a cell" if pooled > 1 else ""
    caption = muted(f"true ↓  predicted →  {counts.trace() / max(counts.sum(), 1):.1%} right{grouping}")
    return centred([*lines, [caption]], width, height)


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
            lines.append([Span("▀", f"#{bytes(top).hex()} on #{bytes(low).hex()}") for top, low in pairs])
        else:
            levels = (upper.mean(axis=1) + lower.mean(axis=1)) / 512 * len(_SHADES)
            lines.append([Span("".join(_SHADES[int(level)] for level in levels))])
    return centred(lines, width, height)
