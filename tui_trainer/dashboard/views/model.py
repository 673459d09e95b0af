"""The module tree with each layer's readings, the NaN diagnosis, and the pictures that the run logged."""

from functools import partial

from textual.app import ComposeResult
from textual.containers import Container

from tui_trainer.dashboard.actions import Action
from tui_trainer.dashboard.chart.curves import whole_range
from tui_trainer.dashboard.chart.draw import Chart, Curve
from tui_trainer.dashboard.data.history import LAYER_TRENDS
from tui_trainer.dashboard.lines import Line, Span, box, shares, tail, wrapped
from tui_trainer.dashboard.theme import CURVE_COLOURS
from tui_trainer.dashboard.views.base import View, set_height, show
from tui_trainer.dashboard.views.pictures import draw_confusion, draw_image
from tui_trainer.dashboard.widgets.chart import ChartPanel
from tui_trainer.dashboard.widgets.panel import Panel
from tui_trainer.dashboard.widgets.table import Column, Rows, Table
from tui_trainer.run.events import Confusion, Image, LayerReading, LayerStats, ModelSummary, ModuleInfo
from tui_trainer.run.text import plural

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


class ModelView(View):
    _page = 0  # 0 is the layers, with the first picture beside them if there is room; then each picture

    def compose(self) -> ComposeResult:
        self.table = Table(self._layers, id="layers")
        self._finding = Panel(self._draw_diagnosis)
        self._gallery = Panel(self._draw_gallery, id="gallery")
        self._trends = Container(*(ChartPanel(partial(self._trend, of)) for of in LAYER_TRENDS), id="trends")
        self._drawn: tuple[object, list[Line]] = (None, [])
        yield self._finding
        yield Container(self.table, self._gallery, id="parts")
        yield self._trends

    def hints(self) -> list[Action]:
        return super().hints() if self._pictures() else []

    def back(self) -> bool:
        page, self._page = self._page, 0
        return page > 0

    def _pictures(self) -> list[Confusion | Image]:
        return sorted(
            self.session.history.facts.pictures.values(), key=lambda p: (isinstance(p, Image), p.name)
        )

    def action_next_picture(self) -> None:
        self._page = (self._page + 1) % (len(self._pictures()) + 1)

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
        more = len(found.samples) - _SAMPLES_NAMED
        samples = ", ".join(map(str, found.samples[:_SAMPLES_NAMED])) + (
            f" and {more:,} more" if more > 0 else ""
        )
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

        def row(index: int) -> list[Line]:
            module = modules[index]
            cells = _module_cells(module, colours.get(module.name, ""))
            return cells + _reading_cells(readings.get(module.name)) if stats else cells

        columns = [Column("module", least=14), Column("kind", need=3, least=12), Column("params", True)]
        if stats:
            columns += [*_READINGS.values(), Column("zeros", True, 5), Column()]
        title = "layers"
        if modules:
            frozen = f", {modules[0].frozen:,} frozen" if modules[0].frozen else ""
            title = plural(modules[0].trainable + modules[0].frozen, "parameter") + frozen
        flagged = sum(layer.flag is not None for layer in readings.values())
        caption = [Span(f"{plural(flagged, 'layer')} flagged, ", "bold bad")] if flagged else []
        caption += [Span(f"read at step {stats.step:,}", "muted")] if stats else []
        return Rows(title, columns, len(modules), row, "the model is not built yet", caption, 2)

    def _draw_gallery(self, width: int, height: int) -> list[Line]:
        """The chosen picture; beside the layers, as many as there is room for."""
        pictures = self._pictures()
        shown = (
            pictures[self._page - 1 : self._page]
            if self._page
            else pictures[: max(height // _PICTURE_ROWS, 1)]
        )
        if self._drawn[0] != (key := ([picture.seq for picture in shown], len(pictures), width, height)):
            lines = []
            for picture, rows in zip(shown, shares(height, [1] * len(shown)) if shown else [], strict=True):
                foot = [Span(f"{pictures.index(picture) + 1} of {len(pictures)}", "muted", "v")]
                lines += self._framed(picture, width, rows, foot)
            self._drawn = (key, lines)
        return self._drawn[1]

    def _framed(self, picture: Confusion | Image, width: int, height: int, foot: Line) -> list[Line]:
        colour = not (self.app.no_color or self.app.has_class("-ascii"))
        if isinstance(picture, Image):
            title, body = picture.name, draw_image(picture, width - 4, height - 2, colour=colour)
        else:
            title = picture.name if "confusion" in picture.name else f"confusion: {picture.name}"
            body = draw_confusion(picture, width - 4, height - 2, colour=colour)
        return box(title, body, width, height, caption=[Span(f"step {picture.step:,}", "muted")], foot=foot)


def _module_cells(module: ModuleInfo, colour: str) -> list[Line]:
    depth = module.name.count(".") + bool(module.name)
    name = [
        Span("┊ " * min(depth, 8), "frame"),
        Span(module.name.rpartition(".")[2] or "model", colour or ("" if depth else "bold")),
    ]
    total = module.trainable + module.frozen
    count = [
        Span("frozen " if total and not module.trainable else "", "accent"),
        Span(f"{total:,}" if total else ""),
    ]
    return [name, [Span(module.kind, colour or "muted")], count]


def _reading_cells(reading: LayerReading | None) -> list[Line]:
    reading = reading or LayerReading("")
    role = "bad" if reading.flag else ""
    values = (getattr(reading, name) for name in _READINGS)
    return [
        *([Span("" if value is None else _short(value), role)] for value in values),
        [Span("" if reading.zero_share is None else f"{reading.zero_share:.0%}", role)],
        [Span(reading.flag or "", "bold bad")],
    ]


def _short(value: float) -> str:
    if value == 0 or 0.01 <= abs(value) < 1000:
        return f"{value:#.3g}".rstrip(".")
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")
