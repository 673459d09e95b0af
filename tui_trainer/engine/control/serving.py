"""Carries out commands between two steps, and answers each one."""

from collections.abc import Callable

from tui_trainer.config import parse_settings
from tui_trainer.engine.checkpoints.checkpointer import Keeper
from tui_trainer.engine.control.inbox import Interrupted
from tui_trainer.engine.control.steering import Steering
from tui_trainer.engine.control.timeline import Timeline
from tui_trainer.engine.epochs import Epochs
from tui_trainer.engine.job import Job
from tui_trainer.errors import Refusal
from tui_trainer.run import text
from tui_trainer.run.commands import Command, parse_command, parse_rate
from tui_trainer.run.events import StateChanged

_PAUSE_SECONDS = 0.1


class Control:
    """`stop` and `quit` are only noted. They are answered when the run has ended."""

    def __init__(
        self, job: Job, keeper: Keeper, steering: Steering, timeline: Timeline, epochs: Epochs
    ) -> None:
        self._job, self._keeper, self._steering = job, keeper, steering
        self._timeline, self._epochs = timeline, epochs
        self._paused = False
        self._may_be_apart = False  # an evaluation failed, perhaps on this rank alone
        self.vet: Callable[[Command], None] = lambda _: None  # may raise `Refusal`
        self.stop: Command | None = None
        self.quit: Command | None = None

    def serve(self) -> None:
        """Returns when there is nothing more to do and the run is not paused, or at a `quit`."""
        inbox = self._job.inbox
        inbox.refresh()
        while True:
            while inbox.pending and self.quit is None:
                self.carry_out(inbox.pending.popleft())
            if not self._paused or self.quit or self.stop:
                return
            self._keeper.save_if_due()
            inbox.wait(_PAUSE_SECONDS)
            self._job.progress.restart_clock()

    def carry_out(self, command: Command) -> None:
        try:
            parse_command([command.action, *command.arguments], command.source)
            self.vet(command)
            answer = self._do(command)
        except Refusal as refusal:
            if self._may_be_apart:
                raise
            self._job.reporter.answer(command, str(refusal), ok=False)
        else:
            if answer is not None:
                self._job.reporter.answer(command, answer)

    def _do(self, command: Command) -> str | None:
        match command.action:
            case "save":
                self._keeper.save(asked_by=command)
            case "lr":
                return self._change_rate(command.arguments[0])
            case "set":
                return self._change_settings(command.arguments)
            case "pause" | "continue":
                return self._pause(command.action == "pause")
            case "eval":
                return self.evaluate_now()
            case "rewind":
                self._timeline.rewind(self._saved_step(command.arguments[0]))
                return f"back at step {self._job.progress.step}"
            case "pin" | "unpin":
                return self._pin(self._saved_step(command.arguments[0]), command.action == "pin")
            case "stop":
                if self.stop is not None:
                    return "the run is already stopping"
                self.stop = command
            case "quit":
                self.quit = command
        return None

    def _saved_step(self, argument: str) -> int:
        steps = self._keeper.with_store(lambda store: {str(step): step for step in sorted(store.infos)})
        if (step := steps.get(argument.lstrip("0") or "0")) is None:
            raise Refusal(f"step {argument} has no checkpoint; these steps do: {', '.join(steps) or 'none'}")
        return step

    def _pin(self, step: int, pinned: bool) -> str:
        self._keeper.with_store(lambda store: store.pin(step, pinned))
        return f"step {step} is {'kept for good' if pinned else 'rotated like any other'}"

    def _change_rate(self, argument: str) -> str:
        job, steering = self._job, self._steering
        before = job.rate.at(job.progress.step + 1)
        if argument == "undo":
            steering.undo_rate()
        else:
            number, is_factor = parse_rate(argument)
            if not is_factor and not before:
                raise Refusal("the scheduler's rate is 0, and no factor can raise that")
            steering.scale_rate(number if is_factor else number / before)
        steering.publish()
        return f"the rate went from {text.rate(before)} to {text.rate(job.reporter.next_lr)}"

    def _change_settings(self, pairs: tuple[str, ...]) -> str:
        values = parse_settings(pairs)
        self._steering.change_settings(values)
        self._steering.publish()
        return ", ".join(
            f"{key} is now {'null' if value is None else value}" for key, value in values.items()
        )

    def _pause(self, paused: bool) -> str:
        job = self._job
        if paused == self._paused:
            return "the run is already paused" if paused else "the run is not paused"
        self._paused = paused
        job.progress.clock()
        job.reporter.emit(StateChanged(state="paused" if paused else "running"))
        return f"{'paused at' if paused else 'going on from'} step {job.progress.step}"

    def evaluate_now(self) -> str:
        if not self._job.data.val:
            raise Refusal("there is no data.val to evaluate")
        try:
            values = self._epochs.evaluate("request", self._job.data.val)
        except Interrupted:
            raise Refusal("the evaluation gave way to quit") from None
        except Exception:
            self._may_be_apart = self._job.ranks.size > 1
            if not self._may_be_apart:
                self._keeper.save_now()  # the step before is whole
            raise
        self._keeper.unsaved = True
        return text.figures(values)
