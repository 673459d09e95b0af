"""Two small networks for first runs. Their outputs are logits."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from tui_trainer.builtin.arguments import as_list, finite_number, flag, require, whole_number


class MLP(nn.Module):
    """Flattens each sample to `inputs` numbers and passes it through ReLU layers of the `hidden` widths."""

    def __init__(
        self, inputs: int, outputs: int, hidden: int | Sequence[int] = 128, dropout: float = 0.0
    ) -> None:
        super().__init__()
        inputs = whole_number("inputs", inputs)
        require("dropout", dropout, finite_number("dropout", dropout, minimum=0) < 1, "below 1")
        self.layers = nn.Sequential(nn.Flatten())
        for width in _sizes("hidden", hidden):
            # A layer is there even at 0, so that the weights' names do not depend on the dropout.
            dropping = nn.Dropout(dropout) if dropout else nn.Identity()
            self.layers.extend([nn.Linear(inputs, width), nn.ReLU(), dropping])
            inputs = width
        self.layers.append(nn.Linear(inputs, whole_number("outputs", outputs)))

    def forward(self, samples: Tensor) -> Any:
        return self.layers(samples)


class ConvNet(nn.Module):
    """A 3x3 convolution and a 2x2 pooling for each of `channels`, then an MLP."""

    def __init__(
        self,
        input_shape: Sequence[int],
        outputs: int,
        channels: int | Sequence[int] = (32, 64),
        hidden: int | Sequence[int] = 128,
        dropout: float = 0.0,
        batch_norm: bool = True,
    ) -> None:
        super().__init__()
        shape = _sizes("input_shape", input_shape)
        require("input_shape", input_shape, len(shape) == 3, "[channels, height, width]")
        depth, height, width = shape
        self.features = nn.Sequential()
        for next_depth in _sizes("channels", channels):
            convolution = nn.Conv2d(depth, next_depth, 3, padding=1, bias=not flag("batch_norm", batch_norm))
            norm = nn.BatchNorm2d(next_depth) if batch_norm else nn.Identity()
            self.features.append(nn.Sequential(convolution, norm, nn.ReLU(), nn.MaxPool2d(2)))
            depth, height, width = next_depth, height // 2, width // 2
        if not height or not width:
            raise ValueError(
                f"images of {shape[1]}x{shape[2]} are too small to be halved {len(self.features)} times: "
                "give fewer channels"
            )
        self.head = MLP(depth * height * width, outputs, hidden, dropout).layers

    def forward(self, images: Tensor) -> Any:
        return self.head(self.features(images))


def _sizes(name: str, sizes: int | Sequence[int]) -> list[int]:
    return [whole_number(name, size) for size in as_list(sizes)]
