"""Runs a scheduler so that it sees only its own rates, whatever warm-up and steering make of them."""

import functools
import hashlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.optim import Optimizer, lr_scheduler

from tui_trainer.config import Builder, Config
from tui_trainer.engine.optim.adapter import SchedulerAdapter, arguments_of, own_interval, score_parameter
from tui_trainer.run.events import Mode

_PLATEAU_MEMORY = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
_LENGTH_ARGUMENTS = {lr_scheduler.CosineAnnealingLR: "T_max", lr_scheduler.OneCycleLR: "total_steps"}
_BY_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
_SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")
_Rebuild = Callable[[], SchedulerAdapter]


class Length(NamedTuple):
    """A run's, where it is known."""

    steps: int | None
    epochs: int | None
    steps_per_epoch: int | None


class Schedule:
    """A tick is a step or an epoch, by `train.scheduler_interval`."""

    def __init__(
        self,
        builder: Builder,
        optimizer: Optimizer,
        mode: Mode,
        warn: Callable[[str], None],
        turn: str | None = None,
    ) -> None:
        self.turn = turn
        self._builder, self._optimizer, self._mode, self._warn = builder, optimizer, mode, warn
        rates = [group.get("lr") for group in optimizer.param_groups]
        self.rates = [] if any(rate is None for rate in rates) else list(map(float, rates))  # type: ignore[arg-type]
        self.peak = 0.0  # of the first group, so that a rate that is still rising does not pass for the floor
        self._initial, self._as_built = list(self.rates), list(self.rates)
        self._added_at: dict[int, int] = {}  # the tick at which a callback added a group, by its index
        self._interval = ""  # it stays for the whole run, whatever becomes of the limits
        self._ticks = self._steps = 0
        self._idle_ticks = self._idle_steps = 0  # the warm-up's, if the scheduler starts after it
        self._scores: dict[int, float] = {}  # by tick, for a scheduler that takes the monitored value with it
        self.scheduler: SchedulerAdapter | None = None
        self._recipe: str | None = None
        self._rebuild: _Rebuild | None = None
        self._warned = False

    def configure(self, config: Config, run: Length) -> None:
        """A changed scheduler or length is built anew and wound forward to where the run is."""
        key, spec = config.settings.for_turn(self.turn, "scheduler")
        self._interval = self._interval or _interval(config, self._builder, key, spec)
        length = run.steps if self._interval == "step" else run.epochs
        if spec is not None and config.settings.train.schedule_after_warmup:
            self._wait_for_warmup(config, run)
            length = length and max(1, length - self._idle_ticks)
        if spec is None or not (isinstance(spec, Mapping) or callable(spec)):
            if getattr(spec, "optimizer", self._optimizer) is not self._optimizer:
                raise config.error(key, "was built for another optimizer; pass that as `optimizer`")
            if spec is not None and self.scheduler is None:
                self.scheduler = SchedulerAdapter(spec, self._mode, config, key)
            return
        described = [(name, value) for name, value in config.flat.items() if name.startswith(key)]
        described += [("warm-up", self._idle_steps)] if self._idle_steps else []
        recipe = hashlib.sha256(repr((sorted(described), length, run.steps)).encode()).hexdigest()
        if recipe != self._recipe:
            rebuild = functools.partial(self._build, config, length)
            self._replace(rebuild, None if self.scheduler is None else self.scheduler.own.state_dict())
            self._recipe, self._rebuild = recipe, rebuild

    def _wait_for_warmup(self, config: Config, run: Length) -> None:
        """An epoch in which the warm-up ends is the scheduler's first."""
        steps = config.settings.train.warmup_steps
        if (per_tick := 1 if self._interval == "step" or not steps else run.steps_per_epoch) is None:
            raise config.error(
                "train.schedule_after_warmup",
                "the scheduler counts epochs, and their length is not known; set train.steps_per_epoch",
            )
        self._idle_ticks, self._idle_steps = steps // per_tick, steps

    def made_of(self, initial: float) -> float:
        """What that rate has become: the highest of the groups that started with it, or else the first."""
        pairs = zip(self.rates, self._initial, strict=True)
        return max((rate for rate, start in pairs if start == initial), default=self.rates[0])

    def take_over(self, rates: list[float]) -> None:
        """The scheduler goes on from these, and meets any further group as it would in a plain loop."""
        for index in range(len(self.rates), len(rates)):
            self._added_at[index] = self._ticks
            self._initial = [*self._initial, rates[index]]
        self.rates = rates

    def insert_groups(self, rates: list[float]) -> None:
        """As if they had been there from the start. The rates are as this launch builds them."""
        first, now = self._as_built[0] or 1, self.rates
        self._initial = self._initial + [rate * (self._initial[0] / first) for rate in rates]
        self.rates = now + [rate * (now[0] / first) for rate in rates]
        if self._rebuild is not None and self.scheduler is not None:
            self._replace(self._rebuild, self.scheduler.own.state_dict())
            self.rates[: len(now)] = now

    def after_step(self, step: int) -> None:
        self._steps = step
        if self.scheduler is not None and self.scheduler.counts_updates and step > self._idle_steps:
            self._advance(self.scheduler.own.step_update, step - self._idle_steps)
        self._tick_if("step")

    def after_epoch(self) -> None:
        self._tick_if("epoch")

    def after_evaluation(self, monitored: float, afresh: bool) -> None:
        if (scheduler := self.scheduler) is None or 0 < self._steps <= self._idle_steps:
            return
        if scheduler.is_plateau:
            if afresh:
                worst = math.inf if self._mode == "min" else -math.inf
                vars(scheduler.own).update(best=worst, num_bad_epochs=0, cooldown_counter=0)
            scheduler.own.mode = self._mode  # a checkpoint brings that of its own monitor
            self._advance(scheduler.own.step, monitored)
        elif scheduler.score is not None:
            self._scores[self._ticks + 1] = monitored
            self._tick_if("evaluation")

    def _tick_if(self, passed: str) -> None:
        if passed == ((self.scheduler and self.scheduler.interval) or self._interval):
            self._tick()

    def _count(self, scheduler: SchedulerAdapter) -> int:
        """The ticks that it is told of. Evaluations in the warm-up make none."""
        return self._ticks - (0 if scheduler.interval == "evaluation" else self._idle_ticks)

    def warn_if_past_end(self) -> None:
        if (scheduler := self.scheduler) and self._count(scheduler) > scheduler.end and not self._warned:
            self._warned = True
            self._warn(f"the schedule has ended, and its last rate of {self.rates[0]:.3g} holds from here on")

    def _tick(self) -> None:
        self._ticks += 1
        scheduler = self.scheduler
        if scheduler and not scheduler.is_plateau and 0 < (count := self._count(scheduler)) <= scheduler.end:
            self._advance(scheduler.tick, count, self._scores.get(self._ticks))

    def _advance(self, move: Callable[..., object], *arguments: object) -> None:
        self._optimizer._opt_called = True  # type: ignore[attr-defined]  # a skipped step moves it on too
        self.peak = max(self.peak, self.rates[0])
        groups = self._show(self.rates)
        move(*arguments)
        self.rates = [float(group["lr"]) for group in groups]

    def _show(self, rates: list[float]) -> list[dict[str, Any]]:
        """The scheduler must find its own rates in the optimizer."""
        groups = self._optimizer.param_groups
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        return groups

    def _replace(self, rebuild: _Rebuild, old_state: dict[str, Any] | None) -> None:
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

    def _build_and_wind(self, rebuild: _Rebuild, old_state: dict[str, Any] | None) -> None:
        groups = self._show(self._initial)
        for group, key in itertools.product(groups, _SCHEDULER_KEYS):
            group.pop(key, None)
        self.scheduler = scheduler = rebuild()
        if scheduler.is_plateau and old_state is not None:
            vars(scheduler.own).update({key: old_state[key] for key in _PLATEAU_MEMORY})
            return
        self.rates, self.peak = [float(group["lr"]) for group in groups], 0.0
        ticks, self._ticks = self._ticks, 0
        for _ in range(ticks):
            self._tick()
            for index in (index for index, tick in self._added_at.items() if tick == self._ticks):
                self.rates[index] = self._initial[index]
        if scheduler.counts_updates and self._steps:
            self.after_step(self._steps)

    def _build(self, config: Config, length: int | None) -> SchedulerAdapter:
        key, spec = config.settings.for_turn(self.turn, "scheduler")

        def supply(target: Any, given: Mapping[str, Any]) -> dict[str, Any]:
            takes = arguments_of(target)
            extra: dict[str, Any] = {"optimizer": self._optimizer} if "optimizer" in takes else {}
            if "mode" in takes and score_parameter(target) is not None:
                extra["mode"] = self._mode
            name = _LENGTH_ARGUMENTS.get(target)
            if name is not None and name not in given and "epochs" not in given:
                if length is None:
                    raise config.error(key, f"needs {name}, since the run's length is not known")
                extra[name] = length
            return extra

        builder = self._builder.injecting(supply)
        builder.provide("optimizer", self._optimizer)  # with turns, each scheduler finds its own
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of|The epoch parameter")
            built = builder.build(spec, key) if isinstance(spec, Mapping) else spec
        if isinstance(built, type) or (callable(built) and not hasattr(built, "step")):
            built = built(self._optimizer)
        if isinstance(built, tuple) and built:  # timm's factory gives the number of epochs besides
            built = built[0]
        return SchedulerAdapter(built, self._mode, config, key)

    def state_dict(self) -> dict[str, Any]:
        return {
            "rates": self.rates,
            "initial": self._initial,
            "peak": self.peak,
            "ticks": self._ticks,
            "steps": self._steps,
            "scores": self._scores,
            "added_at": self._added_at,
            "interval": self._interval,
            "recipe": self._recipe,
            **({"scheduler": None} if self.scheduler is None else self.scheduler.state_dict()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        has_other_groups = len(state["rates"]) != len(self.rates)
        self.rates, self._initial, self._added_at = (
            state["rates"],
            state["initial"],
            state.get("added_at", {}),
        )
        self.peak, self._ticks = state["peak"], state["ticks"]
        self._steps, self._scores = state.get("steps", 0), state.get("scores", {})
        self._interval = state.get("interval", self._interval)
        if self._rebuild is not None and state["recipe"] != self._recipe:
            self._replace(self._rebuild, state["scheduler"])  # loading would bring back its old length
        elif self.scheduler is not None:
            if self._rebuild is not None and has_other_groups:
                self._replace(self._rebuild, state["scheduler"])
                self.rates, self.peak = state["rates"], state["peak"]
            self.scheduler.load_state_dict(state)


def _interval(config: Config, builder: Builder, key: str, spec: Any) -> str:
    train = config.settings.train
    if train.scheduler_interval != "auto" or spec is None:
        return train.scheduler_interval
    targets = list(_targets(spec, builder, key))
    for target in targets:
        if (own := getattr(target, "interval", None)) is not None:
            return str(own)
        if own_interval(target) and target is not lr_scheduler.ReduceLROnPlateau:
            return "epoch"  # for lengths; its ticks go by what it says itself
        if target is lr_scheduler.LambdaLR or getattr(target, "__module__", "") != lr_scheduler.__name__:
            name = getattr(target, "__name__", "this scheduler")
            raise config.error(
                "train.scheduler_interval", f"must be `step` or `epoch`: {name} could mean either"
            )
    by_steps_alone = train.steps is not None and train.epochs is None
    return "step" if by_steps_alone or any(target in _BY_STEP for target in targets) else "epoch"


def _targets(spec: Any, builder: Builder, key: str) -> Iterator[Any]:
    """The scheduler's class, and those of the schedulers nested in it."""
    if not isinstance(spec, Mapping):
        yield getattr(spec, "func", type(spec))
        return
    yield builder.resolve(spec, key)
    for nested in spec.get("schedulers", ()):
        yield from _targets(nested, builder, key)
