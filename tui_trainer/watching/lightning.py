"""Lightning saves and stops by its own means, at the end of a batch, and tells what `self.log` was given."""

from __future__ import annotations

import importlib
import math
from typing import Any

from . import probe as probes
from .probe import Probe


def watch_lightning(probe: Probe, package: Any) -> None:
    def add_callback(trainer: Any, *_: Any, **__: Any) -> None:
        if not any(isinstance(callback, _Watching) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, _callback(package.__name__))

    for name in ("fit", "validate", "test") if hasattr(package, "Trainer") else ():
        probe.patches.before(package.Trainer, name, probe.guarded(add_callback))


def _callback(package: str) -> Any:
    """Lightning comes under two names, each with its own base class."""
    base = importlib.import_module(package).Callback
    return type("TuiTrainer", (_Watching, base), {"__reduce__": lambda _: (_callback, (package,))})()


class _Watching:
    """It holds no probe, as `ddp_spawn` sends it to the ranks."""

    _trainer: Any = None
    _seen: dict[str, Any] = {}  # noqa: RUF012 (replaced, never changed)
    _logged_at = _reached = 0

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        if probe := probes.active:
            probe.framework, self._trainer = self, trainer
            self._reached = probe.step
            probe.guarded(self._tell_plan)(probe)

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        if (probe := probes.active) and probe.step != self._logged_at:  # and not in mid-accumulation
            self._log(trainer)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if (probe := probes.active) and probe.step != self._reached:
            self._reached = probe.step
            probe.reach(self)

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        self._log(trainer)
        self.on_exception()

    def on_exception(self, *_: Any) -> None:
        self._trainer = None
        if probe := probes.active:
            probe.framework = None

    def _log(self, trainer: Any, *_: Any) -> None:
        if (probe := probes.active) and not trainer.sanity_checking:
            probe.guarded(self._log_news)(probe, trainer)

    on_train_epoch_start = on_validation_end = on_test_end = _log

    def _log_news(self, probe: Probe, trainer: Any) -> None:
        # The public property computes them anew, which may read from the device or wait for other ranks.
        metrics = dict(trainer._logger_connector._callback_metrics)
        fresh = (name for name, value in metrics.items() if value is not self._seen.get(name))
        if news := {name: metrics[name] for name in fresh if f"{name}_step" not in metrics}:
            probe.log(news)
        self._seen, self._logged_at = metrics, probe.step

    def _tell_plan(self, probe: Probe) -> None:
        trainer = self._trainer
        is_known = trainer.max_epochs != -1 or trainer.max_steps > 0
        left = trainer.estimated_stepping_batches - trainer.global_step if is_known else -1
        is_ours = 0 < left < math.inf and len(trainer.optimizers) == 1  # it counts each optimizer's updates
        probe.tell("plan", {"framework": "Lightning", "total_steps": probe.step + left if is_ours else None})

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
