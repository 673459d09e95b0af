"""Help and the command palette, both read from the table of actions."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container

from tui_trainer.dashboard.actions import Action, actions_in, bindings
from tui_trainer.dashboard.lines import Line, Span
from tui_trainer.dashboard.screens.dialogs import Dialog, Item, Picker, choices_line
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
        self.table = Table(self._rows, framed=False)

    def compose(self) -> ComposeResult:
        with Container(classes="dialog list tall"):
            yield self.table

    def _rows(self, width: int) -> Rows:
        columns, keys = (
            [Column(right=True), Column(least=10)],
            choices_line({"down": "more", "ctrl+p": "pick one", "escape": "close"}),
        )
        return Rows("Keys", columns, len(self._entries), self._entries.__getitem__, caption=keys)


def sections_of(screen: object) -> Sections:
    """What works on a screen, by heading. Nothing, for a dialog."""
    own: Sections = getattr(screen, "sections", dict)()
    return own and own | {"Everywhere": actions_in("screen", "app")}


def palette(sections: Sections) -> Picker[Action]:
    items = [
        Item(action, [[Span(action.key_name, "bold accent")], [Span(action.help)]])
        for actions in sections.values()
        for action in actions
        if action.scope != "list" and action.call != "palette"
    ]
    return Picker("Commands", [Column(right=True), Column(least=10)], lambda: items)
