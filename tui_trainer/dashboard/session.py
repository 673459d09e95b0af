"""One run as the dashboard holds it: status, history, the runs laid over it, and what we asked of it."""

import time
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tui_trainer.dashboard.actions import Action
from tui_trainer.dashboard.notices import Notices
from tui_trainer.errors import Refusal
from tui_trainer.run.commands import parse_command
from tui_trainer.run.events import Launched
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.link import Link
from tui_trainer.run.read.liveness import Watch
from tui_trainer.run.status import Status

if TYPE_CHECKING:
    from tui_trainer.dashboard.data.history import History


def label_of(folder: RunFolder) -> str:
    """`runs/demo/003` is `demo/003`."""
    path = folder.path
    return f"{path.parent.name}/{path.name}" if path.name.removeprefix("fold-").isdecimal() else path.name


def _history_of(folder: RunFolder) -> "History":
    from tui_trainer.dashboard.data.history import History  # NumPy waits until the first frame is out

    return History(folder)


class Overlay:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.label = label_of(folder)
        self.watch = Watch(folder)
        self.status = Status()  # read only while it is on show

    @cached_property
    def history(self) -> "History":
        return _history_of(self.folder)


class Session:
    def __init__(self, link: Link, others: Sequence[RunFolder] = ()) -> None:
        self.link = link
        self.folder = link.folder
        self.overlays = [Overlay(folder) for folder in dict.fromkeys(others) if folder != link.folder]
        self.notices = Notices()
        self.status = Status()
        self.problems: dict[str, str] = {}  # why the status or the history cannot be read
        self._history: History | None = None
        self.poll()

    @property
    def label(self) -> str:
        return label_of(self.folder)

    @property
    def history(self) -> "History":
        self._history = self._history or _history_of(self.folder)
        return self._history

    @property
    def histories(self) -> list["History"]:
        return [self.history, *(overlay.history for overlay in self.overlays)]

    @property
    def trains_here(self) -> bool:
        return self.status.live and not self.link.attached

    @property
    def has_work_to_save(self) -> bool:
        return self.trains_here and self.status.state != "starting"

    @property
    def config(self) -> dict[str, Any]:
        launched = self.history.facts.latest(Launched)
        return {**(launched.config if launched else {}), **self.status.settings}

    def poll(self) -> None:
        try:
            self.status = self.link.status()
            self.problems.pop("status", None)
        except (Refusal, OSError) as error:
            self.problems["status"] = str(error)
        self.notices.settle(self.status)
        if self.status.fold is not None and (fold := self.link.folder.fold(self.status.fold)) != self.folder:
            self._show_fold(fold)

    def _show_fold(self, fold: RunFolder) -> None:
        """A cross-validation shows the fold under way, with the others laid over it."""
        known = {overlay.folder: overlay for overlay in self.overlays}
        known |= {other: Overlay(other) for other in self.link.folder.folds() if other not in known}
        self.overlays = [overlay for folder, overlay in known.items() if folder != fold]
        self.folder, self._history = fold, None

    def read(self, seconds: float) -> bool:
        """Read journals for about this long. True if there is more to read."""
        deadline, behind = time.monotonic() + seconds, False
        self.problems.pop("history", None)
        for history in self.histories:
            try:
                history.read(deadline)
                behind = behind or not history.caught_up
            except Refusal as error:
                self.problems["history"] = str(error)
        return behind

    def toggle_overlay(self, folder: RunFolder) -> None:
        kept = [overlay for overlay in self.overlays if overlay.folder != folder]
        self.overlays = kept if len(kept) < len(self.overlays) else [*kept, Overlay(folder)]

    def refusal(self, command: str) -> str | None:
        """Why the run cannot be asked for this, if it cannot."""
        if self.link.read_only:
            return "this dashboard is read-only"
        if not self.status.live:
            return f"the run is not training: its state is {self.status.state}"
        return None if command in self.status.actions else f"this run does not offer {command}"

    def allows(self, command: str) -> bool:
        """Says why, if it does not."""
        if refusal := self.refusal(command):
            self.notices.refuse(refusal)
        return refusal is None

    def offered(self, actions: Iterable[Action]) -> list[Action]:
        return [action for action in actions if not (action.command and self.refusal(action.command))]

    def send(self, *words: str) -> bool:
        """Ask the run for something, and say so. False if it could not be asked."""
        if not self.allows(words[0]):
            return False
        try:
            command = parse_command(words, "key")
            self.link.send(command)
        except Refusal as error:
            self.notices.refuse(str(error))
            return False
        self.notices.ask(command)
        return True
