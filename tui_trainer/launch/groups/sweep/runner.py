"""The command that has a sweep's lock. Besides its share of the trials it keeps the status and the tables."""

import signal
from collections.abc import Sequence

from tui_trainer.errors import Refusal
from tui_trainer.launch.groups.group import GroupRunner
from tui_trainer.launch.groups.sweep.tables import write_tables
from tui_trainer.launch.groups.sweep.worker import Worker
from tui_trainer.launch.resolve.claim import Claim, writing_to
from tui_trainer.run.commands import Action, Command, parse_command
from tui_trainer.run.events import NewBest, StateChanged
from tui_trainer.run.ledger import editing
from tui_trainer.run.outcome import Ending
from tui_trainer.run.read.sweep import SweepReader
from tui_trainer.run.status import Members, Status
from tui_trainer.run.write.writer import Listener

_ACTIONS: tuple[Action, ...] = ("save", "pause", "continue", "drop", "stop", "quit")


class SweepRunner(GroupRunner):
    def __init__(self, worker: Worker, claim: Claim, listeners: Sequence[Listener], began: float) -> None:
        super().__init__(claim, listeners, began)
        self._worker = worker
        self._tabled: object = None
        worker.say = self.writer.say
        worker.follow(self.folder)
        self.writer.refine = self._with_trials

    def _train_all(self) -> Ending:
        worker = self._worker
        self._watch(judges=False)  # each trial judges itself
        self._accept()
        self.writer.emit(StateChanged(state="paused" if worker.paused else "running"))
        with writing_to(self.folder.path):
            while worker.has_work() or self._waits_for_others():
                while not self.writer.commands.empty():
                    self._carry_out(self.writer.commands.get())
                worker.round()
                self._write_tables()
            ending = worker.ending()
            self._tabled = None
            self._write_tables()
        self.writer.move_to(self.status().step)
        return ending

    def _clean_up(self, ending: Ending) -> None:
        """After a fault of its own, no trial may go on behind a dashboard that stays open."""
        self._worker.obey(Command("quit", source="the sweep"))

    def _waits_for_others(self) -> bool:
        """It stays to the end, to take over what another command loses. A signal is for this one alone."""
        leaving = self._worker.leaving
        return (leaving is None or leaving.ended_by in ("stop", "quit")) and self._worker.others_are_busy()

    def _write_tables(self) -> None:
        sweep = self._worker.sweep
        if (states := [trial.state for trial in sweep.trials]) != self._tabled:
            try:
                write_tables(self.folder, sweep)
            except OSError as error:
                self.writer.alert("tables", f"trials.csv and ranking.csv are out of date: {error.strerror}")
            else:
                self.writer.alert("tables", None)
                self._tabled = states
            self.folder.keep(self.folder.ledger)

    def _carry_out(self, command: Command) -> None:
        try:
            parse_command([command.action, *command.arguments], command.source)
            answer = self._drop(command) if command.action == "drop" else self._order(command)
        except Refusal as refusal:
            self.writer.answer(command, str(refusal), ok=False)
            return
        if command.action in ("stop", "quit"):
            self._unanswered[command.id] = command
        else:
            self.writer.answer(command, answer)

    def _order(self, command: Command) -> str:
        if command.action not in _ACTIONS:
            trial = self.folder.member("trial", 1)
            raise Refusal(f"a sweep takes {', '.join(_ACTIONS)}; send this to a trial, such as {trial}")
        if command.source in signal.Signals.__members__:
            self._worker.obey(command)
        else:
            with editing(self.folder) as ledger:
                ledger.orders.append(command)
        if command.action in ("pause", "continue"):
            self.writer.emit(StateChanged(state="paused" if command.action == "pause" else "running"))
        return f"the running trials are asked to {command.action}"

    def _drop(self, command: Command) -> str:
        number = int(command.arguments[0])
        with editing(self.folder) as ledger:
            trials = SweepReader(self.folder).read(ledger).trials
            if not 1 <= number <= len(trials):
                raise Refusal(f"there is no trial {number}; so far they are numbered 1 to {len(trials)}")
            if (trial := trials[number - 1]).is_over:
                raise Refusal(f"trial {number} is over: its state is {trial.state}")
            entry = ledger.trials[number - 1]
            entry.verdict, entry.cause = "dropped", f"dropped by {command.source}"
        return f"trial {number} is dropped"

    def _with_trials(self, status: Status) -> Status:
        """Its steps and seconds are those of all trials, and its best is the best setting's mean."""
        sweep = self._worker.sweep
        status.show_members(Members("trial", list(range(1, sweep.total + 1)), None))
        status.step = sum(trial.step for trial in sweep.trials)
        status.seconds = sum(trial.seconds for trial in sweep.trials)
        status.actions, status.activity = (_ACTIONS, sweep.tally) if status.live else ((), "")
        stalled = [trial for trial in sweep.trials if trial.stall] if status.live else []
        status.stalled = bool(stalled)
        status.alerts |= {f"trial {one.number}": f"trial {one.number} {one.stall}" for one in stalled}
        status.monitor, status.best = sweep.goal and sweep.goal.name, None
        if sweep.goal and sweep.best:
            status.best = NewBest(epoch=0, name=sweep.goal.name, value=sweep.ranking[0].mean)
        return status
