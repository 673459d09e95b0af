"""Fits a loaded state to a config with other metrics, another `monitor` or another `data.drop_last`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tui_trainer.config.changes import new_metrics
from tui_trainer.engine.epochs import Epochs
from tui_trainer.engine.evaluation.metrics import Metrics
from tui_trainer.engine.evaluation.monitor import Monitor
from tui_trainer.engine.plan import Planner

Flat = Mapping[str, Any]


@dataclass(eq=False)
class ConfigChange:
    now: Flat  # the launch's config
    default_monitor: str
    metrics: Metrics
    monitor: Monitor
    epochs: Epochs
    planner: Planner

    def adapt(self, then: Flat) -> None:
        """`then` is the config of the checkpoint that has just been loaded."""
        self.epochs.add_metrics(self._new_metrics(then))
        if not self.has_same_monitor(then):
            self._change_monitor(then)
        if then["data.drop_last"] != self.now["data.drop_last"]:
            self.planner.allow_for_other_epochs(is_over=self.epochs.closing)

    def has_same_monitor(self, then: Flat) -> bool:
        """The same figure, computed in the same way, and better in the same direction."""
        monitor = self.monitor
        if self._new_metrics(then) & set(monitor.name.split("/")[1:]):
            return False
        if all(then.get(key) == self.now.get(key) for key in ("monitor.name", "monitor.mode")):
            return True
        name = then.get("monitor.name") or self.default_monitor
        return (name, then.get("monitor.mode") or self.metrics.mode_of(name)) == (monitor.name, monitor.mode)

    def _change_monitor(self, then: Flat) -> None:
        """A monitor that never had a score may have been a typo, and going back from it loses nothing."""
        monitor = self.monitor
        replaced = monitor.replaced or {"config": dict(then), "state": monitor.state_dict()}
        if self.has_same_monitor(replaced["config"]):
            monitor.load_state_dict(replaced["state"])
        else:
            monitor.reset()
            monitor.replaced = replaced
            self.epochs.forget_score()

    def _new_metrics(self, then: Flat) -> set[str]:
        return {self.metrics.names[index] for index in new_metrics(then, self.now)}
