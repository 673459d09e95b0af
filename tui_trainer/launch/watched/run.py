"""A watched script as a run: its folder, its commands and its ending."""

import contextlib
import copy
import importlib.util
import os
import queue
import re
import shlex
import signal
import threading
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import tui_trainer
from tui_trainer.errors import Refusal
from tui_trainer.launch.local import LocalRun, git_commit
from tui_trainer.launch.process.system import watch_system
from tui_trainer.launch.resolve.claim import lock_new_run, writing_to
from tui_trainer.launch.summarizer import Summarizer
from tui_trainer.launch.watched.ranks import Process, Ranks
from tui_trainer.launch.watched.recording import Recording
from tui_trainer.launch.watched.script import Script
from tui_trainer.launch.watched.steering import SAVE_EVERY, Steering
from tui_trainer.run import events, outcome, text
from tui_trainer.run.commands import Action, Command, parse_command
from tui_trainer.run.folder import FORMAT, Identity
from tui_trainer.run.outcome import Ending
from tui_trainer.run.write.writer import RunWriter
from tui_trainer.sinks.base import RunInfo
from tui_trainer.watching.channel import Message

_ROUND_SECONDS = 0.05
_PATIENCE_SECONDS = 5.0  # after which a second `quit` does not wait for a step
_QUIET_SECONDS = 3.0  # without a step, after which the script's unfinished line shows what it is at
_TOLD = (events.Message, events.Alert, events.Answered, events.NonFinite)


