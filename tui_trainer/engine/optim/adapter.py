"""Brings torch's, timm's and users' schedulers to one form: how each is stepped, saved, and where it ends."""

import inspect
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from tui_trainer.config import Config
from tui_trainer.run.events import Mode

_COUNT = re.compile(r".*(epoch|step|iter|update).*|[nti]")
_NOT_DATA = "__left_out__"


class SchedulerAdapter:
    def __init__(self, own: Any, mode: Mode, config: Config, key: str) -> None:
        if not hasattr(own, "step") or not hasattr(own, "state_dict"):
            raise config.error(
                key, f"must build an object with step and state_dict, not {type(own).__name__}"
            )
        for one in (own, *_held_by(own, {id(own)})):
            if isinstance(one, lr_scheduler.ReduceLROnPlateau) and one.mode != mode:
                raise config.error(f"{key}.mode", f"contradicts the monitor, whose mode is {mode}")
        self.own = own
        self.is_plateau = isinstance(own, lr_scheduler.ReduceLROnPlateau)
        self.counts_updates = hasattr(own, "step_update")
        self.interval = None if self.is_plateau else own_interval(own)
        self.end = _end_of(own)
        self.score = score_parameter(own)
        self._counts = [name for name in _required(own) if name != self.score]
        if not self.is_plateau and (self._counts[1:] or not all(map(_COUNT.fullmatch, self._counts))):
            raise config.error(
                key,
                f"its step needs `{self._counts[-1]}`. It can be given the `epoch` or the `step`, "
                "and the monitored value as `metric`",
            )

    def tick(self, count: int, score: float | None) -> None:
        """`count` ticks have passed. `score` is the monitored value, if the last of them gave one."""
        if self.score is not None and score is not None:
            self.own.step(**dict.fromkeys(self._counts, count), **{self.score: score})
        elif self.score is None or self.score not in _required(self.own):
            self.own.step(**dict.fromkeys(self._counts, count))

    def state_dict(self) -> dict[str, Any]:
        """A scheduler's own may include functions and other schedulers, or leave out the state of those."""
        held = [_data_of(scheduler.state_dict()) for scheduler in _held_by(self.own, {id(self.own)})]
        return {"scheduler": _data_of(self.own.state_dict()), "held": held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        schedulers = [self.own, *_held_by(self.own, {id(self.own)})]
        for scheduler, saved in zip(schedulers, [state["scheduler"], *state.get("held", ())], strict=False):
            scheduler.load_state_dict(_filled(saved, scheduler.state_dict()))


def arguments_of(function: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):  # a function in C has no signature
        return {}


def score_parameter(scheduler: Any) -> str | None:
    """The name under which its `step` takes the monitored value."""
    takes = arguments_of(getattr(scheduler, "step", None))
    return next((name for name in ("metric", "metrics") if name in takes), None)


def own_interval(scheduler: Any) -> str | None:
    """What a tick is, if the methods of a scheduler or of its class tell."""
    if hasattr(scheduler, "step_update"):  # it is told of the steps besides
        return "epoch"
    return "evaluation" if _required(scheduler) == [score_parameter(scheduler)] else None


def _required(scheduler: Any) -> list[str]:
    return [
        name
        for name, one in arguments_of(getattr(scheduler, "step", None)).items()
        if name != "self"
        and one.default is one.empty
        and one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]


def _is_scheduler(value: Any) -> bool:
    return hasattr(value, "step") and hasattr(value, "load_state_dict") and not isinstance(value, Optimizer)


def _held_by(scheduler: Any, seen: set[int]) -> Iterator[Any]:
    for value in getattr(scheduler, "__dict__", {}).values():
        items = (
            value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else [value]
        )
        for item in filter(_is_scheduler, items):
            if id(item) not in seen:
                seen.add(id(item))
                yield item
                yield from _held_by(item, seen)


def _data_of(state: Any) -> Any:
    if type(state) is dict:
        return {key: _data_of(value) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_data_of, state))
    is_code = callable(state) or isinstance(state, Optimizer) or _is_scheduler(state)
    return _NOT_DATA if is_code else state


def _filled(saved: Any, live: Any) -> Any:
    """The inverse of `_data_of`: what was left out comes from the scheduler that was just built."""
    if type(saved) is dict and isinstance(live, dict):
        return {key: _filled(value, live.get(key)) for key, value in saved.items()}
    if type(saved) in (list, tuple) and type(live) is type(saved) and len(live) == len(saved):
        return type(saved)(map(_filled, saved, live))
    return live if isinstance(saved, str) and saved == _NOT_DATA else saved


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
