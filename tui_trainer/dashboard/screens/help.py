"""Help and the command palette, both read from the table of actions."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.command import DiscoveryHit, Hit, Hits, Provider
from textual.containers import Container
from textual.content import Content

from tui_trainer.dashboard.actions import Action, actions_in, bindings
from tui_trainer.dashboard.lines import Line, Span
from tui_trainer.dashboard.screens.dialogs import Dialog
from tui_trainer.dashboard.widgets.table import Column, ListKeys, Rows, Table

Sections = dict[str, list[Action]]


class Help(ListKeys, Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [*bindings("list"), ("question_mark,q", "cancel", "Close")]

    def __init__(self, sections: Sections) -> None:
        super().__init__()
        self._entries: list[list[Line]] = []
        for title, actions in sections.items():
            if actions:
                self._entries += [[[], []], [[], [Span(title, "bold")]]]
                self._entries += [[[Span(a.key_name, "bold accent")], [Span(a.help)]] for a in actions]
        del self._entries[0]
        self.table = Table(self._rows)

    def compose(self) -> ComposeResult:
        with Container(classes="dialog list tall"):
            yield self.table

    def _rows(self, width: int) -> Rows:
        columns = [Column(right=True), Column(least=10)]
        caption = [
            Span("↑↓", "bold accent"),
            Span(" scroll  ", "muted"),
            Span("esc", "bold accent", "escape"),
        ]
        caption.append(Span(" close", "muted", "escape"))
        return Rows("keys", columns, len(self._entries), self._entries.__getitem__, caption=caption)


def sections_of(screen: object) -> Sections:
    """What works on a screen, by heading."""
    own: Sections = getattr(screen, "sections", dict)()
    return own | {"Everywhere": actions_in("screen", "app") if own else []}


class ActionProvider(Provider):
    def _entries(self) -> list[Action]:
        hidden = {*actions_in("list"), *(action for action in actions_in("app") if action.call != "leave")}
        return [
            action for part in sections_of(self.screen).values() for action in part if action not in hidden
        ]

    async def discover(self) -> Hits:
        for action in self._entries():
            yield DiscoveryHit(_with_key(Content(action.help), action), self._press(action), action.help)

    async def search(self, query: str) -> Hits:
        matcher = self.matcher(query)
        for action in self._entries():
            if score := matcher.match(action.help):
                shown = _with_key(matcher.highlight(action.help), action)
                yield Hit(score, shown, self._press(action), action.help)

    def _press(self, action: Action) -> partial[None]:
        return partial(self.app.simulate_key, action.key)


def _with_key(text: Content, action: Action) -> Content:
    return Content.assemble((f"{action.key_name:>9}  ", "bold $primary"), text)
