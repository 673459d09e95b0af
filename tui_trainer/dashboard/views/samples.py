"""Generated text: the samples of one step, and keys that go through the steps."""

from bisect import bisect_right

from textual.app import ComposeResult

from tui_trainer.dashboard.lines import Line, Span, folded, key_hint, muted
from tui_trainer.dashboard.views.base import View
from tui_trainer.dashboard.widgets import Column, Rows, Table
from tui_trainer.run.events import Sample

_EMPTY = "no generated text yet: the callback Generate logs it, or your own call of run.log_sample"


class SamplesView(View):
    _step: int | None = None  # None follows the newest

    def compose(self) -> ComposeResult:
        self._shown: tuple[object, list[Line]] = (None, [])
        yield Table(self._rows)

    @property
    def _index(self) -> int:
        rounds = self.session.history.rounds
        if self._step is None:
            return len(rounds) - 1
        return max(bisect_right(rounds, self._step, key=lambda one: one.step) - 1, 0)

    def action_turn(self, offset: int) -> None:
        rounds, index = self.session.history.rounds, max(self._index + offset, 0)
        self._step = rounds[index].step if index < len(rounds) - 1 else None

    def action_newest(self) -> None:
        self._step = None

    def _rows(self, width: int) -> Rows:
        history, query = self.session.history, self.query_text.lower()
        if not history.rounds:
            return Rows(
                "samples",
                [],
                [],
                empty="what a script prints is in the log" if self.session.status.watched else _EMPTY,
            )
        wanted = history.rounds[self._index]
        if self._shown[0] != (key := (history, history.line, wanted, width, query)):
            found = (sample for sample in history.samples(wanted) if query in sample.name.lower())
            self._shown = key, [line for sample in found for line in _lines(sample, width)][:-1]
        place = muted(f"{self._index + 1:,} of {len(history.rounds):,}")
        caption = [place] if self._step is None else [place, muted(", "), *key_hint("0", "follows again")]
        title = f"samples at step {wanted.step:,}" + (f" matching {self.query_text}" if query else "")
        return Rows(title, [Column()], self._shown[1], lambda line: [line], "no name matches", caption)


def _lines(sample: Sample, width: int) -> list[Line]:
    lines, given = [[Span(sample.name, "bold accent")]], sample.given
    for text in sample.text.split("\n"):
        lines += folded([muted(text[:given]), Span(text[given:])], width)
        given = max(given - len(text) - 1, 0)
    return [*lines, []]
