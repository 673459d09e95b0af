"""`fit`: training from Python. It runs in someone else's process, and leaves that as it found it."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tui_trainer.cli.output import complain, show
from tui_trainer.cli.training import on_terminal
from tui_trainer.config import load_config
from tui_trainer.engine.compute.openmp import release_own_threads
from tui_trainer.errors import LiveElsewhere, Refusal
from tui_trainer.launch.distributed.connection import Shutdown
from tui_trainer.launch.distributed.launcher import take_part
from tui_trainer.launch.headless import run_headless, run_in_notebook
from tui_trainer.launch.process.signals import SignalHandler
from tui_trainer.launch.resolve.choosing import NothingToTrain, Request, choose
from tui_trainer.launch.resolve.claim import Claim
from tui_trainer.launch.runner import Runner
from tui_trainer.launch.summary import summary
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import FAILED
from tui_trainer.run.placement import Placement, launcher_placement
from tui_trainer.run.read.reader import read_status
from tui_trainer.run.signals import TO_THE_DASHBOARD
from tui_trainer.run.status import Status

PathLike = str | os.PathLike[str]
Source = PathLike | Mapping[str, Any]

_training = threading.Lock()
_engines: list[threading.Thread] = []  # one that was interrupted while it built its job may still be at it
_ENDING_SECONDS = 2.0
_HOLDING_THE_JOB = ("engine", "system")  # threads that end a moment after their launch


@dataclass(frozen=True, kw_only=True)
class FitResult:
    """How a run ended."""

    state: str  # `finished` or `interrupted`; in a `TrainingFailed`, `diverged` or `failed`
    reason: str
    step: int  # completed, as `epoch` is
    epoch: int
    metrics: dict[str, float]  # the latest value by name
    run_dir: Path


class TrainingFailed(Exception):
    """The run failed or diverged. An exception from your own code is its `__cause__`."""

    def __init__(self, result: FitResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        result = self.result
        return f"{RunFolder(result.run_dir)}: {result.state} at step {result.step}: {result.reason}"


def fit(
    config: Source | Sequence[Source],
    *overrides: str,
    headless: bool = False,
    run_dir: PathLike | None = None,
    resume: PathLike | None = None,
    fresh: bool = False,
) -> FitResult:
    """Train as `tui-trainer CONFIG... KEY=VALUE...` does, with the flags of the same names.

    `config` is a path, a mapping in which any component may be a live object, or a list of those.
    Raises `Refusal` for a config or a folder that cannot be used, and `TrainingFailed`.
    """
    request = Request(_sources(config, overrides), overrides, _path(run_dir), _path(resume), fresh)
    place = launcher_placement()
    with _alone_and_freeing_memory() as spent, _callers_torch():
        try:
            return _fit(request, headless, spent) if place is None else _fit_as_rank(place, request)
        finally:
            del config, request  # an exception holds this frame


def _fit_as_rank(place: Placement, request: Request) -> FitResult:
    """Every rank calls `fit`, with live objects of its own, and gets rank 0's result."""
    failures: list[TrainingFailed] = []

    def lead() -> Shutdown:
        try:
            return Shutdown(0, _fit(request, headless=True, spent=[]))
        except TrainingFailed as failure:
            failures.append(failure)
            return Shutdown(FAILED, failure.result)

    shutdown = take_part(place, request, lead, restore_signals=True)
    if shutdown.exit_code in (Refusal.exit_code, LiveElsewhere.exit_code):
        raise Refusal("the run was refused, and rank 0 tells why")
    result: FitResult = shutdown.result or FitResult(
        state="failed", reason="rank 0 tells why", step=0, epoch=0, metrics={}, run_dir=Path()
    )
    if shutdown.exit_code:
        raise failures[0] if failures else TrainingFailed(result)
    folder = RunFolder(result.run_dir)
    if place.rank and result.state == "finished" and folder.model.exists():
        _fill_live_model(request, folder)
    return result


def _fit(request: Request, headless: bool, spent: list[object]) -> FitResult:
    with SignalHandler() as signals:
        release_own_threads()
        chosen = choose(request)
        runner = None if isinstance(chosen, NothingToTrain) else _train(chosen, signals, headless)
    if runner is not None:
        spent.append(runner)  # Textual's caches keep a closed dashboard, and with it the launch
        if runner.accepted:
            show(summary(runner.folder, runner.status(), in_python=True))
    if signals.leave is not None:  # the run is saved; now the signal means what it always meant
        signal.raise_signal(signal.Signals[signals.leave])
    if isinstance(chosen, NothingToTrain):
        return _settled(chosen, request)
    if runner is None or runner.folder != chosen.folder:  # the user went on to another run in the dashboard
        return _result(chosen.folder, read_status(chosen.folder))
    assert runner.ending is not None
    if runner.ending.exit_code == Refusal.exit_code:
        raise Refusal(runner.ending.reason)
    return _result(runner.folder, runner.status(), runner.error)


