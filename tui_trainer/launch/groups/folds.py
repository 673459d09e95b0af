"""Cross-validation: a group with a run for each fold, and their scores side by side."""

import csv
import io
from collections.abc import Callable, Mapping

from tui_trainer.config import Config
from tui_trainer.config.values import VALUE
from tui_trainer.run import text
from tui_trainer.run.events import Evaluated
from tui_trainer.run.files import write_whole
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import surviving_events
from tui_trainer.run.read.history import csv_text
from tui_trainer.run.read.reader import read_status


def numbers_of(config: Config) -> list[int]:
    """The folds to train. There are none in a single run, which may be one of them."""
    if (folds := config.settings.folds) is None or folds.current is not None:
        return []
    return list(folds.only or range(1, folds.k + 1))


def config_of(config: Config, number: int) -> Config:
    assert config.settings.folds is not None
    _refuse_shared_state(config)
    return config.with_values({"folds": {"k": config.settings.folds.k, "only": None, "current": number}})


def report(
    config: Config, folder: RunFolder, done: Mapping[int, RunFolder], warn: Callable[[str], None]
) -> dict[str, float]:
    """`mean/NAME` over the folds that have that score, and from two on the sample's `std/NAME`."""
    scores = {number: _scores_of(fold, config) for number, fold in done.items()}
    names = list(dict.fromkeys(name for fold in scores.values() for name in fold))
    gaps = []  # its journal was cut short, or the metrics changed between two folds
    for number, fold in scores.items():
        if missing := [name for name in names if name not in fold]:
            gaps.append(f"fold {number} has no {text.some_of(missing)}")
    if gaps:
        warn(f"each mean is over the folds that have the score: {'; '.join(gaps)}")
    figures = {}
    for name in names:
        values = [fold[name] for fold in scores.values() if name in fold]
        mean = figures[f"mean/{name}"] = sum(values) / len(values)
        if len(values) > 1:
            squares = sum((value - mean) * (value - mean) for value in values)
            figures[f"std/{name}"] = (squares / (len(values) - 1)) ** 0.5
    writer = csv.writer(table := io.StringIO(), lineterminator="\n")
    writer.writerow(["fold", *map(csv_text, names)])
    writer.writerows([number, *map(fold.get, names)] for number, fold in scores.items())
    writer.writerows([row, *(figures.get(f"{row}/{name}") for name in names)] for row in ("mean", "std"))
    write_whole(folder.table("fold"), table.getvalue().encode(errors="backslashreplace"))
    return figures


def _scores_of(fold: RunFolder, config: Config) -> dict[str, float]:
    """Of the weights in the fold's `model.pt`."""
    status = read_status(fold)
    step = status.best.step if config.settings.ends_with_best and status.best else status.step
    return {
        name: value
        for event in surviving_events(fold.journal, [Evaluated])
        for name, value in event.values.items()
        if (name.startswith("val/") and event.step == step)
        or (name.startswith("test/") and event.step == status.step)
    }


def _refuse_shared_state(config: Config) -> None:
    """An object that is there already would carry what it learnt into the next fold."""
    settings = config.settings
    parts = {name: getattr(settings, name) for name in ("model", "loss", "step", "optimizer", "scheduler")}
    parts |= {f"callbacks.{name}": part for name, part in settings.callbacks.items()}
    for key, part in parts.items():
        is_named = isinstance(part, dict) and VALUE in part and key not in ("loss", "step")
        is_live = config.is_live(part) and hasattr(part, "state_dict") and (key != "loss" or _learns(part))
        if is_named or is_live:
            raise config.error(key, "each fold builds its own, so give a class or a function, not an object")


def _learns(loss: object) -> bool:
    return not hasattr(loss, "parameters") or next(loss.parameters(), None) is not None
