"""Repeats what was done to a run by hand, each change at its step."""

import contextlib
import inspect
from collections import deque

import msgspec

from tui_trainer.engine.control.serving import Control
from tui_trainer.engine.control.steering import Steering
from tui_trainer.engine.job import Job
from tui_trainer.engine.origin import Script
from tui_trainer.errors import Refusal
from tui_trainer.run.commands import Command
from tui_trainer.run.events import Evaluated, Steered
from tui_trainer.run.read.lineage import surviving_events


class Replay:
    def __init__(self, script: Script, job: Job, steering: Steering, control: Control) -> None:
        self._script, self._job, self._steering, self._control = script, job, steering, control
        self._cues: deque[Steered | Evaluated] | None = None
        self._ended = False
        control.vet = _refuse_steering

    def play(self) -> None:
        """Called before and after each step's evaluation."""
        progress, script = self._job.progress, self._script
        if self._cues is None:
            self._cues = self._cues_to_come()
        while self._cues and self._is_due(cue := self._cues[0]):
            if isinstance(cue, Steered):
                self._steering.take_over(self._with_defaults(cue))
                self._steering.publish()
            elif cue.step == progress.step:
                try:
                    self._control.evaluate_now()
                except Refusal:
                    if any(command.action == "quit" for command in self._job.inbox.pending):
                        return  # it gave way, and the next launch does it again
                    raise
            self._cues.popleft()
        at_end = (progress.step, progress.epoch) >= (script.last_step, script.last_epoch)
        if at_end and not progress.owed and not self._ended:
            self._ended = True
            setattr(self._control, script.last_action, Command(script.last_action, source="the replay"))

    def _cues_to_come(self) -> deque[Steered | Evaluated]:
        """Of those of the step that a resume begins at, a change may be repeated, but no evaluation."""
        job, step = self._job, self._job.progress.step
        with contextlib.suppress(OSError):
            job.reporter.sync()  # so that the journal has the line that this launch is on
        done = job.ranks.share(
            lambda: sum(
                isinstance(event, Evaluated) and (event.cause, event.step) == ("request", step)
                for event in surviving_events(job.folder.journal, [Evaluated])
            )
        )
        cues = deque(cue for cue in self._script.cues if cue.step >= step)
        while done and cues:
            done -= isinstance(cues.popleft(), Evaluated)
        return cues

    def _with_defaults(self, cue: Steered) -> Steered:
        """For arguments that a later launch left out: our optimizer was built with the first launch's."""
        arguments = inspect.signature(type(self._job.optimization.optimizer)).parameters
        defaults = {
            key: argument.default
            for name, argument in arguments.items()
            if cue.settings.get(key := f"optimizer.{name}", 0) is None
            and isinstance(argument.default, int | float)
        }
        return msgspec.structs.replace(cue, settings=cue.settings | defaults)

    def _is_due(self, cue: Steered | Evaluated) -> bool:
        progress = self._job.progress
        if isinstance(cue, Evaluated):
            return (cue.step, True) <= (progress.step, not progress.owed)
        return (cue.step, cue.epoch, cue.settled) <= (progress.step, progress.epoch, not progress.owed)


def _refuse_steering(command: Command) -> None:
    if command.action in ("save", "pin", "unpin"):
        return
    if command.source == "callback":
        raise Refusal("a replay follows the journal, which has what came of this")
    if command.action not in ("quit", "pause", "continue"):
        raise Refusal("a replay takes no steering")