def _train(claim: Claim, signals: SignalHandler, headless: bool) -> Runner | None:
    if sys.stdout is not sys.__stdout__:
        return run_in_notebook(claim, signals)
    if headless or not _can_take_terminal():
        return run_headless(claim, signals)
    from tui_trainer.cli.interactive import run_dashboard  # Textual takes a while to load

    # The dashboard takes standard input and these signals for good, as suits a command.
    keyboard, handlers = os.dup(0), {number: signal.getsignal(number) for number in TO_THE_DASHBOARD}
    try:
        last = run_dashboard(claim, signals, None)
        return last if isinstance(last, Runner) else None
    finally:
        os.dup2(keyboard, 0)
        os.close(keyboard)
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _can_take_terminal() -> bool:
    """The dashboard needs the signals, which only the main thread gets, and an event loop of its own."""
    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
        return False
    return on_terminal() and threading.current_thread() is threading.main_thread()


def _settled(settled: NothingToTrain, request: Request) -> FitResult:
    words, code = settled.outcome(in_python=True)
    if code == LiveElsewhere.exit_code:
        raise LiveElsewhere(words)
    show(words)
    result = _result(settled.folder, settled.status)
    _fill_live_model(request, settled.folder)
    return result


def _fill_live_model(request: Request, folder: RunFolder) -> None:
    """The caller goes on with the model as trained, also when the training was done by an earlier call."""
    model: Any = load_config(request.sources, request.overrides).settings.model if request.sources else None
    if hasattr(model, "load_state_dict"):
        from tui_trainer.engine.checkpoints.file import read_tensors
        from tui_trainer.engine.checkpoints.snapshot import completed

        try:
            model.load_state_dict(completed(read_tensors(folder.model), model))
        except RuntimeError as error:
            raise Refusal(f"{folder} has finished, and its weights do not fit this model: {error}") from None


def _result(folder: RunFolder, status: Status, cause: BaseException | None = None) -> FitResult:
    result = FitResult(
        state=status.state,
        reason=status.reason,
        step=status.step,
        epoch=status.epoch,
        metrics=dict(status.metrics),
        run_dir=folder.path,
    )
    if result.state not in ("finished", "interrupted"):
        raise TrainingFailed(result) from cause
    return result


def _sources(config: Any, overrides: Sequence[Any]) -> list[Path | Mapping[str, Any]]:
    sources = config if isinstance(config, list | tuple) else [config]
    for source in sources:
        if not isinstance(source, str | os.PathLike | Mapping):
            raise TypeError(f"a config is a path or a mapping, not {type(source).__name__}")
    for override in overrides:
        if not isinstance(override, str):
            raise TypeError(
                f"an override is text such as 'optimizer.lr=0.1', not {type(override).__name__}; "
                "several configs go in one list"
            )
    return [source if isinstance(source, Mapping) else Path(source) for source in sources]


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


@contextlib.contextmanager
def _alone_and_freeing_memory() -> Iterator[list[object]]:
    """The caller's next model may need this one's GPU memory, also in the handler of a failure.

    Objects put into the list are emptied, for those that something else keeps alive.
    """
    if not _training.acquire(blocking=False):
        raise Refusal(
            "another fit() is under way in this process, and the two would share its random generators; "
            "use a process for each"
        )
    others, handled = set(threading.enumerate()), sys.exception()
    spent: list[object] = []
    try:
        for engine in filter(threading.Thread.is_alive, _engines):
            complain("waiting for the interrupted fit() to get out of your code")
            engine.join()
        _engines.clear()
        yield spent
    finally:
        threads = [one for one in set(threading.enumerate()) - others if one.name in _HOLDING_THE_JOB]
        _engines.extend(one for one in threads if one.name == "engine")
        _training.release()
        for thread in threads:
            thread.join(_ENDING_SECONDS)
        while spent and not any(thread.is_alive() for thread in threads):  # a stuck engine still needs them
            vars(spent.pop()).clear()
        _clear_frames(sys.exception(), {handled})
        gc.collect()  # a job's parts refer to each other


def _clear_frames(error: BaseException | None, seen: set[BaseException | None]) -> None:
    """Tracebacks keep their lines, and lose their variables."""
    if error is not None and error not in seen:
        seen.add(error)
        traceback.clear_frames(error.__traceback__)
        _clear_frames(error.__cause__, seen)
        _clear_frames(error.__context__, seen)


@contextlib.contextmanager
def _callers_torch() -> Iterator[None]:
    """Training seeds the generators. A search that draws its next trial after `fit` would repeat itself."""
    from tui_trainer.engine.compute.devices import following_the_caller
    from tui_trainer.engine.compute.seeding import keeping_all_generators

    with following_the_caller(), keeping_all_generators():
        yield
