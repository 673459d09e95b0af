"""What the losses that wrap others share."""

from collections.abc import Mapping
from typing import Any

from tui_trainer.losses import RESERVED_KEYS, Loss


def built_loss(name: str, loss: Any) -> Loss:
    """Refuses what a config hands over when a nested loss is written as only the outer one may be."""
    if isinstance(loss, str):
        raise ValueError(
            f"{name} is the text {loss!r}, and a nested name is not built: write {{_target_: {loss}}}"
        )
    if isinstance(loss, type) or not callable(loss):
        raise ValueError(f"{name} must be a loss, such as {{_target_: MSELoss}}, not {loss!r}")
    checked: Loss = loss
    return checked


def named_scalars(result: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in result.items() if key not in RESERVED_KEYS}
