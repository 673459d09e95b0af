"""Decides whether a run has been quiet for too long. To quit a healthy run is far worse than to be late."""

from collections.abc import Iterable

from tui_trainer.launch.process.watchdog.messages import Pulse
from tui_trainer.run.stacks import Frames
from tui_trainer.run.vitals import Work

_LEAST_SECONDS = 300.0
_TIMES_THE_SLOWEST = 5
_TIMES_WITHOUT_A_PACE = 10

# Only files that have returned by the time the compiled code runs, and in which no thread waits idly.
_EXCUSED = (
    "/tui_trainer/engine/profiling.py:",
    "/torch/_dynamo/convert_frame.py:",
    "/torch/_inductor/compile_fx.py:",
    "/torch/utils/cpp_extension.py:",
    "/triton/compiler/",
    "/numba/core/compiler.py:",
    "/bdb.py:",  # a debugger
)
_SAVING = "/tui_trainer/engine/checkpoints/"
_STEP = "/tui_trainer/engine/step.py:"
_NOW_AND_THEN = ("/tui_trainer/engine/callbacks/", "/tui_trainer/engine/health/diagnosis.py:")


def work_of(engine: Frames, threads: Iterable[Frames]) -> Work:
    """A backward pass is compiled on another thread. A save counts only if the engine waits for it."""
    paths = "\n".join(engine)
    if _SAVING in paths or any(file in frame for frames in threads for frame in frames for file in _EXCUSED):
        return "excused"
    return "step" if _STEP in paths and not any(file in paths for file in _NOW_AND_THEN) else "other"


class Judge:
    """It has no clock, and is told of the time that has passed."""

    def __init__(self, after_seconds: float | None) -> None:
        self.quiet = 0.0  # seconds since the last progress
        self._after_seconds = after_seconds
        self._longest = {"step": 0.0, "other": 0.0}  # of the quiet spells that have ended
        self._spell = dict(self._longest)
        self._beats = -1
        self._has_stepped = False

    def hear(self, pulse: Pulse, seconds: float, *, excused: bool = False) -> None:
        """`pulse` is the newest, however old."""
        self._has_stepped = pulse.has_stepped
        if excused or pulse.state != "running" or pulse.beats != self._beats:
            self._beats = pulse.beats
            self.start_again()
        else:
            self.quiet += seconds
            self._spell["step" if pulse.work == "step" else "other"] += seconds

    def start_again(self) -> None:
        self._longest = {work: max(seconds, self._spell[work]) for work, seconds in self._longest.items()}
        self.quiet, self._spell = 0.0, dict.fromkeys(self._spell, 0.0)

    def limit(self, work: Work) -> float:
        """The first step has no pace yet: it fills buffers, starts workers and tunes kernels."""
        limit = self._after_seconds or max(_LEAST_SECONDS, _TIMES_THE_SLOWEST * self._longest["step"])
        if work == "step" and self._has_stepped:
            return limit
        return max(_TIMES_WITHOUT_A_PACE * limit, _TIMES_THE_SLOWEST * self._longest["other"])
