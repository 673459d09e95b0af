"""The run's settings as they stand now, and a way to change one."""

from typing import Any

from textual.app import ComposeResult

from tui_trainer.dashboard.dialogs.base import Prompt
from tui_trainer.dashboard.lines import Line, Span, as_yaml, gap, tail
from tui_trainer.dashboard.views.base import View
from tui_trainer.dashboard.widgets.table import Column, Rows, Table
from tui_trainer.errors import Refusal
from tui_trainer.run.events import Launched


class ConfigView(View):
    def compose(self) -> ComposeResult:
        self.table = Table(self._rows, selects=True)
        yield self.table

    def _settings(self) -> list[tuple[str, Any]]:
        """What was changed live comes first."""
        query, live = self.query_text.lower(), self.session.status.settings
        settings = sorted(self.session.config.items(), key=lambda setting: setting[0] not in live)
        return [
            (key, value) for key, value in settings if not query or query in f"{key} {as_yaml(value)}".lower()
        ]

    def _rows(self, width: int) -> Rows:
        settings, launched = self._settings(), self.session.history.facts.latest(Launched)

        def row(index: int) -> list[Line]:
            key, value = settings[index]
            section, dot, rest = tail(key, min(width // 2, 40)).partition(".")
            name = [Span(section + dot, "accent"), Span(rest), gap(min(width // 2, 32) - len(key))]
            if key not in self.session.status.settings:
                return [name, [Span(as_yaml(value), "muted" if value in (None, [], {}) else "")]]
            was = as_yaml(launched.config.get(key)) if launched else "-"
            return [name, [Span(as_yaml(value), "bold warning"), Span(f"  set live, was {was}", "muted")]]

        caption = [Span(tail(f"{self.session.folder}/config.yaml", width // 2), "muted")]
        title = f"config, matching {self.query_text}" if self.query_text else "config"
        empty = "nothing matches" if self.query_text else "not read yet"
        return Rows(title, [Column(), Column(least=8)], len(settings), row, empty, caption)

    async def action_edit(self) -> None:
        if settings := self._settings():
            key, value = settings[min(self.table.cursor, len(settings) - 1)]
            text = "The run takes it between two steps, or says why it cannot."
            if typed := await Prompt(f"Set {key}", text, _require_text, as_yaml(value)).ask():
                self.session.send("set", f"{key}={typed}")


def _require_text(text: str) -> None:
    if not text:
        raise Refusal("type a value; null turns a setting off")
