"""The one figure that picks the best weights and drives early stopping."""

import difflib
import math
from collections.abc import Collection, Iterable
from typing import Any

from tui_trainer.config import Config
from tui_trainer.config.errors import ConfigError
from tui_trainer.engine.evaluation.metrics import Metrics
from tui_trainer.run.events import Mode

_SAVED = ("best", "best_step", "to_beat", "latest", "latest_step", "waited", "target_counts", "replaced")


class Monitor:
    def __init__(self, name: str, mode: Mode) -> None:
        self.name = name
        self.mode = mode
        self.reset()

    def reset(self) -> None:
        self.best: float | None = None
        self.best_step: int | None = None
        self.to_beat: float | None = None  # the best of the scheduled evaluations, which patience goes by
        self.latest: float | None = None
        self.latest_step: int | None = None
        self.waited = 0  # scheduled evaluations since the best of them
        self.target_counts = False  # whether `stop.wait_for` was done when `latest` was measured
        # The flat config and the state of the monitor before this one, until this one has a score.
        self.replaced: dict[str, Any] | None = None

    def is_better(self, value: float) -> bool:
        return self._beats(value, self.best)

    def compete(self, value: float, step: int) -> bool:
        """A score that counts for the best weights and for nothing else. True for a new best."""
        self.latest, self.latest_step, self.target_counts = value, step, False
        if is_best := self.is_better(value):
            self.best, self.best_step = value, step
        return is_best

    def record(self, value: float, step: int, *, target_counts: bool) -> bool:
        """A scheduled evaluation's score. True for a new best."""
        is_best = self.compete(value, step)
        self.target_counts, self.replaced = target_counts, None
        if self._beats(value, self.to_beat):
            self.to_beat, self.waited = value, 0
        else:
            self.waited += 1
        return is_best

    def has_reached(self, target: float) -> bool:
        if self.latest is None or not self.target_counts or not math.isfinite(self.latest):
            return False
        return self.latest <= target if self.mode == "min" else self.latest >= target

    def _beats(self, value: float, other: float | None) -> bool:
        if not math.isfinite(value):
            return False
        return other is None or (value < other if self.mode == "min" else value > other)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SAVED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({"to_beat": state["best"], "replaced": None} | state)  # older ones lack these


def default_monitor(val_sets: Collection[str]) -> str:
    return f"{next(iter(val_sets), 'train')}/loss"


def choose_monitor(config: Config, val_sets: Collection[str], metrics: Metrics) -> Monitor:
    stated = config.settings.monitor
    if stated is None:
        return Monitor(default_monitor(val_sets), "min")
    if stated.name.startswith(("test/", "quick/")):
        raise config.error(
            "monitor", f"{stated.name} must not pick anything; monitor a figure of `val` or `train`"
        )
    if (mode := stated.mode or metrics.mode_of(stated.name)) is None:
        known = [f"{split}/{name}" for split in (*val_sets, "train") for name in ("loss", *metrics.names)]
        close = difflib.get_close_matches(stated.name, known, 1)
        nearest = f" Or did you mean {close[0]}?" if close else ""
        raise config.error(
            "monitor",
            f"nothing is known to log {stated.name}. If your own code does, say which way is better: "
            f"{{name: {stated.name}, mode: max}} or min.{nearest}",
        )
    return Monitor(stated.name, mode)


def missing_monitor(config: Config, name: str, logged: Iterable[str]) -> ConfigError:
    names = list(logged)
    close = difflib.get_close_matches(name, names, 1)
    nearest = f"; did you mean {close[0]}?" if close else ""
    return config.error("monitor", f"nothing logs {name}. There is {', '.join(names) or 'nothing'}{nearest}")
