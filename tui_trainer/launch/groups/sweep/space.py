"""What a sweep's command line asks for: the swept keys, and the config of each trial."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path

from tui_trainer.config import Config
from tui_trainer.config.config import config_loader, is_under
from tui_trainer.config.values import read_number
from tui_trainer.errors import Refusal
from tui_trainer.run.ledger import SEED, Axis, Values, setting_of

MOST_TRIALS = 1000

_CALL = re.compile(r"(\w+)\((.*)\)", re.S)
_TOKEN = re.compile(r"""(?<!\w)(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.S)  # quoted text is one token


class Space:
    """It reads the config files once, so an edit does not reach a sweep that is under way."""

    def __init__(self, sources: Sequence[Path], overrides: Sequence[str], trials: int | None) -> None:
        self._load, self._overrides = config_loader(sources), overrides
        self.axes = _axes(overrides)
        self.is_search = trials is not None and trials < size(self.axes)
        self.total = _total(self.axes, trials)

    def config(self, values: Values, seed: int | None = None) -> Config:
        """`seed` is the sweep's own. It is each trial's too, or splits the data where seeds are swept."""
        kept = (word for word in self._overrides if _key(word) in values or _key(word) not in self.axes)
        config = self._load([f"{key}={values[key]}" if (key := _key(w)) in values else w for w in kept])
        if seed is not None and config.settings.seed is None:
            config = config.with_values({"seed": seed})
        if seed is not None and SEED in values and config.settings.data.split_seed is None:
            config = config.with_values({"data.split_seed": seed})
        return config

    def base(self, axes: Mapping[str, Axis], seed: int | None = None) -> Config:
        """The sweep's own config, which has each key's first value."""
        return self.config(setting_of({key: _samples(axis)[0] for key, axis in axes.items()}), seed)

    def to_check(self) -> list[Config]:
        """The whole grid. Of a search that is too large for that, each value with the others' first."""
        samples = {key: _samples(axis) for key, axis in self.axes.items()}
        if math.prod(map(len, samples.values())) <= MOST_TRIALS:
            return [self.config(values) for values in _product(samples)]
        first = {key: values[0] for key, values in samples.items()}
        return [self.config(first | {key: value}) for key, values in samples.items() for value in values]


def size(axes: Mapping[str, Axis]) -> float:
    return math.prod(len(axis.choices) or math.inf for axis in axes.values())


def grid(axes: Mapping[str, Axis]) -> Iterator[Values]:
    """The last key changes fastest."""
    return _product({key: axis.choices for key, axis in axes.items()})


def spell(number: float) -> str:
    return f"{number:.6g}"


def meaning(choice: str) -> object:
    """Equal for 1e-3 and 0.001."""
    return choice.replace(", ", ",") if (number := read_number(choice)) is None else number


def _product(choices: Mapping[str, Sequence[str]]) -> Iterator[Values]:
    return (dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))


def _samples(axis: Axis) -> Sequence[str]:
    """A range's ends, and a point between them that no key of whole numbers would take."""
    if axis.range is None:
        return axis.choices
    low, high = axis.range
    return [spell(low), spell(low + (high - low) / math.pi), spell(high)]


def _key(override: str) -> str:
    return override.partition("=")[0].strip().lstrip("+")


def _axes(overrides: Sequence[str]) -> dict[str, Axis]:
    axes, keys = {}, [_key(word).lstrip("~") for word in overrides]
    for place, (key, word) in enumerate(zip(keys, overrides, strict=True)):
        if (axis := _axis(key, word.partition("=")[2].strip())) is None:
            continue
        if keys.count(key) > 1 or is_under(key, keys[place + 1 :]):
            raise Refusal(f"{key} is swept, and another override sets it too; give it once, and last")
        if is_under(key, ["monitor"]):
            raise Refusal(f"{key} cannot be swept: it is the goal by which all trials are ranked")
        if key == SEED and (axis.range or "null" in axis.choices):
            raise Refusal("seed takes whole numbers, such as seed=1,2,3 or seed=range(1,4)")
        axes[key] = axis
    if not axes:
        raise Refusal("nothing is swept; give a key several values, such as optimizer.lr=1e-3,3e-3")
    return dict(sorted(axes.items(), key=lambda item: item[0] == SEED))  # a setting's repeats stay together


def _axis(key: str, text: str) -> Axis | None:
    """None for an ordinary override."""
    choices = _split(text)
    calls = [call for call in map(_CALL.fullmatch, choices) if call]
    if calls and len(choices) > 1:
        raise Refusal(f"{key}: {calls[0][0]} must stand alone, or in quotes if it is meant as text")
    if calls:
        name, arguments = calls[0][1], _split(calls[0][2])
        if name in ("interval", "log"):
            return _range(key, name, arguments)
        if name not in ("range", "choice"):
            raise Refusal(f"{key}: there is no {name}(); a sweep knows range, interval, log and choice")
        choices = _steps(key, arguments) if name == "range" else arguments
    elif len(choices) == 1:
        return None
    if not all(choices):
        raise Refusal(f"{key}: {text} has an empty choice; write a list without spaces, or quote it")
    if len(set(map(meaning, choices))) < len(choices):
        raise Refusal(f"{key}: {text} has a choice twice")
    return Axis(tuple(choices))


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def _numbers(arguments: Sequence[str]) -> list[float]:
    """Empty unless all are finite numbers."""
    numbers = [one for one in map(read_number, arguments) if one is not None and math.isfinite(one)]
    return numbers if len(numbers) == len(arguments) else []


def _range(key: str, name: str, arguments: Sequence[str]) -> Axis:
    ends, is_log = _numbers(arguments), name == "log"
    if len(ends) != 2 or ends[0] >= ends[1] or (is_log and ends[0] <= 0):
        raise Refusal(f"{key}: {name} takes two numbers{' above 0' if is_log else ''}, the lower one first")
    return Axis(range=(float(ends[0]), float(ends[1])), log=is_log)


def _steps(key: str, arguments: Sequence[str]) -> list[str]:
    numbers = [Decimal(str(number)) for number in _numbers(arguments)]  # 0.1 + 0.2 must be 0.3
    if not 1 <= len(numbers) <= 3 or numbers[2:] == [0]:
        raise Refusal(f"{key}: range takes a start, an end and perhaps a step, as in range(1,4)")
    start, end, step = [*([Decimal(0)] if len(numbers) == 1 else []), *numbers, Decimal(1)][:3]
    if not 1 <= (count := math.ceil((end - start) / step)) <= MOST_TRIALS:
        raise Refusal(f"{key}: this range has {max(count, 0):,} values, and may have 1 to {MOST_TRIALS:,}")
    return [f"{start + index * step:f}" for index in range(count)]


def _total(axes: Mapping[str, Axis], trials: int | None) -> int:
    if trials is None and (ranges := [key for key, axis in axes.items() if axis.range]):
        raise Refusal(f"{ranges[0]} is a range, so say with --trials how many trials to run")
    total = int(min(size(axes), math.inf if trials is None else trials))
    if total < 1:
        raise Refusal(f"--trials must be at least 1, not {trials}")
    if total > MOST_TRIALS:
        advice = "; give fewer choices, or sample them with --trials" if trials is None else ""
        raise Refusal(f"these are {total:,} trials, and a sweep's limit is {MOST_TRIALS:,}{advice}")
    if SEED in axes and total % (seeds := len(axes[SEED].choices)):
        raise Refusal(f"each setting is run with {seeds} seeds, so --trials must be a multiple of {seeds}")
    return total
