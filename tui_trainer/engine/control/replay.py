"""Repeats what was done to a run by hand, each change at its step."""

import contextlib
import inspect
from collections import deque
from dataclasses import dataclass

import msgspec

from tui_trainer.engine.checkpoints.checkpointer import Checkpointer
from tui_trainer.engine.control.serving import Control
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.epochs import Epochs
from tui_trainer.engine.inbox import Interrupted
from tui_trainer.engine.overrides import Overrides
from tui_trainer.engine.progress import Progress
from tui_trainer.engine.start import Script
from tui_trainer.errors import Refusal
from tui_trainer.run.commands import Action, Command
from tui_trainer.run.events import Evaluated, Steered
from tui_trainer.run.journal import surviving_events
from tui_trainer.run.outcome import THE_REPLAY

REPLAY_ACTIONS: tuple[Action, ...] = ("save", "pause", "continue", "quit", "pin", "unpin", "profile")


@dataclass(eq=False)
class Replay:
    env: Environment
    script: Script
    overrides: Overrides
    control: Control
    progress: Progress
    epochs: Epochs
    checkpointer: Checkpointer

    def __post_init__(self) -> None:
        self._cues: deque[Steered | Evaluated] | None = None
        self._ended = False

    def play(self) -> None:
        """Called before and after each step's evaluation."""
        progress, script = self.progress, self.script
        if self._cues is None:
            self._cues = self._cues_to_come()
        while self._cues and self._is_due(cue := self._cues[0]):
            if isinstance(cue, Steered):
                self.overrides.take_over(self._with_defaults(cue))
                self.overrides.publish()
            elif cue.step == progress.step:
                try:
                    self.control.evaluate_now()
                except Interrupted:
                    return  # the next launch does it again
            self._cues.popleft()
        at_end = (progress.step, progress.epoch) >= (script.last_step, script.last_epoch)
        if at_end and self.epochs.settled and not self._ended:
            self._ended = True
            self.control.request_end(Command(script.last_action, source=THE_REPLAY))

    def _cues_to_come(self) -> deque[Steered | Evaluated]:
        """Of those of the step that a resume begins at, a change may be repeated, but no evaluation."""
        step = self.progress.step
        with contextlib.suppress(OSError):
            self.env.reporter.sync()  # so that the journal has the line that this launch is on
        done = self.checkpointer.with_store(
            lambda store: sum(
                isinstance(event, Evaluated) and (event.cause, event.step) == ("request", step)
                for event in surviving_events(store.folder.journal, [Evaluated])
            )
        )
        cues = deque(cue for cue in self.script.cues if cue.step >= step)
        while done and cues:
            done -= isinstance(cues.popleft(), Evaluated)
        return cues

    def _with_defaults(self, cue: Steered) -> Steered:
        """For arguments that a later launch left out: our optimizer was built with the first launch's."""
        defaults = {
            key: argument.default
            for learner in self.overrides.learners
            for name, argument in inspect.signature(type(learner.optimizer)).parameters.items()
            if cue.settings.get(key := f"{learner.rate.optimizer_key}.{name}", 0) is None
            and isinstance(argument.default, int | float)
        }
        return msgspec.structs.replace(cue, settings=cue.settings | defaults)

    def _is_due(self, cue: Steered | Evaluated) -> bool:
        progress = self.progress
        if isinstance(cue, Evaluated):
            return (cue.step, True) <= (progress.step, self.epochs.settled)
        return (cue.step, cue.epoch, cue.settled) <= (progress.step, progress.epoch, self.epochs.settled)


def refuse_steering(command: Command) -> None:
    if command.action in ("save", "pin", "unpin", "profile"):
        return
    if command.source == "callback":
        raise Refusal("a replay follows the journal, which has what came of this")
    if command.action not in REPLAY_ACTIONS:
        raise Refusal("a replay takes no steering")
