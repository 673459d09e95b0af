"""Carries out commands on a watched script, one at a time, while all its ranks wait after the same step."""

import contextlib
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from tui_trainer.errors import Refusal
from tui_trainer.launch.watched.ranks import NoFurtherStep, Process, Ranks
from tui_trainer.launch.watched.recording import Recording
from tui_trainer.run import text
from tui_trainer.run.commands import Action, Command, parse_rate
from tui_trainer.run.events import CheckpointInfo, Checkpoints, StateChanged
from tui_trainer.run.files import link_whole
from tui_trainer.run.write.writer import RunWriter

SAVE_EVERY = "--save-every"  # as the source of a command

_ROUND_SECONDS = 0.1
_KEPT = 3  # of the checkpoints that nobody asked for by hand
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish")
_STEERING: tuple[Action, ...] = ("save", "lr", "pause", "continue", "stop", "quit")
_OUT_OF_REACH = {
    "eval": "only the script knows how to evaluate",
    "rewind": "only the script can go back to a checkpoint",
    "set": "the script has no config; only its rate can change, with lr",
    "profile": "only the script can run torch's profiler on its steps",
    "pin": "a script's checkpoints cannot be pinned",
    "unpin": "a script's checkpoints cannot be pinned",
}


class Stop(NamedTuple):
    """A `stop` or a `quit` that has reached the script."""

    command: Command
    step: int
    process: Process | None
    by_framework: bool  # else the script was interrupted

    @property
    def is_final(self) -> bool:
        """After a framework's `stop` the script goes on, to whatever it does next."""
        return self.command.action == "quit" or not self.by_framework


