"""How a config differs from the live run's, and what can be done about it. Loads the config reader."""

import asyncio
from pathlib import Path

from tui_trainer.config import Change, Reach, diff, load_config, reach
from tui_trainer.dashboard.catalog import shown
from tui_trainer.dashboard.dialogs.base import Listing, choices_line
from tui_trainer.dashboard.lines import Line, Span, as_yaml
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.widgets.table import Column, Rows

_COLUMNS = (Column("key", least=12), Column("this run", least=8), Column("file", least=8), Column("takes"))


async def offer_changes(session: Session, path: Path) -> bool:
    """Applies those that can be made live, if asked to. True for a new run. Raises `ConfigError`."""
    wanted = (await asyncio.to_thread(load_config, [path])).flat
    if not (changes := diff(session.config, wanted)):
        session.notices.tell(f"{shown(path)} does not differ from this run")
        return False
    session.notices.tell("")
    # An argument that the file leaves out has its component's default, which we cannot know.
    live = [change for change in changes if reach(change) is Reach.LIVE and change.key in wanted]
    entries = [_cells(change, Span("live", "good")) for change in live]
    entries += [_cells(change, Span("new run", "warning")) for change in changes if change not in live]
    choices = {"a": f"apply {len(live)} live"} if live and not session.refusal("set") else {}
    choices["n"] = "save, then new run" if session.trains_here else "new run"

    def rows(width: int) -> Rows:
        keys = choices_line(choices | ({"escape": "cancel"} if width >= 64 else {}))
        return Rows.of(f"{path.name} differs from this run", _COLUMNS, entries, caption=keys)

    if (answer := await Listing(rows, choices).ask()) == "a":
        session.send("set", *(f"{change.key}={as_yaml(change.new)}" for change in live))
    return answer == "n"


def _cells(change: Change, takes: Span) -> list[Line]:
    old, new = Span(as_yaml(change.old), "muted"), Span(as_yaml(change.new), "bold")
    return [[Span(change.key)], [old], [new], [takes]]
