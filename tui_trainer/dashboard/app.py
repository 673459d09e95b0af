"""The app: which run is on show, how another is launched, and how it all ends."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from textual.filter import LineFilter, NoColor

from tui_trainer.dashboard import catalog, theme
from tui_trainer.dashboard.dialogs import confirm
from tui_trainer.dashboard.home import Home
from tui_trainer.dashboard.keyboard import KeyboardApp
from tui_trainer.dashboard.opening import PathPicker, should_launch
from tui_trainer.dashboard.screens.base import HomeScreen
from tui_trainer.dashboard.screens.run import RunScreen
from tui_trainer.dashboard.screens.start import StartScreen
from tui_trainer.dashboard.session import Session, comparable
from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.reader import Link
from tui_trainer.run.read.sources import link_to
from tui_trainer.run.read.sweep import is_sweep

if TYPE_CHECKING:
    from tui_trainer.dashboard.trials import Trials

PATIENCE_SECONDS = 5.0  # after which a further Ctrl+C leaves without waiting for the save
_POLL_SECONDS = 0.05  # between looks at a run that is saving before it leaves


class Host(Protocol):
    """The program around the dashboard, which alone may load torch."""

    def launch(self, target: Path | None, *, fresh: bool = False) -> Link:
        """Train a config file, continue a run folder or a checkpoint file, or for None start the demo.

        May block for seconds, so call it from a worker thread, and only when no run is live in this
        process. A run that has ended for good, or is live elsewhere, comes back as an attached link.
        Raises `Refusal`. A refusal that needs torch comes later, as the state `failed` with exit code 2.
        """

    def detach_refusal(self) -> str | None:
        """Why the run in this process cannot go on once the shell is given back, if it cannot."""


class Dashboard(KeyboardApp):
    """Returns `quit` or `detach`."""

    TITLE = "tui-trainer"
    ALLOW_SELECT = False
    CSS_PATH = Path(__file__).with_name("dashboard.tcss")
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (76, "-medium"), (110, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-low"), (22, "-regular"), (32, "-tall")]  # noqa: RUF012

    def __init__(
        self,
        host: Host,
        link: Link | None = None,
        others: Sequence[RunFolder] = (),
        *,
        ascii_only: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.host = host
        self._turn_to(link, others)
        self.animation_level = "none"
        self._came_from_start = link is None
        self._listed = Home()
        self._is_opening = False
        self._leaving_since: float | None = None
        self.set_class(ascii_only, "-ascii", update=False)
        self._own_filters: list[LineFilter] = [NoColor()] if self.no_color else []
        self._own_filters += [theme.AsciiFilter()] if ascii_only else []
        if self.no_color or self.console.color_system == "standard":
            self.theme_name = theme.TERMINAL

    def get_line_filters(self) -> Sequence[LineFilter]:
        """Textual's own would draw NO_COLOR in greys, and send our colours in RGB, at twice the bytes."""
        return self._own_filters

    def on_mount(self) -> None:
        self.push_screen(self._new_home())
        self.run_worker(self._take_keys())

    async def _take_keys(self) -> None:
        await self._home.start()
        while True:
            await self.take_key()

    def _turn_to(self, link: Link | None, others: Sequence[RunFolder]) -> None:
        """`session` stays the sweep's while one of its trials is on show, as leaving acts on the sweep."""
        if link is not None and others and (best := comparable(link.folder)) != link.folder:
            link = link_to(best, read_only=link.read_only)
        self.session = None if link is None else Session(link, others)
        self._trial: Session | None = None
        self._trials: Trials | None = None

    def _new_home(self, view: str = "overview") -> HomeScreen:
        if self.session is None:
            self._home: HomeScreen = StartScreen(self._listed, self.open, self._look_at)
        elif self._trial is None and is_sweep(self.session.folder):
            from tui_trainer.dashboard.screens.sweep import SweepScreen  # these two load NumPy
            from tui_trainer.dashboard.trials import Trials

            self._trials = self._trials or Trials(self.session.folder)
            self._home = SweepScreen(self.session, self._trials, self._look_at_trial)
        else:
            self._home = RunScreen(self._trial or self.session, view)
        self.notices = self._home.notices
        return self._home

    async def _switch(self, view: str = "overview") -> None:
        await self.switch_screen(self._new_home(view))
        await self._home.start()

    async def show(self, link: Link | None, others: Sequence[RunFolder] = ()) -> None:
        """Turn to another run, or for None to the start screen."""
        self._turn_to(link, others)
        await self._switch("compare" if others else "overview")

    async def _look_at_trial(self, folder: RunFolder) -> None:
        assert self.session is not None
        try:
            self._trial = Session(link_to(folder, read_only=self.session.link.read_only), in_sweep=True)
            await self._switch()
        except Refusal as error:
            self.notices.refuse(str(error))

    async def _look_at(self, first: RunFolder, *others: RunFolder) -> None:
        try:
            await self.show(link_to(first), others)
        except Refusal as error:
            self.notices.refuse(str(error))

    async def open(self, path: Path | None) -> None:
        """A config, a run or a checkpoint, or for None the demo."""
        if self._is_opening:
            self.notices.refuse("still opening the last one")
            return
        if self._trial is not None and self._trains_here():
            self.notices.refuse("the sweep trains here: open that once it has ended, or in another terminal")
            return
        self._is_opening = True
        try:
            if path is None or await should_launch(path, self._trial or self.session):
                await self._launch(path)
        except (Refusal, OSError) as error:
            self.notices.refuse("nothing was opened")
            await confirm("That cannot be opened", str(error))
        finally:
            self._is_opening = False

    async def _launch(self, path: Path | None, *, fresh: bool = False) -> None:
        if self.session is not None and self.session.trains_here:
            if not self.session.send("quit"):
                return
            self.notices.tell("saving this run first …")
            while self.session.trains_here:  # it may be stuck in a step, so the keys must work meanwhile
                await self.take_key(_POLL_SECONDS)
        if self._leaving_since is not None:
            return
        self.notices.tell(f"starting {catalog.shown(path) if path else 'the demo'} …")
        self._home.redraw()
        link = await asyncio.to_thread(self.host.launch, path, fresh=fresh)
        await self.show(link)
        if not link.attached or path is None:
            return
        if (status := link.status()).live:
            self.notices.tell(f"attached: {link.folder} is already training")
        elif path.suffix not in catalog.CONFIG_ENDINGS:
            self.notices.tell(f"nothing to continue: {link.folder} has {status.state}")
        else:
            title = f"{path.name} has been trained already"
            text = f"Its run {link.folder} has {status.state}, and is shown here."
            if await confirm(title, text, "train it again, in a new run"):
                await self._launch(path, fresh=True)

    async def action_open(self, path: str | None = None) -> None:
        if chosen := Path(path) if path else await PathPicker(self.session).ask():
            await self.open(chosen)

    async def action_back(self) -> None:
        if self._trial is not None:
            self._trial = None
            await self._switch()
        elif self._came_from_start:
            await self.show(None)

    def _trains_here(self) -> bool:
        if self.session is not None:
            self.session.poll()  # a trial's screen does not look at the sweep
        return self.session is not None and self.session.trains_here

    def action_detach(self) -> None:
        if not self._trains_here():
            self.exit("quit")
        elif refusal := self.host.detach_refusal():
            self.notices.refuse(refusal)
        else:
            self.exit("detach")

    def action_leave(self) -> None:
        """Quit without asking. A run that trains here is saved first."""
        if self._leaving_since is None:
            self._leaving_since = time.monotonic()
            if self.session is not None and self.session.trains_here:
                self.session.send("quit")
                self.notices.tell("saving, then quitting; Ctrl+C again after 5 s leaves without waiting")
            self.set_interval(_POLL_SECONDS, self._leave_if_saved)
            self._leave_if_saved()
        elif time.monotonic() - self._leaving_since >= PATIENCE_SECONDS:
            self.exit("quit")

    def _leave_if_saved(self) -> None:
        if self.session is not None:
            self.session.poll()
        if self.session is None or not self.session.has_work_to_save:
            self.exit("quit")
