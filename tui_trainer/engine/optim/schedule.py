"""Runs a torch scheduler so that it sees only its own rates, whatever warm-up and steering make of them."""

import hashlib
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tui_trainer.config import Builder, Config
from tui_trainer.run.events import Mode

_PLATEAU_MEMORY = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
_LENGTH_ARGUMENTS = {lr_scheduler.CosineAnnealingLR: "T_max", lr_scheduler.OneCycleLR: "total_steps"}
_BY_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
_SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")


class Schedule:
    def __init__(
        self, builder: Builder, optimizer: Optimizer, mode: Mode, warn: Callable[[str], None]
    ) -> None:
        self._builder, self._optimizer, self._mode, self._warn = builder, optimizer, mode, warn
        self.rates = [float(group["lr"]) for group in optimizer.param_groups]
        self.peak = 0.0  # of the first group, so that a rate that is still rising does not pass for the floor
        self.interval = ""  # what a tick is; it stays for the whole run, whatever becomes of the limits
        self.scheduler: Any = None
        self._initial = list(self.rates)
        self._ticks = 0
        self._recipe: str | None = None
        self._rebuild: Callable[[], Any] | None = None
        self._end = math.inf
        self._warned = False

    def configure(self, config: Config, total_steps: int | None, total_epochs: int | None) -> None:
        """A changed scheduler or length is built anew and wound forward to where the run is."""
        spec = config.settings.scheduler
        self.interval = self.interval or _interval(config, self._builder)
        length = total_steps if self.interval == "step" else total_epochs
        if spec is None or not (isinstance(spec, Mapping) or callable(spec)):
            if getattr(spec, "optimizer", self._optimizer) is not self._optimizer:
                raise config.error("scheduler", "was built for another optimizer; pass that as `optimizer`")
            self.scheduler, self._end = spec, _end_of(spec)
            return
        described = [(key, value) for key, value in config.flat.items() if key.startswith("scheduler")]
        recipe = hashlib.sha256(repr((sorted(described), length, total_steps)).encode()).hexdigest()
        if recipe != self._recipe:
            rebuild = lambda: self._build(config, length)  # noqa: E731
            self._replace(rebuild, None if self.scheduler is None else self.scheduler.state_dict())
            self._recipe, self._rebuild = recipe, rebuild

    def tick(self) -> None:
        """One step or one epoch has passed."""
        self._ticks += 1
        if self.scheduler is None or isinstance(self.scheduler, ReduceLROnPlateau):
            return
        if self._ticks <= self._end:
            self._advance()

    def warn_if_past_end(self) -> None:
        if self._ticks > self._end and not self._warned:
            self._warned = True
            self._warn(f"the schedule has ended, and its last rate of {self.rates[0]:.3g} holds from here on")

    def report(self, monitored: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self._advance(monitored)

    def _advance(self, *arguments: float) -> None:
        groups = self._optimizer.param_groups
        for group, rate in zip(groups, self.rates, strict=True):
            group["lr"] = rate
        self._optimizer._opt_called = True  # type: ignore[attr-defined]  # a skipped step moves it on too
        self.peak = max(self.peak, self.rates[0])
        self.scheduler.step(*arguments)
        self.rates = [float(group["lr"]) for group in groups]

    def _replace(self, rebuild: Callable[[], Any], old_state: dict[str, Any] | None) -> None:
        """If this fails, also while winding forward, nothing has changed: a live setting may be refused."""
        groups = self._optimizer.param_groups
        own, before = dict(vars(self)), [dict(group) for group in groups]
        try:
            self._build_and_wind(rebuild, old_state)
        except BaseException:
            vars(self).update(own)
            for group, options in zip(groups, before, strict=True):
                group.update(options)
            raise

    def _build_and_wind(self, rebuild: Callable[[], Any], old_state: dict[str, Any] | None) -> None:
        groups = self._optimizer.param_groups
        for group, rate in zip(groups, self._initial, strict=True):
            group["lr"] = rate
            for key in _SCHEDULER_KEYS:
                group.pop(key, None)
        self.scheduler = rebuild()
        self._end = _end_of(self.scheduler)
        if isinstance(self.scheduler, ReduceLROnPlateau) and old_state is not None:
            vars(self.scheduler).update({key: old_state[key] for key in _PLATEAU_MEMORY})
            return
        self.rates, self.peak = [float(group["lr"]) for group in groups], 0.0
        ticks, self._ticks = self._ticks, 0
        for _ in range(ticks):
            self.tick()

    def _build(self, config: Config, length: int | None) -> Any:
        def supply(target: Any, given: Mapping[str, Any]) -> dict[str, Any]:
            extra: dict[str, Any] = {"optimizer": self._optimizer} if _takes_optimizer(target) else {}
            if target is ReduceLROnPlateau:
                if given.get("mode", self._mode) != self._mode:
                    raise config.error(
                        "scheduler.mode", f"contradicts the monitor, whose mode is {self._mode}"
                    )
                extra["mode"] = self._mode
            name = _LENGTH_ARGUMENTS.get(target)
            if name is not None and name not in given and "epochs" not in given:
                if length is None:
                    raise config.error("scheduler", f"needs {name}, since the run's length is not known")
                extra[name] = length
            return extra

        spec = config.settings.scheduler
        with self._builder.injecting(supply), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of|The epoch parameter")
            built = self._builder.build(spec, "scheduler") if isinstance(spec, Mapping) else spec
        if not hasattr(built, "step") and callable(built):
            built = built(self._optimizer)
        if not hasattr(built, "step") or not hasattr(built, "state_dict"):
            raise config.error(
                "scheduler", f"must build an object with step and state_dict, not {type(built).__name__}"
            )
        return built

    def state_dict(self) -> dict[str, Any]:
        return {
            "rates": self.rates,
            "initial": self._initial,
            "peak": self.peak,
            "ticks": self._ticks,
            "interval": self.interval,
            "recipe": self._recipe,
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rates, self._initial = state["rates"], state["initial"]
        self.peak, self._ticks = state["peak"], state["ticks"]
        self.interval = state.get("interval", self.interval)
        if self._rebuild is not None and state["recipe"] != self._recipe:
            self._replace(self._rebuild, state["scheduler"])  # loading would bring back its old length
        elif self.scheduler is not None:
            self.scheduler.load_state_dict(state["scheduler"])


def _interval(config: Config, builder: Builder) -> str:
    train, spec = config.settings.train, config.settings.scheduler
    if train.scheduler_interval != "auto" or spec is None:
        return train.scheduler_interval
    targets = list(_targets(spec, builder))
    for target in targets:
        if (own := getattr(target, "interval", None)) is not None:
            return str(own)
        if target is lr_scheduler.LambdaLR or getattr(target, "__module__", "") != lr_scheduler.__name__:
            name = getattr(target, "__name__", "this scheduler")
            raise config.error(
                "train.scheduler_interval", f"must be `step` or `epoch`: {name} could mean either"
            )
    by_steps_alone = train.steps is not None and train.epochs is None
    return "step" if by_steps_alone or any(target in _BY_STEP for target in targets) else "epoch"


def _targets(spec: Any, builder: Builder) -> Iterator[Any]:
    """The scheduler's class, and those of the schedulers nested in it."""
    if not isinstance(spec, Mapping):
        yield getattr(spec, "func", type(spec))
        return
    yield builder.resolve(spec, "scheduler")
    for nested in spec.get("schedulers", ()):
        yield from _targets(nested, builder)


def _takes_optimizer(target: Any) -> bool:
    try:
        return "optimizer" in inspect.signature(target).parameters
    except (TypeError, ValueError):
        return False


def _end_of(scheduler: Any) -> float:
    """The last tick that it has a rate for. Past it, a cosine would rise again and OneCycleLR raise."""
    if isinstance(scheduler, lr_scheduler.OneCycleLR):
        return int(scheduler.total_steps) - 1
    if isinstance(scheduler, lr_scheduler.CosineAnnealingLR):
        return int(scheduler.T_max)
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        return float([0, *scheduler._milestones][-1] + _end_of(scheduler._schedulers[-1]))
    if isinstance(scheduler, lr_scheduler.ChainedScheduler):
        return min(map(_end_of, scheduler._schedulers))
    return math.inf
