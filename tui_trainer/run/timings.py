"""What `Timing` events add up to, and what holds a run back."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from tui_trainer.run.events import Timing

T = TypeVar("T")
_Key = tuple[str, bool]  # a part's name, and whether it is a callback's

_RECENT = 10  # reports
_ROUNDS = 3  # from one spell to the next
_RARE, _LAST = ("ranks", "restarts"), ("evaluation", "saving", "other")
# The share from which a part is out of proportion. Forward, backward and update are what a run is for.
_LIMITS = {"data": 0.3, "ranks": 0.2, "restarts": 0.2, "evaluation": 0.4, "saving": 0.2, "other": 0.5}
_CALLBACK_LIMIT = 0.2
_MORE_WORKERS = "Raise data.workers, or num_workers if the DataLoader is your own."


class Part(NamedTuple):
    name: str
    seconds: float
    is_callback: bool = False


class Cause(NamedTuple):
    share: float  # of the time
    word: str
    brief: str  # follows the share
    advice: str


def seconds_of(timing: Timing) -> float:
    return timing.data + timing.compute + timing.evaluation + timing.saving


def recent(timings: Sequence[Timing]) -> list[Timing]:
    return _of_last_segment(timings)[-_RECENT:]


def parts_of(timings: Sequence[Timing]) -> list[Part]:
    """They add up to the whole."""
    seconds = _sums(item for timing in timings for item in _split(timing).items())
    parts = [Part(name, spent, is_callback) for (name, is_callback), spent in seconds.items()]
    parts = [part for part in parts if part.seconds or part.is_callback or part.name not in _RARE]
    return sorted(parts, key=lambda part: part.name in _LAST and not part.is_callback)


def bottleneck(timings: Sequence[Timing]) -> Cause | None:
    """The largest part that is out of proportion, be it in each step or in spells that come again."""
    timings = _of_last_segment(timings)
    spells: defaultdict[_Key, list[int]] = defaultdict(list)  # the reports in which each was too large
    for index, timing in enumerate(timings):
        total = seconds_of(timing)
        for key, seconds in _split(timing).items():
            if seconds > total * _limit(key):
                spells[key].append(index)
    causes = []
    for key, indices in spells.items():
        stretch = _stretch(timings, indices)
        total, seconds = sum(map(seconds_of, stretch)), sum(_split(one).get(key, 0.0) for one in stretch)
        if total > 0 and seconds > total * _limit(key):
            causes.append(_cause(*key, seconds / total, stretch))
    return max(causes, default=None)


def _of_last_segment(timings: Sequence[Timing]) -> list[Timing]:
    """An earlier launch may have had other settings, another machine or another version."""
    return [one for one in timings if one.segment == timings[-1].segment]


def _split(timing: Timing) -> dict[_Key, float]:
    """An older version's report counts no steps, and does not split `compute`."""
    inner = {("compute", False): timing.compute}
    if timing.steps:
        inner = {(name, False): getattr(timing, name) for name in ("forward", "backward", "update", "ranks")}
        inner["restarts", False] = sum(timing.restarts.values())
        inner |= {(name, True): seconds for name, seconds in timing.callbacks.items()}
    split = {("data", False): timing.data, **inner}
    split |= {("evaluation", False): timing.evaluation, ("saving", False): timing.saving}
    if timing.steps:
        split["other", False] = max(0.0, timing.compute - sum(inner.values()))
    return split


def _limit(key: _Key) -> float:
    name, is_callback = key
    return _CALLBACK_LIMIT if is_callback else _LIMITS.get(name, math.inf)


def _stretch(timings: list[Timing], spells: list[int]) -> list[Timing]:
    """The reports that tell a part's share: the recent ones, and the whole rounds of its last spells.

    There are none if it was a single hiccup, or has stopped coming.
    """
    first, *later = spells[-_ROUNDS - 1 :]
    if not later:
        return timings if len(timings) == 1 else []
    if len(timings) - later[-1] > max(_RECENT, 2 * (later[-1] - first) / len(later)):
        return []
    return timings[min(first + 1, max(len(timings) - _RECENT, 0)) :]


def _cause(name: str, is_callback: bool, share: float, timings: Sequence[Timing]) -> Cause:
    if is_callback:
        return Cause(share, "callback", f"in {name}", f"The callback {name} takes {share:.0%} of the time.")
    if name == "data":
        advice = f"The loader is the bottleneck: steps wait {share:.0%} of their time. {_MORE_WORKERS}"
        return Cause(share, "loader", "waiting for data", advice)
    if name == "restarts":
        whose = _largest(item for one in timings for item in one.restarts.items())
        advice = (
            f"The loader's workers start again for the callback {whose}, which takes {share:.0%} of the "
            "time. They do so at an epoch's hooks, and when the data changes."
        )
        return Cause(share, "callback", f"for {whose}", advice)
    if name == "ranks":
        rank, phase = _largest(((one.late_rank, one.late_in), one.ranks) for one in timings)
        why = "" if rank is None else f" Rank {rank} is slower, in {phase}."
        advice = f"Steps wait {share:.0%} of their time for other ranks.{why}"
        return Cause(share, "ranks", "waiting for ranks", advice)
    if name == "other":
        advice = f"Metrics, the scheduler and logging take {share:.0%} of the time."
        return Cause(share, "other", "around the step", advice)
    verb = "Save" if name == "saving" else "Evaluate"
    advice = f"{name.capitalize()} takes {share:.0%} of the time. {verb} less often."
    return Cause(share, name, f"in {name}", advice)


def _sums(items: Iterable[tuple[T, float]]) -> dict[T, float]:
    sums: defaultdict[T, float] = defaultdict(float)
    for key, seconds in items:
        sums[key] += seconds
    return sums


def _largest(items: Iterable[tuple[T, float]]) -> T:
    return max(_sums(items).items(), key=lambda item: item[1])[0]
