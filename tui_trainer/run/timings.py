"""What `Timing` events add up to, and what holds a run back."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tui_trainer.run.events import Timing

_RECENT = 10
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
    """An older version's, which count no steps and have no parts, do not mix with the others."""
    return [one for one in list(timings)[-_RECENT:] if bool(one.steps) == bool(timings[-1].steps)]


def parts_of(timings: Sequence[Timing]) -> list[Part]:
    """They add up to the whole."""

    def part(name: str) -> Part:
        return Part(name, sum(getattr(timing, name) for timing in timings))

    if not any(timing.steps for timing in timings):
        return [part(name) for name in ("data", "compute", "evaluation", "saving")]
    passes = [part(name) for name in ("forward", "backward", "update")]
    rarer = [part("ranks"), Part("restarts", sum(_by_name(timings, "restarts").values()))]
    rarer = [one for one in rarer if one.seconds]
    rarer += [Part(name, seconds, True) for name, seconds in _by_name(timings, "callbacks").items()]
    other = Part("other", max(0.0, part("compute").seconds - sum(one.seconds for one in passes + rarer)))
    return [part("data"), *passes, *rarer, part("evaluation"), part("saving"), other]


def bottleneck(timings: Sequence[Timing]) -> Cause | None:
    """The largest part that is out of proportion. Forward, backward and update are what a run is for."""
    if not sum(map(seconds_of, lately := recent(timings))) > 0:
        return None
    return max([*_of_steps(lately), *_between_steps(timings)], default=None)


def _of_steps(timings: Sequence[Timing]) -> Iterator[Cause]:
    total = sum(map(seconds_of, timings))
    for name, seconds, is_callback in parts_of(timings):
        share = seconds / total
        if is_callback and share > 0.2:
            yield Cause(
                share, "callback", f"in {name}", f"The callback {name} takes {share:.0%} of the time."
            )
        elif name == "data" and share > 0.3:
            advice = f"The loader is the bottleneck: steps wait {share:.0%} of their time. {_MORE_WORKERS}"
            yield Cause(share, "loader", "waiting for data", advice)
        elif name == "restarts" and share > 0.2:
            [(whose, _)] = _by_name(timings, "restarts").most_common(1)
            advice = (
                f"The loader's workers start again for the callback {whose}, which takes {share:.0%} of the "
                "time. They do so at an epoch's hooks, and when the data changes."
            )
            yield Cause(share, "callback", f"for {whose}", advice)
        elif name == "ranks" and share > 0.2:
            late = Counter((one.late_rank, one.late_in) for one in timings).most_common(1)[0][0]
            why = "" if late[0] is None else f" Rank {late[0]} is slower, in {late[1]}."
            advice = f"Steps wait {share:.0%} of their time for other ranks.{why}"
            yield Cause(share, "ranks", "waiting for ranks", advice)
        elif name == "other" and share > 0.5:
            advice = f"Metrics, the scheduler and logging take {share:.0%} of the time."
            yield Cause(share, "other", "around the step", advice)


def _between_steps(timings: Sequence[Timing]) -> Iterator[Cause]:
    """These come seldom, so only a longer stretch that has several of them tells their share."""
    total = sum(map(seconds_of, timings))
    for name, limit, verb in (("evaluation", 0.4, "Evaluate"), ("saving", 0.2, "Save")):
        spells = [seconds for timing in timings if (seconds := getattr(timing, name))]
        if len(spells) > 1 and (share := sum(spells) / total) > limit:
            advice = f"{name.capitalize()} takes {share:.0%} of the time. {verb} less often."
            yield Cause(share, name, f"in {name}", advice)


def _by_name(timings: Sequence[Timing], field: str) -> Counter[str]:
    seconds: Counter[str] = Counter()
    for timing in timings:
        seconds.update(getattr(timing, field))
    return seconds
