"""Fits a loaded state to a config with other metrics, another `monitor` or another `data.drop_last`."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tui_trainer.config.changes import new_metrics
from tui_trainer.engine.checkpoints.store import Store
from tui_trainer.engine.job import Job

Flat = Mapping[str, Any]


def adapt(job: Job, then: Flat) -> None:
    """`then` is the flat config of the checkpoint that the job has just loaded."""
    _adapt_metrics(job, then)
    if not _has_same_monitor(job, then):
        _adapt_monitor(job, then)
    if then["data.drop_last"] != job.launch_config.flat["data.drop_last"]:
        _adapt_length(job)


def adapt_checkpoints(job: Job, store: Store, then: Flat) -> None:
    """Under a new monitor the checkpoints lose their scores, and the old best one is kept for good."""
    if _has_same_monitor(job, then):
        return
    monitor, step = job.monitor, job.progress.step
    old_best = store.infos[step].best_step
    store.infos = {
        info.step: msgspec.structs.replace(info, value=None, pinned=info.pinned or info.step == old_best)
        for info in store.infos.values()
    }
    store.infos[step] = msgspec.structs.replace(store.infos[step], best_step=monitor.best_step)
    outcome = "starts afresh" if monitor.best_step is None else f"is that of step {monitor.best_step} again"
    pinned = f"; step {old_best}, the best until now, is pinned" if old_best in store.infos else ""
    job.reporter.say(f"the monitor has changed, so the best {monitor.name} {outcome}{pinned}")


def reset_plateau(scheduler: object) -> None:
    """Before a new monitor's first score. The rate stays where it is."""
    if isinstance(scheduler, ReduceLROnPlateau):
        scheduler.best = math.inf if scheduler.mode == "min" else -math.inf
        scheduler.num_bad_epochs = scheduler.cooldown_counter = 0


def _adapt_metrics(job: Job, then: Flat) -> None:
    """A metric that has missed a part of the epoch gives no figure for the whole of it."""
    progress = job.progress
    if progress.epoch_steps:
        late = _new_metric_names(job, then)
        progress.late_metrics = sorted({*progress.late_metrics, *late})
        for name in late:
            progress.totals.tallies.pop(name, None)


def _adapt_monitor(job: Job, then: Flat) -> None:
    """A monitor that never had a score may have been a typo, and going back from it loses nothing."""
    monitor = job.monitor
    replaced = monitor.replaced or {"config": dict(then), "state": monitor.state_dict()}
    if _has_same_monitor(job, replaced["config"]):
        monitor.load_state_dict(replaced["state"])
    else:
        monitor.reset()
        monitor.replaced, job.progress.evaluated_at = replaced, None
    if isinstance(job.schedule.scheduler, ReduceLROnPlateau):
        job.schedule.scheduler.mode = monitor.mode


def _adapt_length(job: Job) -> None:
    """So that a schedule still ends with the run, though the epochs so far had another length."""
    progress = job.progress
    is_over = "epoch" in progress.owed
    steps, epochs = progress.step - (0 if is_over else progress.epoch_steps), progress.epoch + is_over
    if job.first_epoch_steps is not None:
        progress.surplus_steps = steps - epochs * job.first_epoch_steps


def _has_same_monitor(job: Job, then: Flat) -> bool:
    """The same figure, computed in the same way, and better in the same direction."""
    monitor, now = job.monitor, job.launch_config.flat
    if _new_metric_names(job, then) & set(monitor.name.split("/")[1:]):
        return False
    if all(then.get(key) == now.get(key) for key in ("monitor.name", "monitor.mode")):
        return True
    name = then.get("monitor.name") or f"{next(iter(job.data.val), 'train')}/loss"
    return (name, then.get("monitor.mode") or job.metrics.mode_of(name)) == (monitor.name, monitor.mode)


def _new_metric_names(job: Job, then: Flat) -> set[str]:
    return {job.metrics.names[index] for index in new_metrics(then, job.launch_config.flat)}
