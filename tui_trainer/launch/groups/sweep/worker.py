"""One command's share of a sweep: it takes trials that nobody has, and runs them in its slots."""

import contextlib
import re
import signal
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from typing import NamedTuple

from tui_trainer.config import Config
from tui_trainer.launch.groups.sweep.slots import Exited, Slot
from tui_trainer.launch.groups.sweep.trial import Assignment
from tui_trainer.launch.resolve.choosing import edited_sources
from tui_trainer.launch.summary import trial_line
from tui_trainer.run import text
from tui_trainer.run.commands import Command
from tui_trainer.run.events import Level, StateChanged
from tui_trainer.run.files import FileLock, is_locked
from tui_trainer.run.folder import Identity, RunFolder
from tui_trainer.run.ledger import SEED, Ledger, editing, read_ledger
from tui_trainer.run.outcome import LEFT, Ending, failed, finished, left_by, stopped_by
from tui_trainer.run.read.sweep import SweepReader, Trial
from tui_trainer.run.status import Status, read_snapshot, write_status

_ROUND_SECONDS = 0.2
_ALIKE = 3  # failures, before the cause is taken to be common to all
_FIGURES = re.compile(r"0x[0-9a-f]+|[\d.]+(e-?\d+)?")


class _Running(NamedTuple):
    number: int
    lock: FileLock  # held until the outcome is recorded, and gone at once when this process is


