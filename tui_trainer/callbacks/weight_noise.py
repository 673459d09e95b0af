"""Gradients taken at noisy weights, and applied to the clean ones."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from tui_trainer.builtin.arguments import by_step
from tui_trainer.callbacks.arguments import (
    Texts,
    Wholes,
    require_one_pass_a_step,
    selection,
    trainable_parameters,
)
from tui_trainer.engine.callbacks.protocol import Callback
from tui_trainer.engine.callbacks.run import Run


class WeightNoise(Callback):
    """Gaussian noise of deviation `std`, a number or a function of the step, drawn once a step."""

    def __init__(
        self,
        std: float | Callable[[int], float],
        match: Texts = None,
        types: Texts = None,
        ndim: Wholes = None,
    ) -> None:
        self._std_at = by_step("std", std, minimum=0)
        self._selection = selection(match, types, ndim)

    def setup(self, run: Run) -> None:
        self._parameters = trainable_parameters(run, self._selection)

    def start(self, run: Run) -> None:
        require_one_pass_a_step(run)
        self.setup(run)  # a later callback's `setup` may have replaced parameters

    @contextlib.contextmanager
    def around_step(self, run: Run) -> Iterator[None]:
        std = self._std_at(run.step)
        run.log(f"{run.callback_name}/std", std)
        weights = [parameter for parameter in self._parameters if std and parameter.requires_grad]
        with torch.no_grad():
            clean = [each.clone() for each in weights]  # subtracting the noise would leave rounding behind
            for each in weights:
                each.add_(torch.randn_like(each), alpha=std)
        try:
            yield
        finally:
            if weights:
                with torch.no_grad():
                    torch._foreach_copy_(weights, clean)
