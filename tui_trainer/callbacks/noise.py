"""Gaussian noise on the weights or on their gradients."""

import contextlib
import inspect
from collections.abc import Iterator

import torch

from tui_trainer import Callback, Run
from tui_trainer.builtin.arguments import ByStep, by_step, finite_number
from tui_trainer.callbacks.arguments import Texts, Wholes, criteria, parameter_names, refusal
from tui_trainer.callbacks.sharding import noise_like, own_part


class _Noise(Callback):
    def __init__(self, match: Texts, types: Texts, ndim: Wholes) -> None:
        self._criteria = criteria(match, types, ndim)

    def setup(self, run: Run) -> None:
        if not run.parameters(*self._criteria):  # frozen ones count, as they may be released later
            raise refusal(run, f"no trainable parameter fits. There is {parameter_names(run)}")

    def start(self, run: Run) -> None:
        self._parameters = list(run.parameters(*self._criteria).values())
        closure = inspect.signature(run.optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            name = type(run.optimizer).__name__
            raise refusal(run, f"{name} compares several passes over a batch, which noise would spoil")


class WeightNoise(_Noise):
    """Gradients are taken at noisy weights, and applied to the clean ones.

    `std` is a number or a function of the step. The noise is drawn once a step.
    """

    def __init__(self, std: ByStep, match: Texts = None, types: Texts = None, ndim: Wholes = None) -> None:
        super().__init__(match, types, ndim)
        self._std_at = by_step("std", std, minimum=0)

    @contextlib.contextmanager
    def around_step(self, run: Run) -> Iterator[None]:
        std = self._std_at(run.step)
        run.log(f"{run.callback_name}/std", std)
        weights = [parameter for parameter in self._parameters if std and parameter.requires_grad]
        with torch.no_grad():
            clean = [each.clone() for each in weights]  # subtracting the noise would leave rounding behind
            for each in weights:
                each.add_(noise_like(each), alpha=std)
        try:
            yield
        finally:
            if weights:  # aliases are made only now, as an RNN on CUDA moves its weights to new storage
                torch._foreach_copy_(
                    [own_part(each.detach()) for each in weights], list(map(own_part, clean))
                )


class GradientNoise(_Noise):
    """The variance is std^2 / step^decay. The noise is added before clipping."""

    def __init__(
        self, std: float, decay: float = 0.55, match: Texts = None, types: Texts = None, ndim: Wholes = None
    ) -> None:
        super().__init__(match, types, ndim)
        self._std = finite_number("std", std, minimum=0)
        self._decay = finite_number("decay", decay, minimum=0)

    def before_update(self, run: Run) -> None:
        std = self._std * run.step ** (-self._decay / 2)
        run.log(f"{run.callback_name}/std", std)
        for parameter in self._parameters:
            if (gradient := parameter.grad) is not None:
                if gradient.is_sparse:
                    parameter.grad = gradient.coalesce()
                    gradient = parameter.grad.values()
                gradient.add_(noise_like(gradient), alpha=std)
