"""What the start screen and a run's screen share: the help, the palette, and the switch of the theme."""

from tui_trainer.dashboard.dialogs import Dialog, Picker, choices_line
from tui_trainer.dashboard.keyboard import Page
from tui_trainer.dashboard.lines import Span
from tui_trainer.dashboard.session import Notices
from tui_trainer.dashboard.shortcuts import Shortcut, key_name, neighbour, shortcuts_in
from tui_trainer.dashboard.theme import THEME_NAMES
from tui_trainer.dashboard.widgets import Column, Row, Rows, Table

_COLUMNS = (Column(right=True), Column(least=10))


class HomeScreen(Page):
    """The screen under all dialogs."""

    notices: Notices

    async def start(self) -> None:
        """Once it is on show, and before it gets a key."""

    def sections(self) -> dict[str, list[Shortcut]]:
        """What the help and the palette list, by heading."""
        return {"Everywhere": shortcuts_in("screen", "app")}

    async def action_help(self) -> None:
        """It leads on to the palette, by which a mouse reaches every action."""
        entries: list[Row] = []
        for title, shortcuts in self.sections().items():
            entries += [["", ""], ["", Span(title, "bold")], *map(_cells, shortcuts)]
        keys = choices_line({"down": "more", "ctrl+p": "pick one", "escape": "close"})
        table = Table(lambda _: Rows("Keys", _COLUMNS, entries[1:], caption=keys), framed=False)
        answers = {"ctrl+p": True, "question_mark": False, "q": False}
        if await Dialog(table, answers=answers, classes="list tall").ask():
            await self.action_palette()

    async def action_palette(self) -> None:
        offered = (row for shortcuts in self.sections().values() for row in shortcuts)
        choices = {row: _cells(row) for row in offered if row.scope != "list" and row.call != "palette"}
        if shortcut := await Picker("Commands", _COLUMNS, choices).ask():
            await self.carry_out(shortcut)

    def action_next_theme(self) -> None:
        if not self.app.no_color:
            self.app.theme_name = neighbour(THEME_NAMES, self.app.theme_name)
            self.refresh()
        self.notices.tell("NO_COLOR is set" if self.app.no_color else f"theme: {self.app.theme_name}")


def _cells(shortcut: Shortcut) -> Row:
    return [Span(key_name(shortcut.key), "bold accent"), shortcut.help]
