"""`profile`: torch's profiler on the live run's next steps. Whatever goes wrong with it, the run goes on.

Torch keeps every operation in memory, and a step may have any number. So the first step is a trial, which
tells how many steps there is room for. It is the profile if no other follows.

With several ranks the leader alone is profiled, so nothing here may call a collective.
"""

import contextlib
import errno
import itertools
import os
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler
from torch.profiler import DeviceType, ProfilerActivity, profile, supported_activities

from tui_trainer.engine.environment import Environment
from tui_trainer.engine.progress import Progress
from tui_trainer.errors import Refusal
from tui_trainer.run import text
from tui_trainer.run.commands import PROFILED_STEPS, Command
from tui_trainer.run.events import Operation, Profiled
from tui_trainer.run.files import copy_whole

_MOST_OPERATIONS = 20
_MOST_EVENTS = 200_000  # about 1 GB, and 15 seconds to add them up
_LONGEST_NAME = 200  # a kernel's can fill a page
_ONLY_ONE = "your own code uses torch's profiler, and only one can run"

_recordings: dict[int, "_Recording"] = {}  # by thread


@dataclass(eq=False)
class Profiler:
    env: Environment
    progress: Progress

    def __post_init__(self) -> None:
        self.asked_by: Command | None = None  # until it is answered
        self._recording: _Recording | None = None
        self._wanted = self._allowed = self._steps = 0
        self._is_trial = False

    def ask(self, command: Command) -> None:
        if self.asked_by is not None:
            raise Refusal(f"a profile is under way, at {self._steps} of {text.plural(self._wanted, 'step')}")
        if self.env.ranks.leads:
            self.asked_by, self._steps, self._is_trial = command, 0, True
            self._wanted = int(command.arguments[0]) if command.arguments else PROFILED_STEPS

    def before_step(self) -> None:
        self.env.reporter.activity = "profiling"
        if self._is_trial and self._steps:
            self._recording, self._steps, self._is_trial = None, 0, False
        try:
            self._recording = self._recording or _Recording(self.env.hardware.device)
            self._recording.collect(True)
        except Exception as error:
            self.abandon(str(error))

    def after_step(self) -> None:
        if self._recording is None or self._recording.gave_way:
            self.abandon(_ONLY_ONE)
            return
        self._steps += 1
        self.env.timer.restart()  # a profiled step is slower than the others
        if self._is_trial:
            try:
                self._recording.stop()
                self._allowed = max(1, _MOST_EVENTS // max(1, len(self._recording.profile.events() or ())))
            except Exception as error:
                self.abandon(str(error))
                return
        if self._steps == self._wanted:
            self.finish("")
        elif self._steps == self._allowed:
            self.finish("more would take too much memory")

    def look_away(self) -> None:
        """Until the next step. An evaluation would drown the steps, and might fill the memory."""
        if self._recording is not None:
            self._recording.collect(False)

    def finish(self, why: str) -> None:
        """Answers with the steps so far. `why` is the reason if there are fewer than were asked for."""
        command, recording, reporter = self.asked_by, self._recording, self.env.reporter
        if command is None or recording is None or not self._steps:
            self.abandon(why)
            return
        reporter.activity = "writing the profile"
        self.progress.clock()
        try:
            recording.stop()
            event = recording.summary(command.id, self._steps)
        except Exception as error:
            self.abandon(str(error))
            return
        done = f"profiled {text.plural(self._steps, 'step')}" + (
            f" of {self._wanted}, as {why}" if why else ""
        )
        try:
            event.file = self._write(recording)
            outcome = f"the trace is {self.env.folder}/{event.file}"
        except Exception as error:
            outcome = f"the trace could not be written: {getattr(error, 'strerror', None) or error}"
        reporter.emit(event)
        with contextlib.suppress(OSError):
            reporter.sync()  # `ctl` looks for it in the journal as soon as it has the answer
        self._answer(f"{done}; {outcome}", ok=event.file is not None)
        self.progress.restart_clock()

    def abandon(self, why: str) -> None:
        if self._recording is not None:
            with contextlib.suppress(Exception):
                self._recording.stop()
        self._answer(f"nothing was profiled: {why}", ok=False)

    def _answer(self, words: str, *, ok: bool) -> None:
        command, self.asked_by, self._recording = self.asked_by, None, None
        if command is not None:
            self.env.reporter.activity = ""
            self.env.reporter.answer(command, words, ok=ok)

    def _write(self, recording: "_Recording") -> str:
        """By way of another folder: torch writes in place, and keeps quiet about a full disk."""
        with tempfile.TemporaryDirectory() as scratch:
            recording.profile.export_chrome_trace(str(trace := Path(scratch, "trace.json")))
            with trace.open("rb") as file:
                file.seek(max(0, trace.stat().st_size - 4096))
                if b'"traceName"' not in (end := file.read()) or not end.rstrip().endswith(b"}"):
                    raise OSError(errno.ENOSPC, f"no space left in {tempfile.gettempdir()}")
            folder, stem = self.env.folder, f"profiles/step-{self.progress.step:08d}"
            names = (f"{stem}{f'-{count}' if count > 1 else ''}.json" for count in itertools.count(1))
            name = next(name for name in names if not (folder.path / name).exists())  # after a rewind
            (folder.path / name).parent.mkdir(exist_ok=True)
            copy_whole(trace, folder.path / name)
        return name


class _Recording:
    """Torch has room for one profiler, and a second ends in an error or a crash. So the user's goes first."""

    def __init__(self, device: torch.device) -> None:
        is_running = torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
        is_scheduled = "ProfilerStep" in autograd_profiler.KinetoStepTracker._step_dict
        if is_running or is_scheduled:
            raise Refusal(_ONLY_ONE)
        kinds = ("CPU", device.type.upper())
        self._activities = [one for one in supported_activities() if one.name in kinds]
        self._device = device if self._activities != [ProfilerActivity.CPU] else None
        self.gave_way, self._collects, self.resumes_after_fork = False, True, False
        self._wait_for_device()
        with contextlib.ExitStack() as undo:
            self.profile = undo.enter_context(profile(activities=self._activities, acc_events=True))
            prepare = autograd_profiler.profile._prepare_trace

            def give_way(theirs: Any) -> None:
                if _recordings.get(threading.get_ident()) is self:
                    self.gave_way = True
                    self.stop()
                prepare(theirs)  # type: ignore[no-untyped-call]

            autograd_profiler.profile._prepare_trace = give_way  # type: ignore[method-assign]
            undo.callback(setattr, autograd_profiler.profile, "_prepare_trace", prepare)
            _recordings[threading.get_ident()] = self
            undo.callback(_recordings.pop, threading.get_ident())
            self._undo = undo.pop_all()

    def collect(self, on: bool) -> bool:
        """Returns whether it did so until now."""
        before = self._collects
        if on != before and _recordings.get(threading.get_ident()) is self:
            self._wait_for_device()
            self.profile.toggle_collection_dynamic(on, self._activities)
            self._collects = on
        return before

    def stop(self) -> None:
        self._undo.close()

    def summary(self, id: str, steps: int) -> Profiled:
        """By each operation's own time, without what it calls. On a device, by its kernels' time."""
        rows = self.profile.key_averages()
        on_device = self._device is not None and any(row.self_device_time_total for row in rows)
        operations = [
            Operation(
                row.key[:_LONGEST_NAME],
                row.count,
                (row.self_device_time_total if on_device else row.self_cpu_time_total) / 1e6,
            )
            for row in rows
            if (row.device_type != DeviceType.CPU) == on_device and not (on_device and row.is_user_annotation)
        ]
        operations.sort(key=lambda operation: -operation.seconds)
        return Profiled(
            id=id,
            steps=steps,
            on="device" if on_device else "CPU",
            seconds=sum(operation.seconds for operation in operations),
            operations=operations[:_MOST_OPERATIONS],
        )

    def _wait_for_device(self) -> None:
        if self._device is not None and hasattr(
            module := torch.get_device_module(self._device), "synchronize"
        ):
            module.synchronize()


def _before_fork() -> None:
    """A loader worker would inherit the profiler, and record for as long as it lives."""
    if (recording := _recordings.get(threading.get_ident())) is not None:
        recording.resumes_after_fork = recording.collect(False)


def _after_fork() -> None:
    if (recording := _recordings.get(threading.get_ident())) is not None:
        recording.collect(recording.resumes_after_fork)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)
