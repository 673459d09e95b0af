"""What bare `tui-trainer` shows: the demo, and the configs and runs around the working directory."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from textual.app import ComposeResult
from textual.dom import DOMNode

from tui_trainer import __version__
from tui_trainer.dashboard import catalog
from tui_trainer.dashboard.lines import Line, Span, gap, muted, spread, tail
from tui_trainer.dashboard.screens.bars import keys_line
from tui_trainer.dashboard.screens.base import HomeScreen
from tui_trainer.dashboard.session import Notices, Run
from tui_trainer.dashboard.shortcuts import Shortcut, relabelled, shortcuts_in
from tui_trainer.dashboard.widgets import Column, Panel, Row, Rows, Table
from tui_trainer.run.folder import RunFolder

_REFRESH_SECONDS = 1.0


class StartScreen(HomeScreen):
    def __init__(self, train: Callable[..., Awaitable[None]], attach: Callable[..., Awaitable[None]]) -> None:
        """`train` takes a path, or None for the demo; `attach` a run's folder, and any to lay over it."""
        super().__init__()
        self.notices, self.table = Notices(), Table(self._rows, selects=True)
        self._train, self._look_at = train, attach
        self._entries: list[Run | Path | None] = [None]  # a run, a config, or the demo
        self._marked: list[RunFolder] = []
        self._looked = asyncio.Event()

    def compose(self) -> ComposeResult:
        yield Panel(self._header, id="header")
        yield self.table
        yield Panel(self._footer, id="footer")

    async def start(self) -> None:
        self.run_worker(self._follow())

    async def _follow(self) -> None:
        configs, runs = await asyncio.to_thread(lambda: (list(catalog.configs()), catalog.runs()))
        self._entries += [*configs, *runs]
        self._looked.set()
        while True:
            self.redraw()
            await asyncio.sleep(_REFRESH_SECONDS)
            for run in runs:
                if run.status.live:
                    await asyncio.to_thread(run.poll)

    def scopes(self) -> dict[str, DOMNode]:
        return super().scopes() | {"start": self, "list": self.table, "screen": self}

    def sections(self) -> dict[str, list[Shortcut]]:
        return {"Start": shortcuts_in("start", "list")} | super().sections()

    async def carry_out(self, shortcut: Shortcut) -> None:
        if shortcut.scope == "list":  # the demo and quitting need not wait for a large folder
            await self._looked.wait()
            self.redraw()
        await super().carry_out(shortcut)

    def _header(self, width: int, height: int) -> list[Line]:
        name = [Span(" tui-trainer ", "bold reverse accent"), muted(f" {__version__}")]
        here, home = Path.cwd(), Path(os.path.expanduser("~"))  # noqa: PTH111  # Path's may raise
        here = "~" / here.relative_to(home) if here.is_relative_to(home) else here
        return [spread(name, [Span(tail(str(here), width - 26), "muted"), gap()], width)]

    def _rows(self, width: int) -> Rows:
        note = "no configs or runs here" if self._looked.is_set() else "looking …"
        columns = [Column(), Column("name", least=16), *catalog.RUN_COLUMNS[1:]]
        caption = muted(note if len(self._entries) == 1 else "")
        return Rows("Train, continue or compare", columns, self._entries, self._cells, caption=caption)

    def _cells(self, entry: Run | Path | None) -> Row:
        if entry is None:
            return [Span("demo", "good"), "handwritten digits", "", "", ""]
        if isinstance(entry, Path):
            return [Span("config", "accent"), tail(catalog.shown(entry), 40), "", "", ""]
        marked = Span(" ✓" if entry.folder in self._marked else "", "bold good")
        return [[Span("run", "curve1"), marked], *catalog.run_cells(entry)]

    def _footer(self, width: int, height: int) -> list[Line]:
        labels = {"enter": "train", "c": "", "space": ""}
        if isinstance(entry := self.table.selected, Run):
            labels = {"enter": "attach", "c": ""} if entry.status.live else {"enter": "look at it"}
            labels |= {"c": ""} if entry.folder.foreign else {}
            labels |= {"enter": "compare the marked", "space": "mark"} if self._marked else {}
        *own, leave = relabelled(shortcuts_in("start"), labels)
        notice, keys = self.notices.line(), keys_line(own, width, [leave])
        return [notice, keys] if height > 1 else [notice or keys]

    async def action_choose(self) -> None:
        if isinstance(entry := self.table.selected, Run):
            await self._look_at(*self._marked or [entry.folder])
        else:
            await self._train(entry)

    async def action_continue(self) -> None:
        if isinstance(entry := self.table.selected, Run):
            await self._train(entry.folder.path)

    def action_mark(self) -> None:
        if isinstance(entry := self.table.selected, Run):
            rest = [folder for folder in self._marked if folder != entry.folder]
            self._marked = rest if entry.folder in self._marked else [*rest, entry.folder]
