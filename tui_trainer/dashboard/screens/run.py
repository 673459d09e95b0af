"""The screen of one run: the bars, the view between them, and the clock that keeps them fresh."""

import time
from importlib import import_module
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container
from textual.timer import Timer
from textual.widgets import Input

from tui_trainer.dashboard.actions import VIEWS, actions_in, bindings
from tui_trainer.dashboard.lines import Line
from tui_trainer.dashboard.screens.dialogs import text_field
from tui_trainer.dashboard.screens.help import Sections
from tui_trainer.dashboard.screens.steering import SteeringScreen
from tui_trainer.dashboard.widgets import bars
from tui_trainer.dashboard.widgets.panel import Panel

if TYPE_CHECKING:
    from tui_trainer.dashboard.views.base import View

_TICK_SECONDS = 0.5
_EAGER_SECONDS = 0.05  # between looks for the answer to a key
_SLICE_SECONDS = 0.04  # of reading, between chances for a key
_PROGRESS_SECONDS = 0.5  # between redraws while a long history is read


class RunScreen(SteeringScreen):
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = bindings("run", "views", "screen")

    view: "View | None" = None
    view_name = VIEWS[0]
    _soon: Timer | None = None
    _drawn_at = 0.0

    def compose(self) -> ComposeResult:
        self._views: dict[str, View] = {}
        self._state = self.session.status.state
        self._banner = Panel(lambda width, _: self._banner_lines(), id="banner")
        self._bars = [Panel(self._header, id="header"), self._banner, Panel(self._footer, id="footer")]
        yield from self._bars[:2]
        yield Container(id="body")
        yield self._bars[2]

    def on_mount(self) -> None:
        self.set_interval(_TICK_SECONDS, self.action_update)
        self.call_after_refresh(self._start)

    def _start(self) -> None:
        from tui_trainer.dashboard.chart import plot

        self.run_worker(plot.load, thread=True)
        self.app.call_later(self._first_view)  # in line with the keys, which may have chosen one already

    async def _first_view(self) -> None:
        if self.view is None and self.is_attached:
            await self.action_view(self.view_name)

    def on_worker_state_changed(self) -> None:
        self.action_update()

    def action_update(self) -> None:
        """Look at the run, and draw what has changed."""
        session, view = self.session, self.view
        session.poll()
        self._ring_at_the_end()
        behind = view is not None and (
            session.read(_SLICE_SECONDS) | view.work(time.monotonic() + _SLICE_SECONDS)
        )
        reading_on = behind and time.monotonic() - self._drawn_at < _PROGRESS_SECONDS
        unfinished = not reading_on and self._redraw()
        if self._soon is None and (behind or unfinished or session.notices.eager):
            self._soon = self.set_timer(0.001 if behind or unfinished else _EAGER_SECONDS, self._again)

    def _again(self) -> None:
        self._soon = None
        self.action_update()

    def action_answer_key(self) -> None:
        self._drawn_at = 0.0
        self.action_update()

    def _redraw(self) -> bool:
        self._drawn_at = time.monotonic()
        rows = len(self._banner_lines())
        if rows != self._banner.size.height:
            self._banner.styles.height = rows
        for bar in self._bars:
            bar.redraw()
        if self.view is not None:
            self.view.redraw()
        return self.view is not None and self.view.drawing

    def _ring_at_the_end(self) -> None:
        before, self._state = self._state, self.session.status.state
        if before != self._state and self._state in ("finished", "diverged", "failed", "lost"):
            self.app.bell()

    def _header(self, width: int, height: int) -> list[Line]:
        return [bars.state_line(self.session, width), bars.tabs_line(self.view_name, width)]

    def _banner_lines(self) -> list[Line]:
        width, height = self.size
        in_view = self.view_name == "model"
        return bars.banner_lines(self.session, width, max(height // 6, 2), diagnosis=not in_view)

    def _footer(self, width: int, height: int) -> list[Line]:
        steering_first = height == 1 and self.view_name == VIEWS[0]
        own = self.view.hints() if self.view and not steering_first else []
        return bars.footer_lines(self.session, own, width, height)

    def sections(self) -> Sections:
        own = actions_in(*self.view.SCOPES) if self.view else []
        return {
            "The run": actions_in("run"),
            f"In the {self.view_name} view": own,
            "Views": actions_in("views"),
        }

    async def action_view(self, name: str) -> None:
        for other, view in self._views.items():
            view.display = other == name
        if name not in self._views:
            from tui_trainer.dashboard.chart.curves import Look

            kind = getattr(import_module(f"tui_trainer.dashboard.views.{name}"), f"{name.capitalize()}View")
            self._views[name] = kind(self.session, self.view.look if self.view else Look())
            await self.query_one("#body").mount(self._views[name])
        self.view_name, self.view = name, self._views[name]
        if self.view.is_attached:  # the screen may have gone meanwhile
            self.set_focus(self.view)
            self.view.changed()

    async def action_next_view(self, offset: int) -> None:
        await self.action_view(VIEWS[(VIEWS.index(self.view_name) + offset) % len(VIEWS)])

    async def action_enlarge(self, name: str) -> None:
        await self.action_view("charts")
        await self._views["charts"].run_action(f"show({name!r})")

    async def action_back(self) -> None:
        self.set_focus(self.view)
        await self.query(Input).remove()
        if self.view is not None and self.view.back():
            return
        if self.view_name != VIEWS[0]:
            await self.action_view(VIEWS[0])
        elif not self.session.trains_here:
            await self.app.run_action("back_to_start")

    async def action_filter(self) -> None:
        if self.view is not None and not self.query(Input):
            field = text_field(self.view.query_text, "type to filter; enter keeps it, esc clears it")
            await self.mount(field)
            self.set_focus(field)

    def on_input_changed(self, event: Input.Changed) -> None:
        if self.view is not None and event.input.is_attached:
            self.view.filter(event.value)

    async def on_input_submitted(self, event: Input.Submitted) -> None:
        self.set_focus(self.view)
        await event.input.remove()

    async def on_input_blurred(self, event: Input.Blurred) -> None:
        await event.input.remove()
        self.set_focus(self.view)
