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
from tui_trainer.run import text
from tui_trainer.run.commands import Command
from tui_trainer.run.events import Level, StateChanged
from tui_trainer.run.files import FileLock, is_locked
from tui_trainer.run.folder import Identity, RunFolder
from tui_trainer.run.ledger import SEED, Ledger, editing, in_words, read_ledger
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
        self._dismissed: set[int] = set()
        self._kills: Counter[int] = Counter()
        self._edited: list[str] = []
        self.follow(folder)
        self._orders_seen = len(self._ledger.orders)
        # While nothing has finished, the cause may have been a common one that is mended now.
        failures = {trial.number for trial in self.sweep.trials if trial.state == "failed"}
        self._again = set() if self.sweep.ranking else failures

    def follow(self, folder: RunFolder) -> None:
        self.folder, self._reader = folder, SweepReader(folder)
        self._look()

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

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
            return self.is_busy
        can_add = len(self._ledger.trials) < self._ledger.total
        return can_add or any(not self._is_taken(trial) for trial in self._open_trials())

    def others_are_busy(self) -> bool:
        """By their locks, which are held a little longer than a trial's status is live."""
        return any(self._is_taken(trial) for trial in self._open_trials()) or any(
            trial.state in ("running", "paused") for trial in self.sweep.trials
        )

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
            if self._ledger.trials[number - 1].verdict and number not in self._dismissed:
                self._dismissed.add(number)
                if (
                    not self._ledger.trials[number - 1].rungs
                    or self._ledger.trials[number - 1].verdict == "dropped"
                ):
                    slot.send(Command("quit", source="the sweep"))  # one that was judged stops by itself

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
        if (taken := self._take()) is None and len(self._ledger.trials) < self._ledger.total:
            from tui_trainer.launch.groups.sweep.search import propose

            with editing(self.folder) as ledger:
                if self.leaving is None and len(ledger.trials) < ledger.total:
                    ledger.trials += propose(ledger, self._reader.read(ledger), self._identity.seed)
            self._look()
            taken = self._take()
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

    def _take(self) -> _Running | None:
        (self.folder.path / ".trials").mkdir(exist_ok=True)
        ours = {running.number for running in self._running.values()}
        for trial in self._in_order([trial for trial in self._open_trials() if trial.number not in ours]):
            if trial.state not in ("running", "paused") and (lock := self._lock_of(trial.number)).acquire(0):
                status = read_snapshot(trial.folder)  # another command may have ended it since we looked
                if trial.number in self._again or status is None or status.state != "failed":
                    self._again.discard(trial.number)
                    return _Running(trial.number, lock)
                lock.release()
        return None

    def _in_order(self, trials: list[Trial]) -> list[Trial]:
        """When all have failed alike, it tries each key's other end, and gives up if that fails too."""
        ended = [one for one in self.sweep.trials if one.is_over and one.number not in self._again]
        ended = [one for one in ended if one.state != "dropped"]
        causes = {(one.state, _FIGURES.sub("", one.cause)) for one in ended}
        if len(ended) < _ALIKE or len(causes) > 1 or ended[0].state != "failed":
            return trials
        untried = _ends(self._ledger) - {pair for one in ended for pair in one.values.items()}
        if news := [trial for trial in trials if untried & trial.values.items()]:
            return sorted(news, key=lambda trial: -len(untried & trial.values.items()))
        if not (self._running or self.others_are_busy()) and (
            trials or len(self.sweep.trials) < self.sweep.total
        ):
            cause = f"{len(ended)} trials failed alike, so the rest were not started: {ended[-1].cause}"
            self._leave(failed(f"{cause} (see {ended[-1].folder}/train.log)"), "the sweep")
        return []

    def _record(self, number: int, exited: Exited) -> None:
        folder, ending = self.folder.member("trial", number), exited.result
        status = read_snapshot(folder)
        if ending is None and exited.code and (status is None or status.live):
            self._kills[number] += 1
            # A pre-emption may reach a trial an instant before it reaches us, and is not its fault.
            if self._kills[number] == 1 or self.leaving is not None:
                self.say(f"trial {number} {_how_gone(exited.code)}, and gets another try", "warning")
                return
            ending = failed(f"its process {_how_gone(exited.code)}")
        if ending is None:
            return
        if ending.state == "failed" and (status is None or status.reason != ending.reason):
            self._write_failure(folder, status or Status(name=self._identity.name), ending)
        self._look()
        trial = self.sweep.trials[number - 1]
        if ending.ended_by == "quit_after_minutes":
            self._leave(ending, "quit_after_minutes")
        elif not trial.is_over:
            self._set_aside.add(number)
        self.say(self._line(trial), "info")

    def _write_failure(self, folder: RunFolder, status: Status, ending: Ending) -> None:
        """For a trial that could not: it was killed, or refused before it had a folder."""
        folder.path.mkdir(exist_ok=True)
        if not folder.holds_run():
            folder.write_identity(Identity.new(self._identity.name))
        status.apply(StateChanged(**ending._replace(reason=self._config.redact(ending.reason))._asdict()))
        write_status(folder, status)
        with folder.log.open("a", errors="backslashreplace") as log:
            log.write(text.printable(f"{status.reason}\n"))

    def _line(self, trial: Trial) -> str:
        goal = self.sweep.goal
        parts = [f"trial {trial.number}/{self.sweep.total} {trial.state} at step {trial.step}"]
        parts += [f"{goal.name} {text.number(trial.score)}"] if goal and trial.score is not None else []
        parts.append(in_words(trial.values))
        return "  ".join(parts) + ("" if trial.state == "finished" or not trial.cause else f": {trial.cause}")


def _ends(ledger: Ledger) -> set[tuple[str, str]]:
    axes = ((key, axis.choices) for key, axis in ledger.axes.items() if key != SEED)
    return {(key, choice) for key, choices in axes for choice in (*choices[:1], *choices[-1:])}


def _how_gone(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL, as happens when it runs out of memory"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with code {code}"