class Steering:
    def __init__(
        self, writer: RunWriter, ranks: Ranks, recording: Recording, fail: Callable[[Exception], None]
    ) -> None:
        self._writer, self._ranks, self._recording, self._fail = writer, ranks, recording, fail
        self.commands: queue.Queue[Command | None] = queue.Queue()
        self.stop: Stop | None = None
        self.missed_quit: Command | None = None  # one that came after the last step
        self.is_paused = False
        self._step = 0  # after which the ranks wait
        self._periodic: dict[int, Path] = {}
        self._thread = threading.Thread(target=self._work, name="steering", daemon=True)
        self._thread.start()

    def refusal(self, action: Action) -> str | None:
        plan = self._recording.plan
        if action not in _STEERING:
            return _OUT_OF_REACH.get(action, f"a watched script does not take {action}")
        if action == "lr" and not plan.get("has_rate", True):
            return "the script's optimizer has no rate"
        if action in ("save", "stop") and not plan.get("can_save", True):
            return "its state is sharded, so only the script can save it; quit ends it without saving"
        return self._ranks.obstacle()

    def offered(self) -> tuple[Action, ...]:
        return tuple(action for action in _STEERING if self.refusal(action) is None)

    def outrun(self) -> Command | None:
        """A `quit` or `stop` after which the script was started again, or has gone on to other things."""
        stop, recording = self.stop, self._recording
        if stop is None or not stop.is_final:
            return self.missed_quit
        # After an interrupt, a handler of the script's own may take further steps.
        trains_on = recording.source is not stop.process or (stop.by_framework and recording.step > stop.step)
        return stop.command if trains_on else None

    def close(self) -> None:
        """After the ranks, which makes it refuse all that is left."""
        self.commands.put(None)
        self._thread.join()

    def _work(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                if (command := self.commands.get(timeout=_ROUND_SECONDS)) is None:
                    return
                self._carry_out(command)
                self.commands.task_done()
            if self.is_paused and not self._ranks.are_waiting:
                self._pause(False)
                self._ranks.release()

    def _carry_out(self, command: Command) -> None:
        writer, is_periodic = self._writer, command.source == SAVE_EVERY
        try:
            if refusal := self.refusal(command.action):
                raise Refusal(refusal)
            if command.action == "continue" and not self.is_paused:
                raise Refusal("the run is not paused")
            if not self.is_paused:
                self._step = self._ranks.meet() + self._recording.first_step
            answer = self._do(command)
        except Exception as error:
            if isinstance(error, NoFurtherStep) and command.action == "quit":
                self.missed_quit = command
                writer.answer(command, f"not saved, as {error}")
            elif not is_periodic:
                writer.answer(command, str(error), ok=False)
            elif self._ranks.are_waiting or self.refusal("save"):
                writer.alert("save", f"{SAVE_EVERY} cannot save: {error}")
            if not isinstance(error, Refusal):
                self._fail(error)
        else:
            if not is_periodic:
                writer.answer(command, answer)
        finally:
            if not self.is_paused:
                self._ranks.release()

    def _do(self, command: Command) -> str:
        match command.action:
            case "save":
                return f"saved step {self._step} to {self._save(command)}"
            case "lr" if len(command.arguments) > 1:
                raise Refusal("a script has no turns; lr acts on its first optimizer")
            case "lr":
                return self._change_rate(command.arguments[0])
            case "pause" | "continue":
                self._pause(command.action == "pause")
                return f"{'paused' if self.is_paused else 'going on'} after step {self._step}"
        saved = f"saved to {self._save(command)}" if self.refusal("save") is None else "not saved"
        self.stop = Stop(command, self._step, self._recording.source, self._ranks.ask("stop")[0])
        if not self.stop.by_framework:
            self._interrupt_shells()
        self._pause(False)
        return f"stopping at step {self._step}, which is {saved}"

    def _interrupt_shells(self) -> None:
        """Or they would go on to their next line. A launcher would pass the signal on, a second time."""
        with contextlib.suppress(psutil.Error):
            parents = psutil.Process(self._ranks.training[0].pid).parents()
            ours = [parent.pid for parent in parents].index(os.getpid()) if psutil.Process() in parents else 0
            for parent in parents[:ours]:
                if Path(parent.exe()).name in _SHELLS:
                    parent.send_signal(signal.SIGINT)

    def _pause(self, paused: bool) -> None:
        if paused != self.is_paused:
            self.is_paused = paused
            self._writer.emit(StateChanged(state="paused" if paused else "running"))

    def _change_rate(self, argument: str) -> str:
        writer, start = self._writer, f"from step {self._step + 1} the rate is"
        number, is_factor = (0.0, True) if argument == "undo" else parse_rate(argument)
        order = ["undo"] if argument == "undo" else ["scale" if is_factor else "set", number]
        before, factors = writer.status().lr_factor, self._ranks.ask("rate", *order)[0]
        self._recording.steer(factors)
        if not is_factor:
            writer.next_lr = number
            return f"{start} {text.rate(number)}, and follows the script's schedule from there"
        if writer.next_lr is not None:
            writer.next_lr *= number or factors[-1] / before
        if number and factors[-1] == before:  # it has gone into a rate that was set for the same step
            return f"{start} {text.rate(writer.next_lr)}"
        return f"{start} {factors[-1]:.3g} times the script's own"

    def _save(self, command: Command) -> str:
        folder, step = self._writer.folder, self._step
        try:
            folder.checkpoints.mkdir(exist_ok=True)
            self._ranks.ask("prepare_save")
            path = Path(self._ranks.ask("save", str(folder.checkpoint(step).with_suffix("")), step)[0])
        except (OSError, Refusal) as error:
            raise Refusal(f"nothing was saved: {getattr(error, 'strerror', None) or error}") from None
        self._writer.alert("save", None)
        size, is_ours = 0, path.parent == folder.checkpoints
        with contextlib.suppress(OSError):
            size = sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))
            if path == folder.checkpoint(step):
                link_whole(folder.last, path)
                folder.keep(folder.last)
        self._periodic.pop(step, None)
        if is_ours and command.source == SAVE_EVERY and path.is_file():
            self._periodic[step] = Path(path.name)
        removed = list(self._periodic)[:-_KEPT]
        for old in removed:
            with contextlib.suppress(OSError):
                (folder.checkpoints / self._periodic.pop(old)).unlink()
        info = CheckpointInfo(
            step=step,
            epoch=0,
            time=time.time(),
            size=size,
            healthy=not self._writer.status().skips.in_a_row,
            pinned=False,
            best_step=None,
            seconds=self._writer.status().seconds,
            file=path.name if is_ours else str(path),
        )
        self._writer.emit(Checkpoints(saved=[info], removed=removed, best_step=None))
        return f"{folder}/checkpoints/{path.name}" if is_ours else str(path)
