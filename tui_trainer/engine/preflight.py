"""Mistakes that only a built job shows, caught before any training is done."""

import contextlib

from tui_trainer.config.schema import DEFAULTS
from tui_trainer.engine.build import Job
from tui_trainer.engine.evaluation.monitor import missing_monitor
from tui_trainer.engine.inbox import Interrupted
from tui_trainer.engine.optim.optimizers import parts_of
from tui_trainer.losses import is_torch_loss


def check_job(job: Job) -> None:
    config, settings, loss = job.overrides.config, job.settings, job.task.loss
    optimizers = [part for learner in job.step.learners for part in parts_of(learner.optimizer)]
    job.task.wrapper.check(optimizers, job.hooks.callbacks, sees_folder=job.env.folder.holds_run())
    job.hooks.check_states()
    awaited = settings.stop.wait_for
    if awaited is not None and not hasattr(job.hooks.callbacks.get(awaited), "done"):
        raise config.error("stop.wait_for", f"there is no callback {awaited} with a `done` attribute")
    if settings.evaluation.quick_every_steps is not None and not job.data.val:
        raise config.error("evaluation.quick_every_steps", "needs a data.val to take its batch from")
    if settings.memory.split == "auto" and settings.distributed.sync_batchnorm and job.env.ranks.size > 1:
        raise config.error(
            "memory.split", "cannot be `auto` with sync_batchnorm, where ranks wait in mid-pass"
        )
    terms = getattr(loss, "terms", ()) if hasattr(loss, "set_weight") else ()
    if clash := set(job.metrics.names) & set(terms):
        raise config.error("metrics", f"a metric and a term of the loss are both called {min(clash)}")
    if (usual := job.metrics.mode_of(job.monitor.name)) not in (None, job.monitor.mode):
        job.env.warn(f"monitor.mode is {job.monitor.mode}, though {job.monitor.name} is best at its {usual}")
    _check_turns(job)
    _check_monitor(job)


def _check_turns(job: Job) -> None:
    config = job.overrides.config
    owners: dict[object, str | None] = {}
    for learner in job.step.learners:
        if (owner := owners.setdefault(learner.optimizer, learner.turn)) != learner.turn:
            raise config.error(
                learner.rate.optimizer_key, f"is turn {owner}'s already; each turn needs its own"
            )
    for key in ("optimizer", "scheduler") if config.settings.turns else ():
        is_used = any(config.settings.for_turn(turn, key)[0] == key for turn in config.settings.turns)
        if not is_used and getattr(config.settings, key) != DEFAULTS[key]:
            job.env.warn(f"`{key}` has no effect, as each turn has its own")


def _check_monitor(job: Job) -> None:
    """A name that only the user's training code could log is checked at the first evaluation."""
    name, metrics, task, config = job.monitor.name, job.metrics, job.task, job.overrides.config
    known = [f"train/{metric}" for metric in ("loss", *(metric.name for metric in metrics.training))]
    known += [f"{split}/{metric}" for split in job.data.val for metric in ("loss", *metrics.names)]
    if name in known or job.hooks.may_log:
        return
    if name.startswith("val/") and not job.data.val:
        raise config.error("monitor", f"nothing logs {name}, as there is no data.val")
    if name.startswith("train/"):
        may_add_names = (
            task.step_function is not None or task.turns or task.loss is None or not is_torch_loss(task.loss)
        )
        if may_add_names or any(name.startswith(f"{prefix}/") for prefix in known):
            return
    with contextlib.suppress(Interrupted):
        logged = job.evaluator({split: feed.preview() for split, feed in job.data.val.items()})
        if name not in logged:
            raise missing_monitor(config, name, dict.fromkeys(known, 0.0) | logged)
