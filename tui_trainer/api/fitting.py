"""`fit`: training from Python."""

import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tui_trainer.api import isolation
from tui_trainer.cli.output import show
from tui_trainer.config import load_config
from tui_trainer.engine.compute.openmp import release_own_threads
from tui_trainer.errors import LiveElsewhere, Refusal
from tui_trainer.launch.distributed.launcher import take_part
from tui_trainer.launch.distributed.lifeline import Dismissal
from tui_trainer.launch.headless import run_headless
from tui_trainer.launch.launch import Launch
from tui_trainer.launch.notebook import run_in_notebook
from tui_trainer.launch.process.signals import Signals
from tui_trainer.launch.resolve.choosing import choose
from tui_trainer.launch.resolve.request import Claim, Request, Settled
from tui_trainer.launch.summary import settled_outcome, summary
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import FAILED
from tui_trainer.run.placement import Placement, launcher_placement
from tui_trainer.run.read.liveness import read_status
from tui_trainer.run.status import Status

PathLike = str | os.PathLike[str]
Source = PathLike | Mapping[str, Any]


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
    request = Request(_sources(config), _checked(overrides), _path(run_dir), _path(resume), fresh)
    place = launcher_placement()
    with isolation.freeing_memory() as spent:
        try:
            return _fit(request, headless, spent) if place is None else _fit_as_rank(place, request)
        finally:
            del config, request  # an exception holds this frame


def _fit_as_rank(place: Placement, request: Request) -> FitResult:
    """Every rank calls `fit`, with live objects of its own, and gets rank 0's result."""
    failures: list[TrainingFailed] = []

    def lead() -> Dismissal:
        try:
            return Dismissal(0, _fit(request, headless=True, spent=[]))
        except TrainingFailed as failure:
            failures.append(failure)
            return Dismissal(FAILED, failure.result)

    with isolation.restoring_generators():
        dismissal = take_part(place, request, lead, restore_signals=True)
    if dismissal.exit_code in (Refusal.exit_code, LiveElsewhere.exit_code):
        raise Refusal("the run was refused, and rank 0 tells why")
    result: FitResult = dismissal.result or FitResult(
        state="failed", reason="rank 0 tells why", step=0, epoch=0, metrics={}, run_dir=Path()
    )
    if dismissal.exit_code:
        raise failures[0] if failures else TrainingFailed(result)
    folder = RunFolder(result.run_dir)
    if place.rank and result.state == "finished" and folder.model.exists():
        _fill_live_model(request, folder)
    return result


def _fit(request: Request, headless: bool, spent: list[object]) -> FitResult:
    with isolation.one_at_a_time(), isolation.restoring_generators(), Signals() as signals:
        release_own_threads()
        chosen = choose(request)
        launch = None if isinstance(chosen, Settled) else _train(chosen, signals, headless)
    if launch is not None:
        spent.append(launch)  # Textual's caches keep a closed dashboard, and with it the launch
    if launch is not None and launch.accepted:
        show(summary(launch.folder, launch.status(), in_python=True))
    if signals.leave is not None:  # the run is saved; now the signal means what it always meant
        signal.raise_signal(signal.Signals[signals.leave])
    if isinstance(chosen, Settled):
        return _settled(chosen, request)
    if launch is None or launch.folder != chosen.folder:  # the user went on to another run in the dashboard
        return _result(chosen.folder, read_status(chosen.folder))
    assert launch.ending is not None
    if launch.ending.exit_code == Refusal.exit_code:
        raise Refusal(launch.ending.reason)
    return _result(launch.folder, launch.status(), launch.error)


def _train(claim: Claim, signals: Signals, headless: bool) -> Launch | None:
    if not isolation.prints_to_descriptors():
        return run_in_notebook(claim, signals)
    if headless or not isolation.can_take_terminal():
        return run_headless(claim, signals)
    from tui_trainer.cli.interactive import run_dashboard  # Textual takes a while to load

    with isolation.restoring_terminal():
        return run_dashboard(claim, signals, None)


def _settled(settled: Settled, request: Request) -> FitResult:
    words, code = settled_outcome(settled, in_python=True)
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

        try:
            model.load_state_dict(read_tensors(folder.model))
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


def _sources(config: Any) -> list[Path | Mapping[str, Any]]:
    sources = list(config) if isinstance(config, list | tuple) else [config]
    for source in sources:
        if not isinstance(source, str | os.PathLike | Mapping):
            raise TypeError(f"a config is a path or a mapping, not {type(source).__name__}")
    return [source if isinstance(source, Mapping) else Path(source) for source in sources]


def _checked(overrides: tuple[Any, ...]) -> tuple[str, ...]:
    for override in overrides:
        if not isinstance(override, str):
            raise TypeError(
                f"an override is text such as 'optimizer.lr=0.1', not {type(override).__name__}; "
                "several configs go in one list"
            )
    return overrides


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)
