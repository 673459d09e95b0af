"""One loss over several heads of a model."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from tui_trainer.builtin.arguments import finite_number
from tui_trainer.builtin.losses.wrapping import built_loss
from tui_trainer.losses import Loss, adapt_loss


class AuxiliaryLoss(nn.Module):
    """Adds the other heads' losses to the first one's, in training only. Metrics see the first head.

    `weight` scales the other heads: one number for all of them, or one for each.
    """

    def __init__(self, loss: Loss, weight: float | Sequence[float] = 1.0) -> None:
        super().__init__()
        self.loss = built_loss("loss", loss)
        self._call = adapt_loss(self.loss, padded=True)
        self._weight: float | list[float]
        if isinstance(weight, list | tuple):
            self._weight = [finite_number("weight", each, minimum=0) for each in weight]
        else:
            self._weight = finite_number("weight", weight, minimum=0)

    def forward(self, output: Any, target: Any, batch: Any, context: Any) -> dict[str, Any]:
        first, *others = _heads(output)
        result = {"output": first} | self._call(first, target, batch, context)
        if not context.training or not others:
            return result
        result["head_0"] = result["loss"]
        for index, (head, weight) in enumerate(zip(others, self._weights(len(others)), strict=True), 1):
            if head is not None:  # a head that is switched off, as in torchvision's Inception
                loss = result[f"head_{index}"] = self._call(head, target, batch, context)["loss"]
                result["loss"] = result["loss"] + weight * loss
        return result

    def _weights(self, heads: int) -> list[float]:
        if not isinstance(self._weight, list):
            return [self._weight] * heads
        if len(self._weight) != heads:
            raise ValueError(
                f"weight has {len(self._weight)} number(s), but the model has {heads} head(s) after the first"
            )
        return self._weight


def _heads(output: Any) -> list[Any]:
    if isinstance(output, Mapping):
        output = list(output.values())
    heads = list(output) if isinstance(output, list | tuple) else [output]
    if not heads or heads[0] is None:
        raise ValueError("the model returned no first head")
    return heads
