"""The Textual app: which screen is up, and how it ends."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from textual._compositor import ChopsUpdate, LayoutUpdate
from textual.app import App
from textual.binding import BindingType
from textual.filter import LineFilter, NoColor
from textual.screen import Screen

from tui_trainer.dashboard import theme
from tui_trainer.dashboard.actions import bindings
from tui_trainer.dashboard.ascii_filter import AsciiFilter
from tui_trainer.dashboard.host import Host
from tui_trainer.dashboard.opening import Opener
from tui_trainer.dashboard.screens.help import Help, palette, sections_of
from tui_trainer.dashboard.screens.run import RunScreen
from tui_trainer.dashboard.screens.start import StartScreen
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.terminal.wire import Encoded, Wire
from tui_trainer.dashboard.widgets.panel import Panel
from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.link import FolderLink, Link

PATIENCE_SECONDS = 5.0  # after which a further Ctrl+C leaves without waiting for the save


class Dashboard(App[Literal["quit", "detach"]], inherit_bindings=False):
    TITLE = "tui-trainer"
    CSS_PATH = "dashboard.tcss"
    BINDINGS: ClassVar[list[BindingType]] = bindings("app")
    ENABLE_COMMAND_PALETTE = False  # ours is a picker like the others
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (76, "-medium"), (110, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-low"), (22, "-regular"), (32, "-tall")]  # noqa: RUF012

    def __init__(
        self,
        host: Host,
        link: Link | None = None,
        others: Sequence[RunFolder] = (),
        *,
        ascii_only: bool = False,
        **app_kwargs: Any,
    ) -> None:
        self._extra_filters: list[LineFilter] = [AsciiFilter()] if ascii_only else []
        self._wire = Wire()
        super().__init__(**app_kwargs)
        self.host = host
        self.session = None if link is None else Session(link, others)
        self.opener = Opener(self)
        self.animation_level = "none"
        self._came_from_start = link is None
        self._leaving_since: float | None = None
        self._quit_sent_to: Session | None = None
        self.set_class(ascii_only, "-ascii", update=False)
        for own in theme.themes():
            self.register_theme(own)
        few_colours = self.no_color or self.console.color_system == "standard"
        self.theme = theme.TERMINAL if few_colours else theme.DARK
        if self.no_color:
            self._extra_filters.append(NoColor())

    @property
    def link(self) -> Link | None:
        return self.session.link if self.session else None

    def get_line_filters(self) -> Sequence[LineFilter]:
        return self._extra_filters if self.no_color else [*super().get_line_filters(), *self._extra_filters]

    def _display(self, screen: Screen[Any], renderable: Any) -> None:
        if isinstance(renderable, ChopsUpdate | LayoutUpdate):
            renderable = Encoded(self._wire, renderable)
        super()._display(screen, renderable)

    def on_mount(self) -> None:
        self.push_screen(self._base_screen())

    def on_resize(self) -> None:
        """Also to the size that we had: the terminal may have been another size in between."""
        self.action_repaint()

    def action_repaint(self) -> None:
        if self.screen_stack:
            self.screen.refresh()

    def _base_screen(self) -> Screen[None]:
        return RunScreen(self.session) if self.session else StartScreen(self.opener)

    async def show(self, link: Link | None, others: Sequence[RunFolder] = ()) -> None:
        """Turn to another run, or for None to the start screen."""
        self.session = None if link is None else Session(link, others)
        while len(self.screen_stack) > 2:
            await self.pop_screen()
        await self.switch_screen(self._base_screen())

    def on_start_screen_attach(self, message: StartScreen.Attach) -> None:
        first, *others = message.folders
        try:
            self.call_later(self.show, FolderLink(first), others)
        except Refusal as error:
            self.say(str(error), refusal=True)

    def say(self, text: str, *, refusal: bool = False) -> None:
        screen = self.screen_stack[1]
        if isinstance(screen, RunScreen | StartScreen):
            (screen.notices.refuse if refusal else screen.notices.tell)(text)
            screen.action_answer_key()

    def action_back_to_start(self) -> None:
        if self._came_from_start:
            self.call_later(self.show, None)

    async def action_open(self, path: str | None = None) -> None:
        if path is None:
            await self.opener.pick()
        else:
            self.opener.open(Path(path))

    async def action_help(self) -> None:
        await self.push_screen(Help(sections_of(self.screen)))

    async def action_palette(self) -> None:
        if isinstance(self.screen, Help):  # the way by which a mouse reaches every action
            await self.pop_screen()
        if sections := sections_of(self.screen):
            await self.push_screen(
                palette(sections), lambda action: self.simulate_key(action.key) if action else None
            )

    def action_next_theme(self) -> None:
        names = theme.THEME_NAMES
        if not self.no_color:
            self.theme = names[(names.index(self.theme) + 1) % len(names)]
            for panel in self.screen.query(Panel):
                panel.refresh()
        self.say("NO_COLOR is set" if self.no_color else f"theme: {self.theme}")

    def action_detach(self) -> None:
        if self.session is None or not self.session.trains_here:
            self.exit("quit")
        elif refusal := self.host.detach_refusal():
            self.say(refusal, refusal=True)
        else:
            self.exit("detach")

    def action_leave(self) -> None:
        """Quit without asking. A run that trains here is saved first."""
        if self._leaving_since is not None:
            if time.monotonic() - self._leaving_since >= PATIENCE_SECONDS:
                self.exit("quit")
            return
        self._leaving_since = time.monotonic()
        if self.opener.launching:
            self.say("quitting as soon as the run has started")
        self.set_interval(0.05, self._leave_when_saved)
        self._leave_when_saved()

    @property
    def leaving(self) -> bool:
        return self._leaving_since is not None

    def _leave_when_saved(self) -> None:
        session = self.session
        if self.opener.launching:
            return
        if session is not None:
            session.poll()
        if session is not None and session.trains_here and session is not self._quit_sent_to:
            self._quit_sent_to = session
            session.send("quit")
            self.say("saving, then quitting; Ctrl+C again after 5 s leaves without waiting")
        if session is None or not session.trains_here or session.status.state == "starting":
            self.exit("quit")
