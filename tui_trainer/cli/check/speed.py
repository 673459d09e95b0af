"""Times the loader, the step and the evaluation apart, and estimates the run's length from them."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable

import torch
from torch.utils.data import DataLoader

from tui_trainer.cli.check.footprint import drawn_window
from tui_trainer.cli.output import table
from tui_trainer.engine.build import Job
from tui_trainer.engine.data.feed import Window
from tui_trainer.run import text
from tui_trainer.run.events import Timing
from tui_trainer.run.timings import seconds_of

EVALUATED_BATCHES = 10
_MOST_REPEATS = 30
_PATIENCE_SECONDS = 2.0
_PREFETCHED_PER_WORKER = 2
_SLOW_CALLBACK = 0.2  # as a share of the step


def evaluate_briefly(job: Job) -> tuple[dict[str, float], float | None]:
    """The scores on the validation sets' first batches, and the seconds that all of them would take."""
    values: dict[str, float] = {}
    whole: float | None = 0.0
    for name, feed in job.data.val.items():
        batches = feed.batches_per_pass()
        taken = min(batches or EVALUATED_BATCHES, EVALUATED_BATCHES)
        with contextlib.closing(feed.like(max_batches=taken)) as shortened:
            began = time.perf_counter()
            values |= job.evaluator({name: shortened})
            seconds = time.perf_counter() - began
        whole = None if whole is None or batches is None else whole + seconds * batches / taken
    job.evaluator({name: feed.preview() for name, feed in job.data.test.items()})
    return values, whole


def speed_lines(job: Job, in_loop: float | None, evaluating: float | None) -> list[str]:
    """`in_loop` is a step's seconds as the loop took it, and `evaluating` those of one evaluation."""
    loading, (stepping, timing) = _time_loader(job), _time_step(job)
    workers = job.settings.data.workers
    # The loop's first steps may have lived on prefetched batches.
    together = max(in_loop or loading + stepping, loading, stepping)
    rows = [
        ("loader alone", f"{_brief(loading)} a step, with data.workers={workers}"),
        ("step alone", f"{_brief(stepping)}, on a batch that is already loaded"),
        ("together", f"{_brief(together)} a step"),
    ]
    if job.data.val and evaluating is not None:
        rows.append(("evaluation", f"{_brief(evaluating)} each time"))
    rows.append(("whole run", _estimate(job, together, evaluating)))
    knob = (
        "num_workers in your DataLoader" if isinstance(job.data.train.dataset, DataLoader) else "data.workers"
    )
    advice = [f"The loader takes longer than the step: try more {knob}."] if loading > stepping else []
    for name, seconds in timing.callbacks.items():
        if (share := seconds / seconds_of(timing)) > _SLOW_CALLBACK and seconds / timing.steps > loading:
            advice.append(f"The callback {name} takes {share:.0%} of the step.")
    return table(rows) + advice


def _time_loader(job: Job) -> float:
    """Workers deliver in bursts, so only a mean over whole rounds of them tells their pace."""
    feed = job.data.train
    per_round = max(1, feed.options.workers)

    def draw(batches: int) -> None:
        for _ in range(batches):
            Window(feed, 1, cycle=True)

    draw(1 + _PREFETCHED_PER_WORKER * feed.options.workers)
    return statistics.fmean(_timings(lambda: draw(per_round))) / per_round * job.settings.train.accumulate


def _time_step(job: Job) -> tuple[float, Timing]:
    window, timer = drawn_window(job), job.env.timer
    job.data.train.close()  # workers would compete for the cores

    def step() -> None:
        job.step(lambda: window)
        torch.zeros((), device=job.env.hardware.device).item()  # waits for the update, on any device
        timer.end_step()

    timer.restart()
    timer.enter("other")
    timer.take()
    return statistics.median(_timings(step)), timer.take()


def _timings(work: Callable[[], object]) -> list[float]:
    timings: list[float] = []
    while len(timings) < _MOST_REPEATS and sum(timings) < _PATIENCE_SECONDS:
        began = time.perf_counter()
        work()
        timings.append(time.perf_counter() - began)
    return timings


def _estimate(job: Job, stepping: float, evaluating: float | None) -> str:
    plan, settings = job.planner.plan(job.settings), job.settings
    if plan.total_steps is None:
        return "not known, as data.train has no length; train.steps would give it one"
    schedule = settings.evaluation
    by_steps = plan.total_steps // schedule.every_steps if schedule.every_steps else 0
    by_epochs = (plan.total_epochs or 0) // schedule.every_epochs if schedule.every_epochs else 0
    folds = 1 if settings.folds is None else len(settings.folds.only or range(settings.folds.k))
    seconds = folds * (plan.total_steps * stepping + max(1, by_steps + by_epochs) * (evaluating or 0))
    words = f"about {text.duration(math.ceil(seconds))} for {text.plural(plan.total_steps, 'step')}"
    if folds > 1:
        words += f" in each of {folds} folds"
    if evaluating is None:
        words += ", without its evaluations"
    several = settings.device_count
    return f"{words}, if it were one process and not {several}" if several > 1 else words


def _brief(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"
