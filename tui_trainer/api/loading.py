"""`load`: a run's model, in someone else's process, which it leaves as it found it."""

import os
import warnings
from pathlib import Path

from torch import nn

from tui_trainer.engine.checkpoints.weights import find_weights
from tui_trainer.engine.compute.devices import choose_device
from tui_trainer.engine.compute.seeding import keeping_all_generators
from tui_trainer.launch.pretrained import edits_since
from tui_trainer.launch.saved_model import ON_THE_CPU, saved_model


def load(run: str | os.PathLike[str], *overrides: str, weights: str | int | None = None) -> nn.Module:
    """The model of a run or a checkpoint, in eval mode, and on the CPU unless an override names a `device`.

    `weights` is as `--weights`. Raises `Refusal` for a run, weights or overrides that cannot be used.
    """
    for override in overrides:
        if not isinstance(override, str):
            raise TypeError(f"an override is text such as 'device=cuda', not {type(override).__name__}")
    found = find_weights(Path(run), None if weights is None else str(weights), bare=True)
    config = found.config().with_values(ON_THE_CPU).with_overrides(overrides)
    if edits := edits_since(found, config):
        warnings.warn(edits, stacklevel=2)
    with keeping_all_generators():
        model = saved_model(config, found)
        model.to(choose_device(config))  # after the building, whose imports may make a device known
    return model.eval()
