"""How a config differs from the live run's, and what can be done about it. Loads the config reader."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from textual import events
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container

from tui_trainer.config import Change, Reach, diff, load_config, reach
from tui_trainer.dashboard.actions import bindings
from tui_trainer.dashboard.lines import Line, Span
from tui_trainer.dashboard.screens.dialogs import Dialog, choices_line
from tui_trainer.dashboard.values import as_yaml
from tui_trainer.dashboard.widgets.table import Column, ListKeys, Rows, Table


class Edit(NamedTuple):
    live: list[Change]
    others: list[Change]

    @property
    def assignments(self) -> list[str]:
        return [f"{change.key}={as_yaml(change.new)}" for change in self.live]


def compare(current: Mapping[str, Any], path: Path) -> Edit:
    """Raises `ConfigError`."""
    wanted = load_config([path]).flat
    changes = diff(current, wanted)
    # An argument that the file leaves out has its component's default, which we cannot know.
    live = [change for change in changes if reach(change) is Reach.LIVE and change.key in wanted]
    return Edit(live, [change for change in changes if change not in live])


class Differences(ListKeys, Dialog[str]):
    """Answers `a` to apply the live changes, and `n` for a new run."""

    BINDINGS: ClassVar[list[BindingType]] = [*bindings("list")]

    def __init__(self, path: Path, edit: Edit, *, steers: bool, quits: bool) -> None:
        super().__init__()
        self._path, self._edit = path, edit
        self._choices = {"a": f"apply {len(edit.live)} live"} if edit.live and steers else {}
        self._choices["n"] = "save, then new run" if quits else "new run"
        self.table = Table(self._rows, framed=False)

    def compose(self) -> ComposeResult:
        with Container(classes="dialog list"):
            yield self.table

    def _rows(self, width: int) -> Rows:
        changes = self._edit.live + self._edit.others

        def row(index: int) -> list[Line]:
            change = changes[index]
            when = Span("live", "good") if index < len(self._edit.live) else Span("new run", "warning")
            return [
                [Span(change.key)],
                [Span(as_yaml(change.old), "muted")],
                [Span(as_yaml(change.new), "bold")],
                [when],
            ]

        columns = [
            Column("key", least=12),
            Column("this run", least=8),
            Column("file", least=8),
            Column("takes"),
        ]
        keys = choices_line(self._choices | ({"escape": "cancel"} if width >= 64 else {}))
        return Rows(f"{self._path.name} differs from this run", columns, len(changes), row, caption=keys)

    def on_key(self, event: events.Key) -> None:
        if event.key in self._choices:
            event.stop()
            self.close(event.key)
