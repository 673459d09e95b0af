"""The path of a key: into one queue, to the page on top, and through the table of shortcuts to a method.

Textual would hand each key to the widget that has the focus at that moment. A slow link delivers keys in
bursts, and those that follow the opening of a view or a dialog would reach it too early, or not at all.
"""

import asyncio
from typing import Any, cast

from textual import events, getters
from textual.dom import DOMNode
from textual.geometry import Region
from textual.strip import Strip

from tui_trainer.dashboard.shortcuts import Shortcut, shortcuts_in
from tui_trainer.dashboard.terminal.screen import TerminalScreen
from tui_trainer.dashboard.widgets import PaintedApp, Panel

_LAYOUT_ROUNDS = 5  # drawing at a new size may show or hide parts, which takes another layout


class KeyboardApp(PaintedApp):
    """Keys wait until `take_key` is called, which is once the key before has had all its effect."""

    AUTO_FOCUS = None

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._keys: asyncio.Queue[events.Key] = asyncio.Queue()

    def get_default_screen(self) -> "Page":
        return Page()

    @property
    def page(self) -> "Page":
        return cast(Page, self.screen)

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Paste):
            event = events.Key("paste", "".join(event.text.splitlines()[:1]))
        if isinstance(event, events.Key):
            self._keys.put_nowait(event)
        else:
            await super().on_event(event)

    async def take_key(self, seconds: float | None = None) -> None:
        """Show the page as it now is, and give it the next key, if that comes in time."""
        for _ in range(_LAYOUT_ROUNDS):
            await self._laid_out()
            self.page.redraw()
            if not self.awaits_layout:
                break
        self.show_frame()
        try:
            async with asyncio.timeout(seconds):
                key = await self._keys.get()
        except TimeoutError:
            return
        self.hold_frames()
        await self.page.press(key)

    async def _laid_out(self) -> None:
        for _ in range(_LAYOUT_ROUNDS):
            if self.awaits_layout:
                await self.page.next_frame()


class Page(TerminalScreen, inherit_bindings=False):
    """A screen or a dialog."""

    app = getters.app(KeyboardApp)

    def scopes(self) -> dict[str, DOMNode]:
        """The scopes of the shortcuts that work here, each with what has their methods."""
        return {"app": self.app}

    def shortcut_of(self, key: events.Key) -> Shortcut | None:
        return next((row for row in shortcuts_in(*self.scopes()) if key.key in row.keys.split(",")), None)

    async def press(self, key: events.Key) -> None:
        if shortcut := self.shortcut_of(key):
            await self.carry_out(shortcut)

    async def carry_out(self, shortcut: Shortcut) -> None:
        await self.app.run_action(shortcut.call, self.scopes()[shortcut.scope])

    def redraw(self) -> None:
        for panel in self.query(Panel):
            panel.redraw()

    def render_lines(self, crop: Region) -> list[Strip]:
        return self.lines_below(crop) or [self.app.paint([], crop.width)] * crop.height

    def on_panel_stale(self) -> None:
        if not self.app.holds_frames:  # or else `take_key` is about to
            self.redraw()

    async def next_frame(self) -> None:
        """Unlike `wait_for_refresh`, it does not raise when the app is closing."""
        shown = asyncio.Event()
        self.call_after_refresh(shown.set)
        await shown.wait()
