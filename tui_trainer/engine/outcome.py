"""What came of a step, or of one turn in it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from tui_trainer.engine.data.feed import Window
from tui_trainer.engine.evaluation.totals import Totals
from tui_trainer.run.events import SkipCause


class Outcome(NamedTuple):
    window: Window  # the step's batches
    totals: Totals  # over all ranks
    grad_norm: float  # before clipping
    rate: float | None  # of the first group
    skipped: SkipCause | None
    applied: bool  # False also for a step that had nothing to count
    group_rates: Mapping[str, float] = {}  # if there are several
    turns: Mapping[str, "Outcome"] = {}  # those that ran, in order. Only the last can be skipped

    @classmethod
    def of_turns(cls, turns: Mapping[str, "Outcome"], rate: float | None) -> "Outcome":
        rates: dict[str, float] = {}
        totals, last = Totals(), [*turns.values()][-1]
        totals.samples = last.totals.samples
        for name, turn in turns.items():
            if not totals.count:
                totals.count, totals.tokens = turn.totals.count, turn.totals.tokens
            totals.means |= {f"{name}/{key}": mean for key, mean in turn.totals.means.items()}
            totals.tallies |= turn.totals.tallies
            rates |= {} if turn.rate is None else {f"lr/{name}": turn.rate}
            rates |= {key.replace("lr", f"lr/{name}", 1): one for key, one in turn.group_rates.items()}
        loss = sum(turn.totals.loss for turn in turns.values() if turn.totals.count)
        totals.means = {"loss": (loss, totals.count)} | totals.means
        norm = math.hypot(*(turn.grad_norm for turn in turns.values()))
        applied = not last.skipped and any(turn.applied for turn in turns.values())
        return cls(last.window, totals, norm, rate, last.skipped, applied, rates, turns)
