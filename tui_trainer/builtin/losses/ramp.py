"""A number that moves with the step."""

import math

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
