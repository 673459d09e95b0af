"""The screen of one run: the keys that act on it, the view between the bars, and the clock for both."""

import asyncio
import time
from importlib import import_module
from typing import TYPE_CHECKING

from textual.app import ComposeResult
from textual.containers import Container
from textual.dom import DOMNode

from tui_trainer.dashboard import catalog
from tui_trainer.dashboard.dialogs import Picker, Prompt, confirm
from tui_trainer.dashboard.lines import Line, Span
from tui_trainer.dashboard.screens import bars
from tui_trainer.dashboard.screens.base import HomeScreen
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.shortcuts import VIEWS, Shortcut, neighbour, shortcuts_in
from tui_trainer.dashboard.widgets import Column, Panel, Row, Table
from tui_trainer.run.commands import parse_command
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.text import rate

if TYPE_CHECKING:  # the views load NumPy, which waits until the first frame is out
    from tui_trainer.dashboard.views.base import View

_TICK_SECONDS = 0.5
_EAGER_SECONDS = 0.05  # between looks for the answer to a key
_SLICE_SECONDS = 0.015  # of reading, between chances for a key
_GLANCE_SECONDS = 0.003  # of reading, while a key waits for its answer
_PROGRESS_SECONDS = 0.5  # between redraws while a long history is read


class RunScreen(HomeScreen):
    view: "View"  # from `start` on, and so for every key

    def __init__(self, session: Session, view: str = "overview") -> None:
        super().__init__()
        self.view_name = self._first_view = view
        self.session, self.notices = session, session.notices
        self._views: dict[str, View] = {}
        self._state = session.status.shown_state
        self._next_tick: asyncio.TimerHandle | None = None
        self._drawn_at = 0.0
        self._banner = Panel(lambda width, _: self._banner_lines(), id="banner")
        self._bars = [Panel(self._header, id="header"), self._banner, Panel(self._footer, id="footer")]

    def compose(self) -> ComposeResult:
        yield from (*self._bars[:2], Container(id="body"), self._bars[2])

    async def start(self) -> None:
        await self.next_frame()
        self.app.hold_frames()
        await self.action_view(self.view_name)

    # The keys

    def scopes(self) -> dict[str, DOMNode]:
        return super().scopes() | {"run": self, "views": self, "screen": self} | self.view.scopes()

    def sections(self) -> dict[str, list[Shortcut]]:
        return {
            "The run": self.session.offered("run"),
            f"In the {self.view_name} view": self.session.offered(*self.view.scopes()),
            "Views": shortcuts_in("views"),
        } | super().sections()

    async def carry_out(self, shortcut: Shortcut) -> None:
        self.session.poll()  # a key acts on the run as it is, and not as the last frame showed it
        if not shortcut.command or self.session.allows(shortcut.command):
            await super().carry_out(shortcut)
            owner = self.view.scopes().get(shortcut.scope)
            if owner is not None and not isinstance(owner, Table):  # scrolling changes no chart
                self.view.changed()

    def action_send(self, command: str) -> None:
        self.session.send(*command.split())

    def action_rate(self, change: str) -> None:
        self.session.send("lr", *filter(None, [self.session.turn]), change)

    def action_next_turn(self) -> None:
        session = self.session
        if not session.status.turns:
            session.notices.refuse("this run has no turns")
            return
        session.turn = neighbour(["", *session.status.turns], session.turn or "") or None
        session.notices.tell(
            f"the rate keys act on {f'turn {session.turn}' if session.turn else 'all turns'}"
        )

    def action_pause(self) -> None:
        self.session.toggle_pause()

    async def action_stop(self) -> None:
        text = "It evaluates, writes the final weights and counts as finished."
        text = "It is saved, and the script is stopped." if self.session.status.watched else text
        if await confirm("Stop the run early?", text, "stop"):
            self.session.send("stop")

    async def action_set_rate(self) -> None:
        status, turn = self.session.status, self.session.turn
        whose, now = (f" of {turn}", status.turn_rates.get(turn)) if turn else ("", status.lr)
        title = f"Set the learning rate{whose}, now {rate(now)}"
        text = "A rate such as 1e-4, a factor such as 2x, or undo for the last change."
        if typed := await Prompt(title, text, lambda typed: parse_command(["lr", typed], "key")).ask():
            self.action_rate(typed)

    async def action_input(self) -> None:
        asked = self.session.status.activity or "The log has what it has printed."
        if (typed := await Prompt("Type a line for the script", asked, str).ask()) is not None:
            self.session.send("input", typed)

    async def action_rewind(self) -> None:
        while self.session.read(_SLICE_SECONDS):  # or the first in the list would not be the newest
            await asyncio.sleep(0)
        status, saved = self.session.status, self.session.history.facts.newest_checkpoints
        rows = {info.step: catalog.checkpoint_cells(info, status) for info in saved}
        columns = [*catalog.checkpoint_columns(status), Column()]
        if (step := await Picker("Rewind to a checkpoint", columns, rows).ask()) is not None:
            self.session.send("rewind", str(step))

    async def action_compare(self) -> None:
        session = self.session
        overlaid = [overlay.folder for overlay in session.overlays]

        def find() -> dict[RunFolder, Row]:
            return {
                run.folder: [Span("✓" if run.folder in overlaid else "", "good"), *catalog.run_cells(run)]
                for run in catalog.runs(also=overlaid, beside=session.folder)
                if run.folder != session.folder
            }

        if folder := await Picker("Overlay a run", [Column(), *catalog.RUN_COLUMNS], find).ask():
            session.toggle_overlay(folder)
            await self.action_view("compare")

    async def action_quit(self) -> None:
        text = "The run is saved at this step, and can be continued later."
        if self.session.status.watched:
            can_save = "save" in self.session.status.actions
            text = "It is saved, and the script is stopped." if can_save else "This script cannot be saved."
        if self.session.in_sweep:
            await self.app.run_action("back")
        elif not self.session.has_work_to_save or await confirm("Save and quit?", text, "quit"):
            await self.app.run_action("leave")

    # The views

    async def action_view(self, name: str) -> None:
        for other, view in self._views.items():
            view.display = other == name
        if name not in self._views:
            kind = getattr(import_module(f"tui_trainer.dashboard.views.{name}"), f"{name.capitalize()}View")
            if self.session.folder.foreign:
                kind = import_module("tui_trainer.dashboard.views.foreign").foreign_view(name) or kind
            self._views[name] = kind(self.session)
            with self.app.batch_update():  # or each of its parts would take a layout
                await self.query_one("#body").mount(self._views[name])
        self.view_name, self.view = name, self._views[name]
        self.view.changed()

    async def action_next_view(self, offset: int) -> None:
        await self.action_view(neighbour(VIEWS, self.view_name, offset))

    async def action_enlarge(self, name: str) -> None:
        await self.action_view("charts")
        await self.view.run_action(f"show({name!r})")

    async def action_back(self) -> None:
        if self.view.back():
            self.view.changed()
        elif self.view_name != self._first_view:
            await self.action_view(self._first_view)
        elif not self.session.trains_here:
            await self.app.run_action("back")

    # The drawing

    def redraw(self) -> None:
        if hasattr(self, "view"):
            self._drawn_at = 0.0
            self._look(_GLANCE_SECONDS)

    def _tick(self) -> None:
        if self.app.holds_frames:  # a key comes first
            self._tick_in(_EAGER_SECONDS)
        else:
            self._look(_SLICE_SECONDS)

    def _look(self, reading_seconds: float) -> None:
        """Look at the run, draw what has changed, and set the time for the next look."""
        if not self.app.is_running:  # the views are being taken apart
            return
        self.session.poll()
        before, self._state = self._state, self.session.status.shown_state
        if before != self._state and self._state in ("finished", "diverged", "failed", "lost", "stalled"):
            self.app.bell()
        behind = self.session.read(reading_seconds) | self.view.work(time.monotonic() + reading_seconds)
        if not behind or time.monotonic() - self._drawn_at >= _PROGRESS_SECONDS:
            self._draw()
        pause = _EAGER_SECONDS if self.notices.eager else _TICK_SECONDS
        self._tick_in(0.001 if behind or self.view.drawing else pause)

    def _tick_in(self, pause: float) -> None:
        if self._next_tick is not None:
            self._next_tick.cancel()
        self._next_tick = asyncio.get_running_loop().call_later(pause, self.call_later, self._tick)

    def _draw(self) -> None:
        self._drawn_at = time.monotonic()
        if (rows := len(self._banner_lines())) != self._banner.size.height:
            self._banner.styles.height = rows
        for bar in self._bars:
            bar.redraw()
        self.view.redraw()

    def _header(self, width: int, height: int) -> list[Line]:
        return [bars.state_line(self.session, width), bars.tabs_line(self.view_name, width)]

    def _banner_lines(self) -> list[Line]:
        width, height = self.size
        in_view = self.view_name == "model"
        return bars.banner_lines(self.session, width, max(height // 6, 2), diagnosis=not in_view)

    def _footer(self, width: int, height: int) -> list[Line]:
        steering_first = height == 1 and self.view_name == "overview"
        own = self.view.hints() if hasattr(self, "view") and not steering_first else []
        return bars.footer_lines(self.session, own, width, height)
