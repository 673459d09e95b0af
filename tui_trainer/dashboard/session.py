"""The runs that the dashboard looks at, what it asks of one, and the line that tells the answer."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tui_trainer.dashboard.lines import Line, Span
from tui_trainer.dashboard.shortcuts import FOR_A_SCRIPT, FOR_A_TRIAL, FOR_TENSORBOARD, Shortcut, shortcuts_in
from tui_trainer.errors import Refusal
from tui_trainer.run.commands import Command, parse_command
from tui_trainer.run.events import Launched
from tui_trainer.run.folder import MEMBER_KINDS, RunFolder
from tui_trainer.run.read.reader import FolderReader, Link, RunReader
from tui_trainer.run.read.sources import reader_of
from tui_trainer.run.read.sweep import is_sweep, read_sweep
from tui_trainer.run.status import Status
from tui_trainer.run.tags import edited, read_edits

if TYPE_CHECKING:
    from tui_trainer.dashboard.data.history import History
_SHOWN_SECONDS = 6.0
_EAGER_SECONDS = 2.0


class Notices:
    """The line that answers a key: first that something was asked for, and then what happened."""

    def __init__(self) -> None:
        self.pending: dict[str, Command] = {}
        self._latest: Line = []
        self._until = self._asked = 0.0

    def ask(self, command: Command) -> None:
        self.pending[command.id] = command
        self._latest, self._asked = [], time.monotonic()

    def tell(self, text: str, seconds: float = _SHOWN_SECONDS) -> None:
        self._show([Span(" • ", "accent"), Span(text)] if text else [], seconds)

    def refuse(self, text: str) -> None:
        self._show([Span(" ✗ ", "bold bad"), Span(text, "bad")])

    def settle(self, status: Status) -> None:
        for answer in status.answers:
            if self.pending.pop(answer.id, None) is None:
                continue
            if answer.ok:
                self._show([Span(" ✓ ", "bold good"), Span(answer.text or answer.command, "good")])
            else:
                self.refuse(f"{answer.command}: {answer.text}")
        if self.pending and not status.live:
            self.refuse(f"{self._waiting()}: not carried out, as the run is {status.state}")
            self.pending.clear()

    @property
    def eager(self) -> bool:
        """Whether an answer is likely at any moment, and worth looking for often."""
        return bool(self.pending) and time.monotonic() - self._asked < _EAGER_SECONDS

    def line(self) -> Line:
        if self._latest and time.monotonic() < self._until:
            return self._latest
        if self.pending:
            return [Span(f" ○ asked: {self._waiting()} …", "warning")]
        return []

    def _waiting(self) -> str:
        return ", ".join("input" if one.action == "input" else str(one) for one in self.pending.values())

    def _show(self, line: Line, seconds: float = _SHOWN_SECONDS) -> None:
        self._latest, self._until = line, time.monotonic() + seconds


class Run:
    """A run that is looked at. Its status is read by `poll`, and its journal only once a view asks."""

    def __init__(self, reader: RunReader) -> None:
        self.reader, self.status = reader, Status()
        self._history: History | None = None

    @property
    def folder(self) -> RunFolder:
        return self.reader.folder

    def poll(self) -> None:
        if self.status.live or self.folder.foreign:
            with contextlib.suppress(Refusal, OSError):
                self.status = self.reader.status()

    @property
    def label(self) -> str:
        """`runs/demo/003` is `demo/003`."""
        path = self.folder.path
        kind, _, number = path.name.rpartition("-")
        is_numbered = number.isdecimal() and kind in ("", *MEMBER_KINDS)
        return f"{path.parent.name}/{path.name}" if is_numbered else path.name

    @property
    def history(self) -> "History":
        if self._history is None:
            from tui_trainer.dashboard.data.history import History  # NumPy waits until the first frame is out

            self._history = History(self.reader)
        return self._history

    @property
    def config(self) -> dict[str, Any]:
        launched = self.history.facts.latest(Launched)
        config = {**(launched.config if launched else {}), **self.status.settings}
        return config | {"tags": edited(config, self._tag_edits)} if self._tag_edits else config

    @cached_property
    def _tag_edits(self) -> dict[str, bool]:
        with contextlib.suppress(Refusal):
            return {} if self.folder.foreign else read_edits(self.folder)
        return {}


def comparable(folder: RunFolder) -> RunFolder:
    """A sweep has no curves of its own, so its best trial stands for it."""
    with contextlib.suppress(Refusal):
        if is_sweep(folder) and (best := read_sweep(folder).best):
            return best.folder
    return folder


@dataclass
class ChartOptions:
    """Shared by all charts."""

    axis: str = "step"
    smoothing: str = "light"
    log: dict[str, bool] = field(default_factory=dict)  # by metric, so that training and validation agree


class Session(Run):
    """The run on show, with the runs laid over it and what we have asked of it."""

    def __init__(self, link: Link, others: Sequence[RunFolder] = (), *, in_sweep: bool = False) -> None:
        """`in_sweep` is for a trial that was opened from its sweep's screen."""
        super().__init__(link)
        self.link, self.in_sweep = link, in_sweep
        overlaid = dict.fromkeys(map(comparable, others))
        self.overlays = [Run(reader_of(one)) for one in overlaid if one != link.folder]
        self.notices, self.options = Notices(), ChartOptions()
        self.turn: str | None = None  # that the rate keys act on. None is all
        self.problems: dict[str, str] = {}  # why the status or the history cannot be read
        self.poll()

    @property
    def histories(self) -> list["History"]:
        return [run.history for run in (self, *self.overlays)]

    @property
    def names(self) -> set[str]:
        """Of the scalars that any of the runs has logged, each as the first such run calls it."""
        names: set[str] = set()
        meanings: set[str] = set()
        for history in self.histories:
            names |= {name for name in history.series if history.meaning(name) not in meanings}
            meanings.update(map(history.meaning, history.series))
        return names

    @property
    def has_epochs(self) -> bool:
        return not (self.status.watched or self.folder.foreign)

    @property
    def trains_here(self) -> bool:
        return self.status.live and not self.link.attached

    @property
    def has_work_to_save(self) -> bool:
        return self.trains_here and self.status.state != "starting"

    def poll(self) -> None:
        try:
            self.status = self.link.status()
            self.problems.pop("status", None)
        except (Refusal, OSError) as error:
            self.problems["status"] = str(error)
        self.notices.settle(self.status)
        if (members := self.status.members) is not None and members.current is not None:
            self._show_member(self.link.folder.member(members.kind, members.current))

    def _show_member(self, member: RunFolder) -> None:
        """A group of runs shows the one under way, with the others laid over it."""
        if member != self.folder:
            known = {overlay.folder: overlay for overlay in self.overlays}
            known |= {one: Run(FolderReader(one)) for one in self.link.folder.members() if one not in known}
            self.overlays = [overlay for folder, overlay in known.items() if folder != member]
            self.reader, self._history = FolderReader(member), None

    def read(self, seconds: float) -> bool:
        """Read journals for about this long. True if there is more to read."""
        deadline, behind = time.monotonic() + seconds, False
        self.problems.pop("history", None)
        for history in self.histories:
            try:
                behind |= history.read(deadline)
            except Refusal as error:
                self.problems["history"] = str(error)
        if self.folder.foreign:  # its status is of what has been read
            self.poll()
        return behind

    def toggle_overlay(self, folder: RunFolder) -> None:
        folder = comparable(folder)
        kept = [overlay for overlay in self.overlays if overlay.folder != folder]
        self.overlays = kept if len(kept) < len(self.overlays) else [*kept, Run(reader_of(folder))]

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

    def offered(self, *scopes: str) -> list[Shortcut]:
        helps = FOR_TENSORBOARD if self.folder.foreign else FOR_A_SCRIPT if self.status.watched else {}
        helps = FOR_A_TRIAL if self.in_sweep else helps
        helps = helps if self.status.turns else helps | {"next_turn": ""}
        rows = (row._replace(help=helps.get(row.call, row.help)) for row in shortcuts_in(*scopes))
        return [row for row in rows if row.help and not (row.command and self.refusal(row.command))]

    def toggle_pause(self) -> None:
        paused = self.status.state == "paused"
        for command in self.notices.pending.values():  # a second press takes back the first
            paused = {"pause": True, "continue": False}.get(command.action, paused)
        self.send("continue" if paused else "pause")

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
