"""Generated text: the samples of one step, and keys that go through the steps."""

from textual.app import ComposeResult

from tui_trainer.dashboard.lines import Line, Span, folded, muted
from tui_trainer.dashboard.views.base import Cursor, View
from tui_trainer.dashboard.widgets import Column, Rows, Table
from tui_trainer.run.events import Sample

_EMPTY = "no generated text yet: the callback Generate logs it, or your own call of run.log_sample"


class SamplesView(View):
    def compose(self) -> ComposeResult:
        self._cursor = Cursor()
        self._shown: tuple[object, list[Line]] = (None, [])
        yield Table(self._rows)

    def action_turn(self, offset: int) -> None:
        self._cursor.move(self.session.history.rounds, offset)

    def action_newest(self) -> None:
        self._cursor.step = None

    def _rows(self, width: int) -> Rows:
        history, query = self.session.history, self.query_text.lower()
        if not history.rounds:
            return Rows(
                "samples",
                [],
                [],
                empty="what a script prints is in the log" if self.session.status.watched else _EMPTY,
            )
        wanted = history.rounds[self._cursor.index(history.rounds)]
        if self._shown[0] != (key := (history, history.line, wanted, width, query)):
            found = (sample for sample in history.samples(wanted) if query in sample.name.lower())
            self._shown = key, [line for sample in found for line in _lines(sample, width)][:-1]
        caption = self._cursor.caption(history.rounds)
        title = f"samples at step {wanted.step:,}" + (f" matching {self.query_text}" if query else "")
        return Rows(title, [Column()], self._shown[1], lambda line: [line], "no name matches", caption)


def _lines(sample: Sample, width: int) -> list[Line]:
    lines, given = [[Span(sample.name, "bold accent")]], sample.given
    for text in sample.text.split("\n"):
        lines += folded([muted(text[:given]), Span(text[given:])], width)
        given = max(given - len(text) - 1, 0)
    return [*lines, []]