class WatchedRun(LocalRun):
    def __init__(
        self,
        command: Sequence[str],
        tell: Callable[[str], None],
        name: str | None = None,
        run_dir: Path | None = None,
        save_every: float | None = None,
    ) -> None:
        """`tell` gets our own few lines, and must return at once. Raises `Refusal`."""
        name = name_of(command) if name is None else name
        if not name.strip(". ") or "/" in name or "\0" in name:
            raise Refusal(f"{name!r} cannot be a run's name, as it must be a folder's")
        folder, lock, _ = lock_new_run(name, run_dir)
        self._command, self.tell, self._save_every = list(command), tell, save_every
        self._identity = Identity.new(name)
        self._identity.watched, self._identity.config = True, _settings(command)
        with writing_to(folder.path):
            folder.write_identity(self._identity)
            super().__init__(RunWriter(folder, lock, name))
            self._recording, self.ranks = Recording(self.writer), Ranks(self._hear, self._fail)
        self._steering = Steering(self.writer, self.ranks, self._recording, self._fail)
        self.script: Script | None = None
        self.signal: int | None = None  # the first that was passed on and asks to leave
        self._given_up: str | None = None
        self._is_watching = True
        self._first_quit_at: float | None = None
        self._interrupted_by: str | None = None
        self._plan: events.Plan | None = None
        self._stepped = (0, time.monotonic())
        self._saved_at: float | None = None
        self._own_ending: Ending | None = None
        self._over = threading.Event()

    @property
    def has_trained(self) -> bool:
        return self._recording.step > 0

    def start(self, *, under_dashboard: bool | None = None) -> None:
        """With None the loop is in this process, and `end` tells how it ended."""
        writer, status, identity = self.writer, self.status(), self._identity
        writer.listeners.append(self._narrate)
        writer.activity = "waiting for the first step"
        writer.emit(
            events.Launched(
                format=FORMAT,
                launch=status.launch,
                config=identity.config,
                config_text=shlex.join(self._command),
                command=self._command,
                host=status.host,
                pid=os.getpid(),
                versions={"tui-trainer": tui_trainer.__version__},
                git=git_commit(),
                watched=True,
            )
        )
        writer.say(f"watching in {self.folder}")
        try:
            with writing_to(self.folder.path):
                writer.open_journal()
            self.add_sink("events.summary", Summarizer(self.folder))
            self._add_tensorboard()
            writer.open_segment(events.Segment(cause="start", parent=None, inherited=0, epoch=0))
            if under_dashboard is not None:
                address, keep = self.ranks.address, writer.write_output
                self.script = Script(self._command, address, keep, under_dashboard=under_dashboard)
        except OSError as error:
            self._own_ending = outcome.failed(f"cannot start {self._command[0]}: {error.strerror}", 126)
        self._announce()
        writer.start()
        self.accepted = True
        arguments = (self.folder, writer.emit, self._over, self._pid)
        threading.Thread(target=watch_system, args=arguments, name="system", daemon=True).start()
        threading.Thread(target=self._work, name="watcher", daemon=True).start()

    def end(self, ending: Ending) -> None:
        self._own_ending = ending
        self.wait()

    def pass_signal(self, number: int) -> None:
        """Safe in a signal handler."""
        if number in (signal.SIGINT, signal.SIGTERM):
            self.signal = self.signal or number
            if self._steering.is_paused:  # its handler may need another step
                self.writer.commands.put(Command("continue", source=signal.Signals(number).name))
        if self.script is not None:
            self.script.send_signal(number)

    def quit_now(self, source: str) -> None:
        self._interrupted_by = source
        if self.script is not None:
            self.script.send_signal(signal.SIGINT)
        elif self._own_ending is None:
            os.kill(os.getpid(), signal.SIGINT)

    def _work(self) -> None:
        code = None
        while self._own_ending is None and (self.script is None or (code := self.script.poll()) is None):
            try:
                with contextlib.suppress(queue.Empty):
                    self._take(self.writer.commands.get(timeout=_ROUND_SECONDS))
                self._look_around()
            except Exception as error:
                self._fail(error)
                time.sleep(_ROUND_SECONDS)
        self._over.set()
        try:
            self._stop_watching()
            self._announce()
        finally:
            self._close(self._ending(code))

    def _close(self, ending: Ending) -> None:
        try:
            self.ending = ending
            self.writer.end(ending)
            self.folder.release()
        finally:
            self._closed.set()

    def _take(self, command: Command) -> None:
        try:
            parse_command([command.action, *command.arguments], command.source)
            if command.action == "input":
                self._type(command)
            elif command.action == "quit" and not self._may_quit_after_a_step():
                self.quit_now(command.source)
                self.writer.answer(command, "interrupted the script, without saving")
            elif refusal := self._given_up or self._steering.refusal(command.action):
                raise Refusal(refusal)
            else:
                self._steering.commands.put(command)
        except Refusal as error:
            self.writer.answer(command, str(error), ok=False)

    def _may_quit_after_a_step(self) -> bool:
        self._first_quit_at = self._first_quit_at or time.monotonic()
        waited = time.monotonic() - self._first_quit_at
        is_impatient = waited >= _PATIENCE_SECONDS and not self._steering.is_paused
        return bool(self.ranks.training) and not (is_impatient or self._given_up or self.ranks.obstacle())

    def _type(self, command: Command) -> None:
        unrecorded = Command("input", source=command.source, id=command.id)  # it may be a password
        try:
            if self.script is None or not self.script.takes_input:
                raise OSError(0, "it reads its input from where it was started")
            self.script.type(os.fsencode(" ".join(command.arguments) + "\n"))
        except OSError as error:
            self.writer.answer(unrecorded, f"the script does not take the line: {error.strerror}", ok=False)
        else:
            self.writer.answer(unrecorded, "the script has the line")

    def _look_around(self) -> None:
        recording, steering, now = self._recording, self._steering, time.monotonic()
        stop = steering.stop
        if self._given_up is not None:
            self._stop_watching()
        recording.catch_up()
        self._announce()
        if recording.step != self._stepped[0] or steering.is_paused:
            self._stepped, self.writer.activity = (recording.step, now), ""
        elif self.script is not None and now - self._stepped[1] > _QUIET_SECONDS:
            waiting = "" if self.has_trained else "waiting for the first step"
            self.writer.activity = text.cropped(text.printable(self.script.unfinished), 40) or waiting
        if self._save_every and self.has_trained and self._is_watching:
            if self._saved_at is None or steering.commands.unfinished_tasks or steering.is_paused:
                self._saved_at = now
            elif now - self._saved_at >= 60 * self._save_every and not (stop and stop.is_final):
                self._saved_at = now
                steering.commands.put(Command("save", source=SAVE_EVERY))
        if self._interrupted_by is None and (command := steering.outrun()):
            self.quit_now(command.source)

    def _announce(self) -> None:
        recording, known = self._recording, self._recording.plan
        offered: list[Action] = [*(self._steering.offered() if self._is_watching else ()), "quit"]
        offered += ["input"] if self.script is not None and self.script.takes_input else []
        total = known.get("total_steps")
        plan = events.Plan(
            total_steps=None if total is None else recording.first_step + total,
            total_epochs=None,
            steps_per_epoch=None,
            monitor=recording.monitor,
            modes={"loss": "min", "accuracy": "max"},
            device=known.get("device", ""),
            precision="",
            actions=tuple(dict.fromkeys(offered)),
        )
        if plan != self._plan:
            self._plan = plan
            self.writer.emit(copy.copy(plan))

    def _hear(self, process: Process, message: Message) -> None:
        if message[0] == "broken":
            self._give_up(f"for an error of ours: {message[1]}")
        elif self._given_up is None:
            self._recording.hear(process, message)

    def _fail(self, error: Exception) -> None:
        self._give_up(f"for an error of ours: {type(error).__name__}: {error}")

    def _give_up(self, why: str) -> None:
        """From any thread. The next round ends the watching, and tells the first cause."""
        self._given_up = self._given_up or f"the watching has ended, {why}"

    def _stop_watching(self) -> None:
        if self._is_watching:
            self.ranks.close()
            self._steering.close()
            self._is_watching = False
            self._recording.catch_up()
            if self._given_up is not None:
                self.writer.alert("watching", f"{self._given_up}. The script goes on.")

    def _narrate(self, batch: list[events.Event]) -> None:
        for event in batch:
            if isinstance(event, events.Alert) and event.key == "journal":
                cause = (event.text or "").rpartition(": ")[2]
                self._give_up(f"as its folder is full: {cause}")
            elif isinstance(event, _TOLD) and (told := text.describe(event)) is not None:
                self.tell(told[1] if told[0] == "info" else ": ".join(told))

    def _ending(self, code: int | None) -> Ending:
        stop, missed = self._steering.stop, self._steering.missed_quit
        if stop and stop.is_final and stop.command.action == "stop":
            return Ending("interrupted", f"stopped by {stop.command.source}", outcome.LEFT, "stop")
        asked = stop.command if stop and stop.is_final else missed
        if source := asked.source if asked else self._interrupted_by:
            return Ending("interrupted", f"quit by {source}", outcome.LEFT, "quit")
        ending = self._own_ending or self._ending_by(code or 0)
        if stop and ending.state == "finished":
            return outcome.stopped_by(stop.command.source)
        if self.has_trained or self._given_up or self.ranks.obstacle():
            return ending
        return ending._replace(reason=f"{ending.reason}, and no training step was seen")

    def _ending_by(self, code: int) -> Ending:
        exit_code = code if code >= 0 else 128 - code
        number = self.signal or (-code if -code in (signal.SIGINT, signal.SIGTERM) else None)
        if number is not None:
            return Ending("interrupted", f"received {signal.Signals(number).name}", exit_code, "signal")
        if code == 0:
            return outcome.finished("limit", "the script has ended")
        assert self.script is not None
        errors = [line for line in self.script.last_errors if line.strip()]
        self.trace = "\n".join(errors) or None
        cause = next(
            (line.strip() for line in reversed(errors) if re.search(r"\w(Error|Exception)\b", line)), ""
        )
        how = f"exited with {code}" if code > 0 else f"was killed by a signal: {signal.strsignal(-code)}"
        return outcome.failed(
            f"the script {how}" + (f" ({text.cropped(cause, 200)})" if cause else ""), exit_code
        )

    def _pid(self) -> int | None:
        source = self._recording.source
        return source.pid if source is not None else self.script.pid if self.script is not None else None

    def _add_tensorboard(self) -> None:
        """A script has no config in which to ask for it, so having the extra does."""
        if (package := importlib.util.find_spec("tensorboard")) is not None and package.origin is not None:
            with contextlib.suppress(Exception):  # such as a protobuf that does not fit it
                from tui_trainer.sinks.tensorboard import TensorBoard

                identity = self._identity
                info = RunInfo(identity.id, identity.name, identity.config, shlex.join(self._command))
                self.add_sink("tensorboard", TensorBoard(self.folder, info))


def name_of(command: Sequence[str]) -> str:
    """After the script or the module, or else the program."""
    for before, word in pairwise(["", *command]):
        if word.endswith((".py", ".sh")) and "=" not in word:
            return Path(word).stem
        if before == "-m" and word != "torch.distributed.run" and not word.startswith("-"):
            return word
    return Path(command[0]).name.lstrip("-") or "script"


def _settings(command: Sequence[str]) -> dict[str, Any]:
    """In place of a config. Each option is a key too, which shows where two runs differ."""
    settings: dict[str, Any] = {}
    for word, following in pairwise([*command[1:], "--"]):
        if option := re.fullmatch(r"(-{0,2}[A-Za-z][\w.-]*)=(.*)", word, re.DOTALL):
            settings[option[1]] = option[2]
        elif re.fullmatch(r"--[A-Za-z][\w.-]*", word):
            settings[word] = True if following.startswith("--") else following
    return settings | {"command": shlex.join(command), "directory": str(Path.cwd()), "git": git_commit()}
