"""The run's settings as they stand now, and a way to change one."""

from textual.app import ComposeResult

from tui_trainer.dashboard.dialogs import Prompt
from tui_trainer.dashboard.lines import Span, as_yaml, gap, muted, tail
from tui_trainer.dashboard.views.base import View
from tui_trainer.dashboard.widgets import Column, Row, Rows, Table
from tui_trainer.errors import Refusal
from tui_trainer.run.events import Launched


class ConfigView(View):
    def compose(self) -> ComposeResult:
        yield Table(self._rows, selects=True)

    def _rows(self, width: int) -> Rows:
        """What was changed live comes first."""
        config, live = self.session.config, self.session.status.settings
        launched, query = self.session.history.facts.latest(Launched), self.query_text.lower()
        keys = [key for key in config if not query or query in f"{key} {as_yaml(config[key])}".lower()]
        keys.sort(key=lambda key: key not in live)

        def cells(key: str) -> Row:
            section, dot, rest = tail(key, min(width // 2, 40)).partition(".")
            name = [Span(section + dot, "accent"), Span(rest), gap(min(width // 2, 32) - len(key))]
            if key not in live:
                return [name, Span(as_yaml(config[key]), "muted" if config[key] in (None, [], {}) else "")]
            was = as_yaml(launched.config.get(key)) if launched else "-"
            return [name, [Span(as_yaml(config[key]), "bold warning"), muted(f"  set live, was {was}")]]

        file = "" if self.session.status.watched else f"{self.session.folder}/config.yaml"
        caption = muted(tail(file, width // 2))
        title = f"config, matching {self.query_text}" if self.query_text else "config"
        empty = "nothing matches" if self.query_text else "not read yet"
        return Rows(title, [Column(), Column(least=8)], keys, cells, empty, caption)

    async def action_edit(self) -> None:
        if key := self.table.selected:
            text, now = "The run takes it between two steps, or says why it cannot.", self.session.config[key]
            if typed := await Prompt(f"Set {key}", text, _require_text, as_yaml(now)).ask():
                self.session.send("set", f"{key}={typed}")


def _require_text(text: str) -> None:
    if not text:
        raise Refusal("type a value; null turns a setting off")