class Worker:
    def __init__(self, folder: RunFolder, config: Config, slots: list[Slot]) -> None:
        """`config` is the sweep's own."""
        self.say: Callable[[str, Level], None] = lambda *_: None
        self.paused = False
        self.leaving: Ending | None = None  # it takes no more trials
        self._config, self._slots, self._identity = config, slots, folder.read_identity()
        self._running: dict[Slot, _Running] = {}
        self._set_aside: set[int] = set()  # they were quit by themselves, and wait for the next launch
        self._dismissed: set[int] = set()  # they have been told of their verdict
        self._again: set[int] = set()  # they failed in an earlier launch
        self._kills: Counter[int] = Counter()
        self._edited: list[str] = []
        self.follow(folder)
        self._orders_seen = len(self._ledger.orders)

    def retry_failures(self) -> None:
        """While nothing has finished, their cause may be a common one that has been mended."""
        if not self.sweep.ranking:
            self._again = {trial.number for trial in self.sweep.trials if trial.state == "failed"}

    def share_pause(self) -> None:
        """For a command that joins. The orders alone may be those of a leader that was killed."""
        actions = [one.action for one in self._ledger.orders if one.action in ("pause", "continue")]
        status = read_snapshot(self.folder)
        self.paused = actions[-1:] == ["pause"] and status is not None and status.state == "paused"

    def follow(self, folder: RunFolder) -> None:
        self.folder, self._reader = folder, SweepReader(folder)
        self._look()

    def obey(self, command: Command) -> None:
        """`save`, `pause`, `continue`, `stop` or `quit`, for the trials of this command."""
        if command.action in ("stop", "quit"):
            self._leave((stopped_by if command.action == "stop" else left_by)(command.source), command.source)
            return
        if command.action != "save":
            self.paused = command.action == "pause"
        for slot in self._running:
            slot.send(command)

    def round(self) -> None:
        """Waits a moment, or until a trial ends."""
        self._follow_orders()
        if self.leaving is None and not self.paused:
            for slot in (slot for slot in self._slots if slot not in self._running):
                if not self._start_in(slot):
                    break
        wait([slot.line for slot in self._running], _ROUND_SECONDS)
        for slot, (number, lock) in list(self._running.items()):
            if (exited := slot.poll()) is not None:
                self._record(number, exited)
                lock.release()
                del self._running[slot]
        self._look()

    def has_work(self) -> bool:
        """Under way here, or still to be taken."""
        if self._running or self.leaving is not None:
            return bool(self._running)
        can_add = len(self._ledger.trials) < self._ledger.total
        return can_add or any(not self._is_taken(trial) for trial in self._open_trials())

    def others_are_busy(self) -> bool:
        """A trial that was resumed by hand takes no orders, so nobody who leaves waits for it."""
        if self.leaving is not None:
            return any(is_locked(self._lock_of(trial.number).path) for trial in self._open_trials())
        return any(map(self._is_taken, self._open_trials()))

    def ending(self) -> Ending:
        """Once there is no work."""
        self._look()
        sweep, leaving = self.sweep, self.leaving
        if leaving is not None:
            return leaving._replace(exit_code=LEFT) if not (leaving.exit_code or sweep.ranking) else leaving
        if left := [trial.number for trial in sweep.trials if not trial.is_over]:
            return Ending("interrupted", f"trial {text.some_of(left)} can be continued", LEFT, "quit")
        if any(trial.state == "finished" for trial in sweep.trials):
            return finished("limit", "no trial is left")
        return failed(f"no trial has finished; trial 1 {sweep.trials[0].state}: {sweep.trials[0].cause}")

    def _look(self) -> None:
        self._ledger = read_ledger(self.folder)
        self.sweep = self._reader.read(self._ledger)

    def _leave(self, ending: Ending, source: str) -> None:
        """A trial that is cut short is saved and not ranked, since its score would not be comparable."""
        if self.leaving is None:
            self.leaving = ending
            for slot in self._running:
                slot.send(Command("quit", source=source))

    def _follow_orders(self) -> None:
        for command in self._ledger.orders[self._orders_seen :]:
            self.obey(command)
        self._orders_seen = len(self._ledger.orders)
        for slot, (number, _) in self._running.items():
            entry = self._ledger.trials[number - 1]
            stops_by_itself = entry.verdict == "pruned" and entry.rungs  # it is the one that was judged
            if entry.verdict and not stops_by_itself and number not in self._dismissed:
                self._dismissed.add(number)
                slot.send(Command("quit", source="the sweep"))

    def _open_trials(self) -> Iterator[Trial]:
        for trial in self.sweep.trials:
            is_open = not trial.is_over or (trial.state == "failed" and trial.number in self._again)
            if is_open and trial.number not in self._set_aside:
                yield trial

    def _lock_of(self, number: int) -> FileLock:
        return FileLock(self.folder.path / ".trials" / str(number))

    def _is_taken(self, trial: Trial) -> bool:
        return bool(is_locked(self._lock_of(trial.number).path)) or trial.state in ("running", "paused")

    def _start_in(self, slot: Slot) -> bool:
        """False if there is nothing to take."""
        trials, alike = list(self._open_trials()), self._failed_alike()
        if alike:
            trials = _at_other_ends(trials, alike, self._ledger)
            if not (trials or self._running or self.others_are_busy()) and self.has_work():
                cause = f"{len(alike)} trials failed alike, so the rest were not started: {alike[-1].cause}"
                self._leave(failed(f"{cause} (see {alike[-1].folder}/train.log)"), "the sweep")
        if (taken := self._take(trials)) is None and not alike and self._add_setting():
            taken = self._take(list(self._open_trials()))
        if taken is None:
            return False
        if (edited := edited_sources(self._identity, self._config)) != self._edited:
            self._edited, names = edited, ", ".join(edited or self._edited)
            self.say(
                f"{names} changed, and trial {taken.number} and those after it use the new code", "warning"
            )
        self._running[slot] = taken
        slot.send(Assignment(self.folder.path, taken.number, self._slots.index(slot)))
        return True

    def _take(self, trials: list[Trial]) -> _Running | None:
        (self.folder.path / ".trials").mkdir(exist_ok=True)
        for trial in trials:
            if not self._is_taken(trial) and (lock := self._lock_of(trial.number)).acquire(0):
                status = read_snapshot(trial.folder)  # it may have failed elsewhere since we looked
                if trial.number in self._again or status is None or status.state != "failed":
                    return _Running(trial.number, lock)
                lock.release()
        return None

    def _add_setting(self) -> bool:
        """A search picks one only when a slot is free, so that it knows as much as it can."""
        if len(self._ledger.trials) >= self._ledger.total:
            return False
        from tui_trainer.launch.groups.sweep.search import propose

        with editing(self.folder) as ledger:
            if len(ledger.trials) < ledger.total:
                ledger.trials += propose(ledger, self._reader.read(ledger), self._identity.seed)
        self._look()
        return True

    def _failed_alike(self) -> list[Trial]:
        """The failures, if they are several, have one cause, and no trial has come further."""
        trials = [
            one for one in self.sweep.trials if one.number not in self._again and one.state != "dropped"
        ]
        ended = [one for one in trials if one.is_over]
        causes = {(one.state, _FIGURES.sub("", one.cause)) for one in ended}
        if len(ended) < _ALIKE or len(causes) > 1 or ended[0].state != "failed":
            return []
        return [] if max(one.step for one in trials) > max(one.step for one in ended) else ended

    def _record(self, number: int, exited: Exited) -> None:
        folder, ending = self.folder.member("trial", number), exited.result
        status = read_snapshot(folder)
        if ending is None and not (status and status.state in ("finished", "diverged")):
            self._kills[number] += 1
            # A pre-emption may reach a trial an instant before it reaches us, and is not its fault.
            if self._kills[number] == 1 or self.leaving is not None:
                self.say(f"trial {number} {_how_gone(exited.code)}, and gets another try", "warning")
                return
            ending = failed(f"its process {_how_gone(exited.code)}")
        self._again.discard(number)
        if not isinstance(ending, Ending):
            return
        if ending.state == "failed" and (status is None or status.reason != ending.reason):
            self._write_failure(folder, status or Status(name=self._identity.name), ending)
        self._look()
        trial = self.sweep.trials[number - 1]
        if ending.ended_by == "quit_after_minutes":
            self._leave(ending, "quit_after_minutes")
        elif not trial.is_over:
            self._set_aside.add(number)
        self.say(f"trial {number}/{self.sweep.total} {trial_line(trial, self.sweep)}", "info")

    def _write_failure(self, folder: RunFolder, status: Status, ending: Ending) -> None:
        """For a trial that could not: it was killed, or refused before it had a folder."""
        folder.path.mkdir(exist_ok=True)
        if not folder.holds_run():
            folder.write_identity(Identity.new(self._identity.name))
        status.apply(StateChanged(**ending._replace(reason=self._config.redact(ending.reason))._asdict()))
        write_status(folder, status)
        with folder.log.open("a", errors="backslashreplace") as log:
            log.write(text.printable(f"{status.reason}\n"))


def _at_other_ends(trials: list[Trial], failures: list[Trial], ledger: Ledger) -> list[Trial]:
    """Those with a key's first or last choice that has not failed yet. One choice may be the cause."""
    axes = ((key, axis.choices) for key, axis in ledger.axes.items() if key != SEED)
    untried = {(key, choice) for key, choices in axes for choice in (*choices[:1], *choices[-1:])}
    untried -= {pair for trial in failures for pair in trial.values.items()}
    news = [trial for trial in trials if untried & trial.values.items()]
    return sorted(news, key=lambda trial: -len(untried & trial.values.items()))


def _how_gone(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL, as happens when it runs out of memory"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with code {code}"
