"""Numbers that move as training goes on: a weight by the step, and the rate by a table."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tui_trainer.builtin.arguments import finite_number, one_of, whole_number


class Ramp:
    """`initial` up to step `after`, then on its way to `final`, which it reaches `steps` later and keeps."""

    def __init__(
        self, initial: float = 0.0, final: float = 1.0, *, steps: int, after: int = 0, shape: str = "linear"
    ) -> None:
        self.initial = finite_number("initial", initial)
        self.final = finite_number("final", final)
        self.steps = whole_number("steps", steps)
        self.after = whole_number("after", after, minimum=0)
        self.shape = one_of("shape", shape, "linear", "cosine", "geometric")
        if shape == "geometric" and min(self.initial, self.final) <= 0:
            raise ValueError(f"a geometric ramp needs initial and final above 0, not {initial} and {final}")

    def __call__(self, step: int) -> float:
        progress = (step - self.after) / self.steps
        if progress <= 0:
            return self.initial
        if progress >= 1:
            return self.final
        if self.shape == "geometric":
            return self.initial * math.pow(self.final / self.initial, progress)
        if self.shape == "cosine":
            progress = (1 - math.cos(math.pi * progress)) / 2
        return self.initial + (self.final - self.initial) * progress


class RateTable(LRScheduler):
    """`rates` maps an epoch, from 1, to the first group's rate from then on. Other groups keep their ratio.

    Until the first entry the optimizer's own rates hold.
    """

    interval = "epoch"

    def __init__(self, optimizer: Optimizer, rates: Mapping[int | str, float]) -> None:
        if not isinstance(rates, Mapping) or not rates:
            raise ValueError(f"rates must map epochs to rates, such as {{1: 0.1, 30: 0.01}}, not {rates!r}")
        self.rates: dict[int, float] = {}
        for key, rate in rates.items():  # an override and JSON both give keys as text
            epoch = whole_number("an epoch in rates", int(key) if str(key).isdecimal() else key)
            if epoch in self.rates:
                raise ValueError(f"rates has epoch {epoch} twice")
            self.rates[epoch] = finite_number(f"the rate of epoch {epoch}", rate, minimum=0)
        if not optimizer.param_groups[0]["lr"]:
            raise ValueError("RateTable scales the optimizer's rates, so the first one cannot be 0")
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        own = [float(rate) for rate in self.base_lrs]
        begun = [epoch for epoch in self.rates if epoch <= self.last_epoch + 1]
        return [self.rates[max(begun)] * (rate / own[0]) if begun else rate for rate in own]

    def state_dict(self) -> dict[str, Any]:
        """Without the table, so that a resumed run follows the one in its config."""
        return {key: value for key, value in super().state_dict().items() if key != "rates"}
