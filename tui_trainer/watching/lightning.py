"""Lightning saves and stops by its own means, at the end of a batch, and tells what `self.log` was given.

We wrap its private call of the callbacks, since scripts pick theirs from the list by position, and since a
checkpoint must come after all of them.
"""

from __future__ import annotations

import math
from typing import Any

from .probe import Probe

_AFTER_LOGGING = ("on_train_epoch_start", "on_validation_end", "on_test_end", "on_train_end")


def watch_lightning(probe: Probe, module: Any) -> None:
    if not hasattr(module, "_call_callback_hooks"):  # before 2.0, where it counts as a plain loop
        return
    call, loop = module._call_callback_hooks, _LightningLoop(probe)
    note = probe.guarded(loop.note)

    def wrapper(trainer: Any, hook: str, *arguments: Any, **keywords: Any) -> None:
        call(trainer, hook, *arguments, **keywords)
        if hook != "on_train_batch_end":
            note(trainer, hook)
        elif probe.is_on:
            loop.end_batch()

    probe.patches.replace(module, "_call_callback_hooks", wrapper)


class _LightningLoop:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._trainer: Any = None  # while it trains
        self._seen: dict[str, Any] = {}
        self._logged_at = self._reached = 0

    def note(self, trainer: Any, hook: str) -> None:
        probe = self._probe
        has_stepped = hook == "on_train_batch_start" and probe.step != self._logged_at
        if has_stepped or (hook in _AFTER_LOGGING and not trainer.sanity_checking):
            self._log(trainer)
        if hook == "on_train_start":
            probe.hand_to(self)
            self._trainer, self._reached = trainer, probe.step
            self._tell_plan(trainer)
        elif hook in ("on_train_end", "on_exception"):
            probe.framework = self._trainer = None

    def end_batch(self) -> None:
        if self._probe.step != self._reached:  # and not in mid-accumulation
            self._reached = self._probe.step
            self._probe.reach(self)

    def _log(self, trainer: Any) -> None:
        # The public property computes them anew, which may read from the device or wait for other ranks.
        metrics = dict(trainer._logger_connector._callback_metrics)
        fresh = (name for name, value in metrics.items() if value is not self._seen.get(name))
        if news := {name: metrics[name] for name in fresh if f"{name}_step" not in metrics}:
            self._probe.log(news)
        self._seen, self._logged_at = metrics, self._probe.step

    def _tell_plan(self, trainer: Any) -> None:
        is_known = trainer.max_epochs != -1 or trainer.max_steps > 0
        left = trainer.estimated_stepping_batches - trainer.global_step if is_known else -1
        is_ours = 0 < left < math.inf and len(trainer.optimizers) == 1  # it counts each optimizer's updates
        self._probe.tell("plan", {"total_steps": self._probe.step + left if is_ours else None})

    def prepare_save(self) -> None:
        pass

    def save(self, stem: str, step: int) -> str:
        try:
            self._trainer.save_checkpoint(f"{stem}.ckpt")
        except Exception:
            self._trainer.strategy.barrier()  # where the ranks that did not fail are waiting
            raise
        return f"{stem}.ckpt"

    def stop(self) -> bool:
        self._trainer.fit_loop.min_epochs = self._trainer.fit_loop.epoch_loop.min_steps = None
        self._trainer.should_stop = True
        return True
