"""The callback protocol."""

import contextlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from tui_trainer.engine.callbacks.run import Run
from tui_trainer.engine.forward import BatchResult, Context


class Callback:
    """Define the methods that you need. Deriving from this class is optional.

    A callback with `state_dict` and `load_state_dict` is checkpointed. The random generators are seeded
    before each call, alike on all ranks, so what a callback draws is repeatable and changes no other draw.
    `stop.wait_for` reads its `done` attribute.
    """

    def setup(self, run: Run) -> None:
        """At each launch, once data and model are built, and before the optimizer is."""

    def start(self, run: Run) -> None:
        """Before a launch's first step, with any saved state loaded; and again after each rewind."""

    def epoch_start(self, run: Run) -> None:
        """Before an epoch's first batch is drawn."""

    def around_step(self, run: Run) -> AbstractContextManager[Any]:
        """A context around the forward and backward passes of one step."""
        return contextlib.nullcontext()

    def after_batch(
        self, run: Run, batch: Any, result: BatchResult, context: Context
    ) -> Mapping[str, Any] | None:
        """In training, and in the live model's evaluation.

        Returned scalars are averaged like the loss, as `SPLIT/KEY`.
        """
        return None

    def before_update(self, run: Run) -> None:
        """The gradients are finite, unscaled and not yet clipped."""

    def step_end(self, run: Run, applied: bool) -> None:
        """`applied` is False if the update was skipped."""

    def epoch_end(self, run: Run) -> None:
        """After an epoch's last step, before its evaluation."""

    def models(self) -> Mapping[str, nn.Module]:
        """Further models to evaluate, save and export beside the live one, by name."""
        return {}

    def finish(self, run: Run) -> None:
        """The final weights are in the model, and the test set is still to be scored."""
