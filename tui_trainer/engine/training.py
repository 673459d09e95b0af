"""One launch of a run, from building the job to its ending."""

import contextlib
from collections.abc import Callable

import torch

from tui_trainer.config import Reach, diff, reach
from tui_trainer.engine.build import Job, Setup, built_job
from tui_trainer.engine.checkpoints.checkpointer import Checkpointer
from tui_trainer.engine.checkpoints.file import Storage
from tui_trainer.engine.checkpoints.store import Store
from tui_trainer.engine.control.replay import REPLAY_ACTIONS, Replay, refuse_steering
from tui_trainer.engine.control.serving import Control
from tui_trainer.engine.control.timeline import ConfigChange, Timeline, find_resume_point
from tui_trainer.engine.evaluation.monitor import default_monitor
from tui_trainer.engine.loop import Loop
from tui_trainer.engine.preflight import check_job
from tui_trainer.engine.start import Script, Start
from tui_trainer.run import garbage
from tui_trainer.run.events import StateChanged
from tui_trainer.run.outcome import Ending, failed


def train(setup: Setup, start: Start, accept: Callable[[], None]) -> Ending:
    """`accept` is called once nothing more can refuse the launch. Until then the folder is only read."""
    reporter, ranks = setup.reporter, setup.ranks
    store = open_store(setup)
    reporter.activity = "reading the checkpoint"
    point = ranks.share(lambda: None if store is None else find_resume_point(store, start))
    if point is not None:
        _refuse_another_run(setup, point.checkpoint["flat_config"], start)
    with built_job(setup, fresh=point is None) as job:
        check_job(job)
        loop = make_loop(job, store, start.script)
        with contextlib.closing(loop.checkpointer):
            if point is None:
                accept()
                loop.timeline.begin()
            else:
                loop.timeline.load(point)
                accept()
                loop.timeline.enter(point.checkpoint, point.path, point.cause)
                reporter.say(f"continuing from step {job.progress.step} ({point.path.name})")
                del point
            return _run(job, loop)


def open_store(setup: Setup) -> Store | None:
    return Store(setup.folder, setup.reporter, Storage()) if setup.ranks.leads else None


def make_loop(job: Job, store: Store | None, script: Script | None = None) -> Loop:
    """Adds to a job what a run has besides: checkpoints, a history to move along, and commands."""
    env, overrides, epochs, progress = job.env, job.overrides, job.epochs, job.progress
    checkpointer = Checkpointer(env, store, job.state, lambda: overrides.settings.checkpoint)
    config_change = ConfigChange(
        overrides.launch_config.flat,
        default_monitor(job.data.val),
        job.metrics,
        job.monitor,
        epochs,
        job.planner,
    )
    timeline = Timeline(env, job.state, config_change, overrides, checkpointer, epochs, job.hooks, progress)
    control = Control(env, overrides, epochs, job.data.val, progress, checkpointer, timeline)
    replay = None
    if script is not None:
        control.vet, job.planner.actions = refuse_steering, REPLAY_ACTIONS
        replay = Replay(env, script, overrides, control, progress, epochs, checkpointer)
    return Loop(job, checkpointer, timeline, control, replay)


def _run(job: Job, loop: Loop) -> Ending:
    job.env.reporter.activity = ""
    job.env.reporter.emit(StateChanged(state="running"))
    ending = failed("the run failed")
    try:
        job.env.inbox.exchange(None)
        with (
            torch.autograd.set_detect_anomaly(job.settings.nan.detect_anomaly),
            garbage.ignoring_what_exists(),
        ):
            ending = loop.run()
    finally:
        loop.control.answer_the_rest(ending)
    return ending


def _refuse_another_run(setup: Setup, config_then: dict[str, object], start: Start) -> None:
    for change in diff(config_then, setup.config.flat):
        if reach(change) is Reach.FIXED and change.key not in start.tolerated:
            raise setup.config.error(
                change.key, f"was {change.old} in the checkpoint, and cannot change within a run"
            )
