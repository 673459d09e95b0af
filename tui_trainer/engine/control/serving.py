"""Carries out commands between two steps, and answers each one."""

from collections.abc import Callable
from dataclasses import dataclass

from tui_trainer.config import parse_settings
from tui_trainer.engine.checkpoints.checkpointer import Checkpointer
from tui_trainer.engine.control.timeline import Timeline
from tui_trainer.engine.data.feed import Feed
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.epochs import Epochs
from tui_trainer.engine.inbox import Interrupted
from tui_trainer.engine.overrides import Overrides
from tui_trainer.engine.profiling import Profiler
from tui_trainer.engine.progress import Progress
from tui_trainer.errors import Refusal
from tui_trainer.run import text
from tui_trainer.run.commands import Command, parse_command
from tui_trainer.run.events import StateChanged
from tui_trainer.run.outcome import Ending

_PAUSE_SECONDS = 0.1


@dataclass(eq=False)
class Control:
    env: Environment
    overrides: Overrides
    epochs: Epochs
    val: dict[str, Feed]
    progress: Progress
    checkpointer: Checkpointer
    timeline: Timeline
    vet: Callable[[Command], None] = lambda _: None  # may raise `Refusal`

    def __post_init__(self) -> None:
        self.profiler = Profiler(self.env, self.progress)
        self._paused = False
        self._may_be_apart = False  # an evaluation failed, perhaps on this rank alone
        self._requests: dict[str, Command] = {}  # to `stop` and to `quit`, answered when the run has ended

    def serve(self) -> Command | None:
        """Returns when nothing is left to do and the run is not paused: with a `quit` or `stop`, if any."""
        inbox, requests = self.env.inbox, self._requests
        inbox.refresh()
        while True:
            while inbox.pending and "quit" not in requests:
                self._carry_out(inbox.pending.popleft())
            if requests or not self._paused:
                return requests.get("quit") or requests.get("stop")
            self.checkpointer.save_if_due()
            inbox.wait(_PAUSE_SECONDS)
            self.progress.restart_clock()
            self.env.timer.restart()

    def request_end(self, command: Command) -> None:
        self._requests[command.action] = command

    def take_quit(self) -> Command:
        """The one that an evaluation gave way to."""
        self.request_end(command := next(one for one in self.env.inbox.pending if one.action == "quit"))
        self.env.inbox.pending.remove(command)
        return command

    def answer_the_rest(self, ending: Ending) -> None:
        step = self.progress.step
        for command in [*self._requests.values(), *self.env.inbox.leftovers()]:
            if command.action == "quit" and ending.state != "failed":
                saved = "saved and left" if ending.state == "interrupted" else f"the run had {ending.state}"
                self.env.reporter.answer(command, f"{saved} at step {step}")
            elif command.action == "stop" and ending.state == "finished":
                self.env.reporter.answer(command, f"finished at step {step}")
            else:
                self.env.reporter.answer(command, f"not carried out: {ending.reason}", ok=False)

    def _carry_out(self, command: Command) -> None:
        self.profiler.look_away()
        try:
            parse_command([command.action, *command.arguments], command.source)
            self.vet(command)
            answer = self._do(command)
        except Interrupted:
            self.env.reporter.answer(command, "the evaluation gave way to quit", ok=False)
        except Refusal as refusal:
            if self._may_be_apart:
                raise
            self.env.reporter.answer(command, str(refusal), ok=False)
        else:
            if answer is not None:
                self.env.reporter.answer(command, answer)

    def _do(self, command: Command) -> str | None:
        """Returns the answer, or None if that comes later."""
        match command.action:
            case "save":
                self.checkpointer.save(asked_by=command)
            case "lr":
                return self._change_rate(command.arguments)
            case "set":
                return self._change_settings(command.arguments)
            case "pause" | "continue":
                return self._pause(command.action == "pause")
            case "eval":
                return self.evaluate_now()
            case "profile" if self._paused:
                raise Refusal("the run is paused, so there are no steps to profile")
            case "profile":
                self.profiler.ask(command)
            case "rewind":
                self.timeline.rewind(self._saved_step(command.arguments[0]))
                return f"back at step {self.progress.step}"
            case "pin" | "unpin":
                return self._pin(self._saved_step(command.arguments[0]), command.action == "pin")
            case "input":
                raise Refusal("only a watched script takes input")
            case "drop":
                raise Refusal("only a sweep has trials to drop")
            case "stop" if "stop" in self._requests:
                return "the run is already stopping"
            case "stop" | "quit":
                self.request_end(command)
        return None

    def _saved_step(self, argument: str) -> int:
        steps = self.checkpointer.with_store(lambda store: {str(step): step for step in sorted(store.infos)})
        if (step := steps.get(argument.lstrip("0") or "0")) is None:
            raise Refusal(f"step {argument} has no checkpoint; these steps do: {', '.join(steps) or 'none'}")
        return step

    def _pin(self, step: int, pinned: bool) -> str:
        self.checkpointer.with_store(lambda store: store.pin(step, pinned))
        return f"step {step} is {'kept for good' if pinned else 'rotated like any other'}"

    def _change_rate(self, arguments: tuple[str, ...]) -> str:
        answer = self.overrides.change_rate(*reversed(arguments))
        self.overrides.publish()
        return answer

    def _change_settings(self, pairs: tuple[str, ...]) -> str:
        values = parse_settings(pairs)
        self.overrides.change(values)
        self.overrides.publish()
        return ", ".join(
            f"{key} is now {'null' if value is None else value}" for key, value in values.items()
        )

    def _pause(self, paused: bool) -> str:
        if paused == self._paused:
            return "the run is already paused" if paused else "the run is not paused"
        self._paused = paused
        self.profiler.finish("the run was paused")
        self.progress.clock()
        self.env.reporter.emit(StateChanged(state="paused" if paused else "running"))
        return f"{'paused at' if paused else 'going on from'} step {self.progress.step}"

    def evaluate_now(self) -> str:
        if not self.val:
            raise Refusal("there is no data.val to evaluate")
        self.profiler.look_away()
        try:
            values = self.epochs.evaluate("request", self.val)
        except Interrupted:
            raise
        except Exception as error:
            self._may_be_apart = self.env.ranks.size > 1
            self.checkpointer.save_before_failing(error)
            raise
        return text.figures(values)
