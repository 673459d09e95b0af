"""Runs side by side, for `ls` and the start screen: what each is listed with, and how to pick and sort."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tui_trainer.errors import Refusal
from tui_trainer.run.events import Plan
from tui_trainer.run.folder import RunFolder, differing_keys
from tui_trainer.run.journal import JournalReader
from tui_trainer.run.ledger import Axis, read_ledger
from tui_trainer.run.names import metric_of
from tui_trainer.run.read.reader import RunReader
from tui_trainer.run.status import Status
from tui_trainer.run.tags import edited, read_edits


@dataclass(eq=False)
class Listed:
    reader: RunReader
    status: Status
    config: dict[str, Any] = field(default_factory=dict)  # by dotted key, with its tags as edited
    created: float = 0.0

    @classmethod
    def read(cls, reader: RunReader) -> "Listed":
        """Raises `Refusal`."""
        identity = reader.folder.read_identity()
        config = identity.config | {"tags": edited(identity.config, read_edits(reader.folder))}
        run = cls(reader, reader.status(), config, identity.created)
        if run.is_sweep:  # its own config has only the first value of each swept key
            config |= {key: _as_typed(axis) for key, axis in read_ledger(run.folder).axes.items()}
        return run

    @property
    def folder(self) -> RunFolder:
        return self.reader.folder

    @cached_property
    def shown(self) -> str:
        return str(self.folder)

    @property
    def is_sweep(self) -> bool:
        return self.status.of_sweep

    @property
    def tags(self) -> list[str]:
        return list(self.config.get("tags", ()))

    @property
    def score(self) -> tuple[str, float] | None:
        """Its name and value. A group is judged by its mean, and not by the member that came last."""
        if (best := self.status.best) is None:
            return None
        mean = f"mean/{best.name}"
        return (mean, self.status.metrics[mean]) if mean in self.status.metrics else (best.name, best.value)

    def value(self, name: str) -> Any:
        """Of a column, a setting or a metric. The monitored one counts at its best, others as last logged."""
        if name in COLUMNS:
            return COLUMNS[name](self)
        for known in (self.status.settings, self.config):
            for key in (name, f"{name}._target_"):
                if key in known:
                    return known[key]
        is_monitored = self.status.best is not None and self.status.best.name == name
        return self.value("best") if is_monitored else self.status.metrics.get(name)


COLUMNS: dict[str, Callable[[Listed], Any]] = {
    "best": lambda run: run.score and run.score[1],
    "run": lambda run: run.shown,
    "state": lambda run: run.status.shown_state,
    "step": lambda run: run.status.step,
    "epoch": lambda run: run.status.epoch,
    "time": lambda run: run.status.seconds,
    "created": lambda run: run.created or None,
}


def _as_typed(axis: Axis) -> str:
    if axis.range is None:
        return ",".join(axis.choices)
    return f"{'log' if axis.log else 'interval'}({axis.range[0]:g},{axis.range[1]:g})"


def names_in(runs: Sequence[Listed]) -> list[str]:
    """All that `Listed.value` knows of any of them."""
    metrics = {name for run in runs for name in run.status.metrics}
    keys = {key.removesuffix("._target_") for run in runs for key in (*run.config, *run.status.settings)}
    return [*COLUMNS, *sorted(metrics), *sorted(keys - metrics)]


def differences(runs: Sequence[Listed]) -> dict[RunFolder, dict[str, Any]]:
    """Against the runs of the same name. One that is alone under its name is compared with all."""
    ours = [run for run in runs if not run.folder.foreign]
    by_name = defaultdict(list)
    for run in ours:
        by_name[run.status.name].append(run.config)
    keys = {name: differing_keys(configs) for name, configs in by_name.items() if len(configs) > 1}
    of_all = differing_keys([run.config for run in ours]) if len(keys) < len(by_name) else []
    return {
        run.folder: {
            key: run.config[key]
            for key in keys.get(run.status.name, of_all)
            if key in run.config and key != "name"
        }
        for run in runs
    }


def has_value(run: Listed, name: str, typed: str) -> bool:
    """Numbers are compared as numbers, so that 1e-3 finds 0.001."""
    return run.value(name) is None if typed in ("null", "~") else _is_spelled(run.value(name), typed)


def _is_spelled(value: Any, typed: str) -> bool:
    if isinstance(value, list) and typed[:1] + typed[-1:] == "[]":
        items = typed[1:-1].split(",") if typed[1:-1].strip() else []
        if len(items) == len(value) and all(map(_is_spelled, value, map(str.strip, items))):
            return True
    if isinstance(value, int | float) and not isinstance(value, bool):
        with contextlib.suppress(ValueError):
            return value == float(typed)
    as_json = json.dumps(value, ensure_ascii=False)
    return typed in (str(value), as_json) or (
        isinstance(value, list) and typed.replace(" ", "") == as_json.replace(" ", "")
    )


def in_order(runs: Sequence[Listed], name: str) -> list[Listed]:
    """Scores with the best first, all else rising; `-NAME` turns that round. Runs without it come last."""
    name, is_turned = name.removeprefix("-"), name.startswith("-")
    signs: dict[str, int] = {}
    ranked, rest = [], []
    for run in runs:
        value = run.value(name)
        if value is None or (isinstance(value, float) and math.isnan(value)):
            rest.append(run)
        elif not isinstance(value, int | float):
            ranked.append(((True, str(value), 0.0), run))
        else:  # scores of different names cannot be compared, so each name's stand together
            measure = run.status.best.name if name == "best" and run.status.best else name
            if measure not in signs:
                signs[measure] = -1 if _is_higher_better(run, measure) else 1
            ranked.append(((False, measure, signs[measure] * value), run))
    return [run for _, run in sorted(ranked, key=lambda pair: pair[0], reverse=is_turned)] + rest


def _is_higher_better(run: Listed, name: str) -> bool:
    """The run's first plan says so, near the start of its journal."""
    if run.folder.foreign or name not in (*run.status.metrics, run.status.monitor):
        return False
    with contextlib.suppress(Refusal):
        if run.is_sweep:
            return read_ledger(run.folder).goal == (name, "max")
        for plan in JournalReader((run.folder.members() or [run.folder])[0], [Plan]).read(1 << 14):
            return isinstance(plan, Plan) and plan.modes.get(metric_of(name)) == "max"
    return False
