"""The screen of one run: the keys that act on it, the view between the bars, and the clock for both."""

import asyncio
import time
from importlib import import_module
from typing import TYPE_CHECKING

from textual.app import ComposeResult
from textual.containers import Container
from textual.dom import DOMNode
from textual.timer import Timer

from tui_trainer.dashboard import catalog
from tui_trainer.dashboard.actions import VIEWS, Action, actions_in
from tui_trainer.dashboard.dialogs.base import Filter, Item, Picker, Prompt, Question
from tui_trainer.dashboard.keyboard import Page
from tui_trainer.dashboard.lines import Line, Span
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.widgets import bars
from tui_trainer.dashboard.widgets.panel import Panel
from tui_trainer.dashboard.widgets.table import Column
from tui_trainer.run.commands import parse_command
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.text import rate

if TYPE_CHECKING:  # the views load NumPy, which waits until the first frame is out
    from tui_trainer.dashboard.views.base import View

_TICK_SECONDS = 0.5
_EAGER_SECONDS = 0.05  # between looks for the answer to a key
_SLICE_SECONDS = 0.04  # of reading, between chances for a key
_PROGRESS_SECONDS = 0.5  # between redraws while a long history is read


class RunScreen(Page):
    view: "View | None" = None
    view_name = "overview"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, self.notices = session, session.notices
        self._views: dict[str, View] = {}
        self._state = session.status.state
        self._soon: Timer | None = None
        self._drawn_at = 0.0
        self._banner = Panel(lambda width, _: self._banner_lines(), id="banner")
        self._bars = [Panel(self._header, id="header"), self._banner, Panel(self._footer, id="footer")]

    def compose(self) -> ComposeResult:
        yield from (*self._bars[:2], Container(id="body"), self._bars[2])

    async def start(self) -> None:
        await self.next_frame()
        await self.action_view(self.view_name)

    def on_mount(self) -> None:
        self.set_interval(_TICK_SECONDS, self._tick)

    # The keys

    def scopes(self) -> dict[str, DOMNode]:
        own = self.view.scopes() if self.view else {}
        return super().scopes() | {"run": self, "views": self, "screen": self} | own

    def sections(self) -> dict[str, list[Action]]:
        own = actions_in(*self.view.scopes()) if self.view else []
        return {
            "The run": self.session.offered(actions_in("run")),
            f"In the {self.view_name} view": self.session.offered(own),
            "Views": actions_in("views"),
        }

    async def carry_out(self, action: Action) -> None:
        if not action.command or self.session.allows(action.command):
            await super().carry_out(action)
            if self.view is not None and self.view.scopes().get(action.scope) is self.view:
                self.view.changed()

    def action_send(self, command: str) -> None:
        self.session.send(*command.split())

    def action_pause(self) -> None:
        paused = self.session.status.state == "paused"
        for command in self.notices.pending.values():  # a second press takes back the first
            paused = {"pause": True, "continue": False}.get(command.action, paused)
        self.session.send("continue" if paused else "pause")

    async def action_stop(self) -> None:
        text = "It evaluates, writes the final weights and counts as finished."
        if await Question("Stop the run early?", text, {"y": "stop"}).ask():
            self.session.send("stop")

    async def action_set_rate(self) -> None:
        title = f"Set the learning rate, now {rate(self.session.status.lr)}"
        text = "A rate such as 1e-4, a factor such as 2x, or undo for the last change."
        if typed := await Prompt(title, text, lambda typed: parse_command(["lr", typed], "key")).ask():
            self.session.send("lr", typed)

    async def action_rewind(self) -> None:
        while self.session.read(_SLICE_SECONDS):  # or the first in the list would not be the newest
            await asyncio.sleep(0)
        status, saved = self.session.status, self.session.history.facts.newest_checkpoints
        items = [
            Item(info.step, [*catalog.checkpoint_cells(info), catalog.checkpoint_tags(info, status)])
            for info in saved
        ]
        columns = [*catalog.checkpoint_columns(status), Column()]
        if (step := await Picker("Rewind to a checkpoint", columns, lambda: items).ask()) is not None:
            self.session.send("rewind", str(step))

    async def action_compare(self) -> None:
        session = self.session
        overlaid = [overlay.folder for overlay in session.overlays]
        tick = Span("✓", "good")

        def find() -> list[Item[RunFolder]]:
            return [
                Item(run.folder, [[tick] if run.folder in overlaid else [], *catalog.run_cells(run)])
                for run in catalog.runs(also=overlaid, beside=session.folder)
                if run.folder != session.folder
            ]

        if folder := await Picker("Overlay a run", [Column(), *catalog.RUN_COLUMNS], find).ask():
            session.toggle_overlay(folder)
            await self.action_view("compare")

    async def action_quit(self) -> None:
        text = "The run is saved at this step, and can be continued later."
        if not self.session.has_work_to_save or await Question("Save and quit?", text, {"y": "quit"}).ask():
            await self.app.run_action("leave")

    # The views

    async def action_view(self, name: str) -> None:
        for other, view in self._views.items():
            view.display = other == name
        if name not in self._views:
            kind = getattr(import_module(f"tui_trainer.dashboard.views.{name}"), f"{name.capitalize()}View")
            self._views[name] = kind(self.session, self.view and self.view.options)
            await self.query_one("#body").mount(self._views[name])
        self.view_name, self.view = name, self._views[name]
        self.view.changed()

    async def action_next_view(self, offset: int) -> None:
        await self.action_view(VIEWS[(VIEWS.index(self.view_name) + offset) % len(VIEWS)])

    async def action_enlarge(self, name: str) -> None:
        await self.action_view("charts")
        await self._views["charts"].run_action(f"show({name!r})")

    async def action_back(self) -> None:
        if self.view is not None and self.view.back():
            self.view.changed()
        elif self.view_name != "overview":
            await self.action_view("overview")
        elif not self.session.trains_here:
            await self.app.run_action("back_to_start")

    async def action_filter(self) -> None:
        if self.view is not None:
            self.view.filter(await Filter(self.view.query_text, self.view.filter).ask() or "")

    # The drawing

    def redraw(self) -> None:
        self._drawn_at = 0.0
        self._tick()

    def _tick(self) -> None:
        """ChartOptions at the run, and draw what has changed."""
        session, view = self.session, self.view
        session.poll()
        before, self._state = self._state, session.status.state
        if before != self._state and self._state in ("finished", "diverged", "failed", "lost"):
            self.app.bell()
        behind = view is not None and (
            session.read(_SLICE_SECONDS) | view.work(time.monotonic() + _SLICE_SECONDS)
        )
        if not behind or time.monotonic() - self._drawn_at >= _PROGRESS_SECONDS:
            self._draw()
        unfinished = behind or (view is not None and view.drawing)
        if self._soon is None and (unfinished or self.notices.eager):
            self._soon = self.set_timer(0.001 if unfinished else _EAGER_SECONDS, self._tick_again)

    def _tick_again(self) -> None:
        self._soon = None
        self._tick()

    def _draw(self) -> None:
        self._drawn_at = time.monotonic()
        if (rows := len(self._banner_lines())) != self._banner.size.height:
            self._banner.styles.height = rows
        for bar in self._bars:
            bar.redraw()
        if self.view is not None:
            self.view.redraw()

    def _header(self, width: int, height: int) -> list[Line]:
        return [bars.state_line(self.session, width), bars.tabs_line(self.view_name, width)]

    def _banner_lines(self) -> list[Line]:
        width, height = self.size
        in_view = self.view_name == "model"
        return bars.banner_lines(self.session, width, max(height // 6, 2), diagnosis=not in_view)

    def _footer(self, width: int, height: int) -> list[Line]:
        steering_first = height == 1 and self.view_name == "overview"
        own = self.view.hints() if self.view and not steering_first else []
        return bars.footer_lines(self.session, own, width, height)
