"""Gaussian noise on the gradients, which fades as training goes on."""

import torch

from tui_trainer.builtin.arguments import finite_number
from tui_trainer.callbacks.arguments import (
    Texts,
    Wholes,
    require_one_pass_a_step,
    selection,
    trainable_parameters,
)
from tui_trainer.engine.callbacks.protocol import Callback
from tui_trainer.engine.callbacks.run import Run
from tui_trainer.engine.optim.gradients import gradients_of


class GradientNoise(Callback):
    """The variance is std^2 / step^decay. The noise is added before clipping."""

    def __init__(
        self, std: float, decay: float = 0.55, match: Texts = None, types: Texts = None, ndim: Wholes = None
    ) -> None:
        self._std = finite_number("std", std, minimum=0)
        self._decay = finite_number("decay", decay, minimum=0)
        self._selection = selection(match, types, ndim)

    def setup(self, run: Run) -> None:
        self._parameters = trainable_parameters(run, self._selection)

    def start(self, run: Run) -> None:
        require_one_pass_a_step(run)
        self.setup(run)  # a later callback's `setup` may have replaced parameters

    def before_update(self, run: Run) -> None:
        std = self._std * run.step ** (-self._decay / 2)
        run.log(f"{run.callback_name}/std", std)
        for gradient in gradients_of(self._parameters):
            gradient.add_(torch.randn_like(gradient), alpha=std)
