"""What bare `tui-trainer` shows: the demo, and the configs and runs around the working directory."""

import asyncio
import contextlib
import os
from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.message import Message
from textual.screen import Screen

from tui_trainer import __version__
from tui_trainer.dashboard import catalog
from tui_trainer.dashboard.actions import actions_in, bindings
from tui_trainer.dashboard.catalog import Run
from tui_trainer.dashboard.lines import Line, Span, gap, spread, tail
from tui_trainer.dashboard.notices import Notices
from tui_trainer.dashboard.opening import Opener
from tui_trainer.dashboard.screens.help import Sections
from tui_trainer.dashboard.widgets import bars
from tui_trainer.dashboard.widgets.panel import Panel
from tui_trainer.dashboard.widgets.table import Column, ListKeys, Rows, Table
from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder

Entry = Run | Path | None  # a run, a config, or the demo

_REFRESH_SECONDS = 1.0


class StartScreen(ListKeys, Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = bindings("start", "list", "screen")

    class Attach(Message):
        def __init__(self, folders: list[RunFolder]) -> None:
            super().__init__()
            self.folders = folders

    def __init__(self, opener: Opener) -> None:
        super().__init__()
        self.notices = Notices()
        self.table = Table(self._rows, selects=True)
        self._opener = opener
        self._entries: list[Entry] = [None]
        self._marked: list[RunFolder] = []
        self._looked = False

    def compose(self) -> ComposeResult:
        yield Panel(self._header, id="header")
        yield self.table
        yield Panel(self._footer, id="footer")

    def on_mount(self) -> None:
        self.run_worker(self._follow())

    async def _follow(self) -> None:
        self._entries += await asyncio.to_thread(lambda: [*catalog.configs(), *catalog.runs()])
        self._looked = True
        while True:
            self.action_answer_key()
            await asyncio.sleep(_REFRESH_SECONDS)
            self._entries = await asyncio.to_thread(lambda: [_refreshed(entry) for entry in self._entries])

    def action_answer_key(self) -> None:
        for panel in self.query(Panel):
            panel.redraw()

    def on_table_moved(self) -> None:
        self.action_answer_key()

    def sections(self) -> Sections:
        return {"Start": actions_in("start", "list")}

    @property
    def _entry(self) -> Entry:
        return self._entries[self.table.cursor]

    def _header(self, width: int, height: int) -> list[Line]:
        name = [Span(" tui-trainer ", "bold reverse accent"), Span(f" {__version__}", "muted")]
        here, home = Path.cwd(), Path(os.path.expanduser("~"))  # noqa: PTH111  # Path's may raise
        here = "~" / here.relative_to(home) if here.is_relative_to(home) else here
        return [spread(name, [Span(tail(str(here), width - 26), "muted"), gap()], width)]

    def _rows(self, width: int) -> Rows:
        caption = "looking …" if not self._looked else "" if self._entries[1:] else "no configs or runs here"
        columns = [Column(), Column("name", least=16), *catalog.RUN_COLUMNS[1:]]
        return Rows(
            "Train, continue or compare",
            columns,
            len(self._entries),
            self._row,
            "",
            [Span(caption, "muted")] * bool(caption),
        )

    def _row(self, index: int) -> list[Line]:
        match entry := self._entries[index]:
            case Run():
                marked = Span(" ✓" * (entry.folder in self._marked), "bold good")
                return [[Span("run", "curve1"), marked], *catalog.run_cells(entry)]
            case Path():
                return [[Span("config", "accent")], [Span(tail(catalog.shown(entry), 40))], [], [], []]
        return [[Span("demo", "good")], [Span("handwritten digits")], [], [], []]

    def _footer(self, width: int, height: int) -> list[Line]:
        entry = self._entry
        if isinstance(entry, Run):
            labels = {"choose": "attach" if entry.status.live else "look at it"}
            labels |= {"continue": ""} if entry.status.live else {}
            labels |= {"choose": "compare the marked", "mark": "mark"} if self._marked else {}
        else:
            labels = {"choose": "train", "continue": "", "mark": ""}
        *own, leave = (
            action._replace(label=labels.get(action.call, action.label)) for action in actions_in("start")
        )
        keys = bars.keys_line(own, width, [leave, *actions_in("screen")])
        notice = bars.notice_line(self.notices.line(), width)
        return [notice, keys] if height > 1 else [notice if self.notices.line() else keys]

    def action_choose(self) -> None:
        if isinstance(entry := self._entry, Run):
            self.post_message(self.Attach(self._marked or [entry.folder]))
        else:
            self._opener.open(entry)

    def action_continue(self) -> None:
        if isinstance(entry := self._entry, Run):
            self._opener.open(entry.folder.path)

    def action_mark(self) -> None:
        if isinstance(entry := self._entry, Run):
            rest = [folder for folder in self._marked if folder != entry.folder]
            self._marked = rest if entry.folder in self._marked else [*rest, entry.folder]
            self.action_answer_key()

    async def action_open(self) -> None:
        await self._opener.pick()


def _refreshed(entry: Entry) -> Entry:
    if isinstance(entry, Run) and entry.status.live:
        with contextlib.suppress(Refusal, OSError):
            return entry._replace(status=entry.watch.status())
    return entry
