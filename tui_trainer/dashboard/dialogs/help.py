"""Help and the command palette, both read from the table of actions."""

from tui_trainer.dashboard.actions import Action, actions_in
from tui_trainer.dashboard.dialogs.base import Item, Listing, Picker, choices_line
from tui_trainer.dashboard.keyboard import Page
from tui_trainer.dashboard.lines import Line, Span
from tui_trainer.dashboard.widgets.table import Column, Rows

_COLUMNS = (Column(right=True), Column(least=10))


async def show_help(page: Page) -> None:
    """It leads on to the palette, by which a mouse reaches every action."""
    entries: list[list[Line]] = []
    for title, actions in _sections(page).items():
        entries += [[[], []], [[], [Span(title, "bold")]], *map(_cells, actions)]
    keys = choices_line({"down": "more", "ctrl+p": "pick one", "escape": "close"})
    rows = Rows.of("Keys", _COLUMNS, entries[1:], caption=keys)
    if await Listing(lambda _: rows, ("ctrl+p", "question_mark", "q"), "tall").ask() == "ctrl+p":
        await show_palette(page)


async def show_palette(page: Page) -> None:
    offered = (action for actions in _sections(page).values() for action in actions)
    items = [Item(one, _cells(one)) for one in offered if one.scope != "list" and one.call != "palette"]
    if action := await Picker("Commands", _COLUMNS, lambda: items).ask():
        await page.carry_out(action)


def _sections(page: Page) -> dict[str, list[Action]]:
    return page.sections() | {"Everywhere": actions_in("screen", "app")}


def _cells(action: Action) -> list[Line]:
    return [[Span(action.key_name, "bold accent")], [Span(action.help)]]
