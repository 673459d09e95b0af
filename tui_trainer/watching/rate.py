"""The factor that the user steers. It is in an optimizer only during the update, so no scheduler sees it."""

from __future__ import annotations

import math
from typing import Any

from .values import number

_UNDO_DEPTH = 100


class Rate:
    def __init__(self) -> None:
        # Each is a fraction, so that a rate that was set comes out exactly. The last one holds.
        self._factors = [(1.0, 1.0)]
        self._aim: float | None = None
        self._scaled: list[tuple[dict[str, Any], Any, Any]] = []  # a group, its own rate, and ours
        self.is_steered = False

    @property
    def factors(self) -> list[float]:
        return [above / below for above, below in self._factors]

    def set(self, rate: float) -> None:
        """It becomes a factor at the next step, as the scheduler may move on before that."""
        self._aim, self.is_steered = rate, True

    def scale(self, factor: float) -> None:
        above, below = self._factors[-1]
        if not 0 < (self._aim or above / below) * factor < math.inf:
            raise ValueError("that would take the rate out of the range of numbers")
        if self._aim is None:
            self._push(above * factor, below)
        else:
            self._aim *= factor

    def undo(self) -> None:
        if self._aim is None and len(self._factors) == 1:
            raise ValueError("there is no change of the rate to undo")
        if self._aim is None:
            self._factors.pop()
        self._aim = None

    def settle(self, optimizer: Any) -> bool:
        """True if a rate that was set has just become a factor. That waits while the scheduler's is 0."""
        if self._aim is None or not (own := float(optimizer.param_groups[0].get("lr") or 0)):
            return False
        self._push(self._aim, own)
        self._aim = None
        return True

    def apply(self, optimizer: Any) -> None:
        above, below = self._factors[-1]
        for group in optimizer.param_groups if above != below else ():
            if (own := group.get("lr")) is not None:
                group["lr"] = own / below * above
                self._scaled.append((group, own, group["lr"]))

    def restore(self) -> None:
        while self._scaled:
            group, own, ours = self._scaled.pop()
            if group["lr"] is ours:  # some optimizers write their own
                group["lr"] = own

    def _push(self, above: float, below: float) -> None:
        self._factors, self.is_steered = [*self._factors[-_UNDO_DEPTH:], (above, below)], True


def rate_of(optimizer: Any) -> Any:
    rate = optimizer.param_groups[0].get("lr")
    return rate if type(rate) is float else number(rate)
