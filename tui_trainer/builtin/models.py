"""Two small networks for first runs. Their outputs are logits."""

from collections.abc import Sequence

from torch import Tensor, nn

from tui_trainer.builtin.arguments import as_list, finite_number, flag, whole_number


class MLP(nn.Module):
    """Flattens each sample to `inputs` numbers and passes it through ReLU layers of the `hidden` widths."""

    def __init__(
        self, inputs: int, outputs: int, hidden: int | Sequence[int] = 128, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.layers = _dense(whole_number("inputs", inputs), hidden, outputs, dropout)

    def forward(self, samples: Tensor) -> Tensor:
        logits: Tensor = self.layers(samples)
        return logits


class ConvNet(nn.Module):
    """A 3x3 convolution and a 2x2 pooling for each of `channels`, then dense layers of the `hidden` widths.

    `input_shape` is (channels, height, width).
    """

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
        if len(shape) != 3:
            raise ValueError(f"input_shape must be [channels, height, width], not {input_shape!r}")
        depth, height, width = shape
        self.features = nn.Sequential()
        for next_depth in _sizes("channels", channels):
            self.features.append(_convolution(depth, next_depth, flag("batch_norm", batch_norm)))
            depth, height, width = next_depth, height // 2, width // 2
        if not height or not width:
            raise ValueError(
                f"images of {shape[1]}x{shape[2]} are too small to be halved {len(self.features)} times: "
                "give fewer channels"
            )
        self.head = _dense(depth * height * width, hidden, outputs, dropout)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(images))
        return logits


def _convolution(inputs: int, outputs: int, batch_norm: bool) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=not batch_norm),
        nn.BatchNorm2d(outputs) if batch_norm else nn.Identity(),
        nn.ReLU(),
        nn.MaxPool2d(2),
    )


def _dense(inputs: int, hidden: int | Sequence[int], outputs: int, dropout: float) -> nn.Sequential:
    if finite_number("dropout", dropout, minimum=0) >= 1:
        raise ValueError(f"dropout must be below 1, not {dropout!r}")
    layers = nn.Sequential(nn.Flatten())
    for width in _sizes("hidden", hidden):
        layers.extend([nn.Linear(inputs, width), nn.ReLU()])
        # Present even at 0, so that the weights' names do not depend on the dropout.
        layers.append(nn.Dropout(dropout) if dropout else nn.Identity())
        inputs = width
    return layers.append(nn.Linear(inputs, whole_number("outputs", outputs)))


def _sizes(name: str, sizes: int | Sequence[int]) -> list[int]:
    return [whole_number(name, size) for size in as_list(sizes)]
