"""Pictures that a generator makes of the same noise, now and then."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tui_trainer import Run
from tui_trainer.builtin.arguments import as_list, finite_number, require, whole_number
from tui_trainer.callbacks.arguments import Recurring, refusal, some_of


class NoiseSamples(Recurring):
    """Logs a grid of `count` pictures, under the callback's key.

    `generator` names a submodule or a method of the model, or of the further model `weights`, such as an
    average. It gets normal noise of `shape` for each picture, and gives pixels in `value_range`.
    """

    def __init__(
        self,
        generator: str,
        shape: int | Sequence[int],
        count: int = 18,
        value_range: Sequence[float] = (-1, 1),
        weights: str | None = None,
        every_steps: int | None = None,
        every_epochs: int | None = None,
    ) -> None:
        require("generator", generator, isinstance(generator, str), "the name of a submodule or a method")
        self._generator, self._weights = generator, weights
        self._shape = [whole_number("count", count), *(whole_number("shape", one) for one in as_list(shape))]
        ends = [finite_number("value_range", end) for end in as_list(value_range)]
        require(
            "value_range", value_range, len(ends) == 2 and ends[0] < ends[1], "black and white, as [0, 1]"
        )
        self._black, self._white = ends
        super().__init__(every_steps, 1 if every_steps is None and every_epochs is None else every_epochs)
        self._has_warned = False

    def setup(self, run: Run) -> None:
        self._noise = torch.randn(self._shape)  # the same at each launch, as `setup` is seeded

    def start(self, run: Run) -> None:
        """The untrained generator's pictures, so that a wrong shape is refused before any training."""
        if self._weights is not None and self._weights not in run.models:
            known = some_of(run.models) or "none"
            raise refusal(run, f"weights must name another callback's model, and there is {known}")
        if run.step == 0:
            try:
                run.log_image(run.callback_name, self._grid(run))
            except Exception as error:
                raise refusal(run, self._fault(error)) from error

    def _act(self, run: Run) -> None:
        try:
            run.log_image(run.callback_name, self._grid(run))
        except Exception as error:  # a picture is not worth a run
            if not self._has_warned:
                self._has_warned = True
                run.warn(str(refusal(run, f"no picture at step {run.step}, as {self._fault(error)}")))

    def _grid(self, run: Run) -> Tensor:
        other = None if self._weights is None else run.models[self._weights]
        model = run.model if other is None else other
        with run.evaluating(other), run.autocast():
            noise = self._noise.to(run.device, next(model.parameters()).dtype, copy=True)
            made: Any = attrgetter(self._generator)(model)(noise)
        pictures = made[:, None] if made.ndim == 3 else made
        if pictures.ndim != 4 or pictures.shape[1] not in (1, 3, 4):
            raise ValueError(f"it must give NxHxW or NxCxHxW with 1, 3 or 4 channels, not {list(made.shape)}")
        count, channels, height, width = pictures.shape
        rows = max(1, round(math.sqrt(count / 2)))  # a terminal is about twice as wide as it is high
        columns = math.ceil(count / rows)
        levels = (pictures.float().cpu() - self._black) / (self._white - self._black)
        cells = functional.pad(levels, (0, 1, 0, 1, 0, 0, 0, rows * columns - count), value=0.25)
        cells = cells.view(rows, columns, channels, height + 1, width + 1).permute(2, 0, 3, 1, 4)
        return cells.reshape(channels, rows * (height + 1), columns * (width + 1))[:, :-1, :-1]

    def _fault(self, error: Exception) -> str:
        return (
            f"{self._generator} failed on noise of the shape {self._shape}: {type(error).__name__}: {error}"
        )
