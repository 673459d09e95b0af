"""`load`: a run's model, in someone else's process, which it leaves as it found it."""

import os
import random
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tui_trainer.config import Builder, Config
from tui_trainer.config.values import REF
from tui_trainer.engine.build import built_job
from tui_trainer.engine.checkpoints.snapshot import load_into
from tui_trainer.engine.checkpoints.weights import Weights, find_weights
from tui_trainer.engine.compute.devices import choose_device
from tui_trainer.engine.compute.hardware import Hardware
from tui_trainer.engine.compute.seeding import Seeder, keeping_all_generators, keeping_host_generators
from tui_trainer.engine.data.sets import DataBuilder
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.engine.plan import run_length, steps_per_epoch
from tui_trainer.launch.builders import make_builder
from tui_trainer.launch.pretrained import edits_since
from tui_trainer.launch.scratch import scratch_setup

_CPU = torch.device("cpu")
_ON_THE_CPU = {"device": "cpu", "devices": 1}


def load(run: str | os.PathLike[str], *overrides: str, weights: str | int | None = None) -> nn.Module:
    """The model of a run or a checkpoint, in eval mode, and on the CPU unless an override names a `device`.

    `weights` is as `--weights`. Raises `Refusal` for a run, weights or overrides that cannot be used.
    """
    for override in overrides:
        if not isinstance(override, str):
            raise TypeError(f"an override is text such as 'device=cuda', not {type(override).__name__}")
    found = find_weights(Path(run), None if weights is None else str(weights), bare=True)
    config = found.config().with_values(_ON_THE_CPU).with_overrides(overrides)
    if edits := edits_since(found, config):
        warnings.warn(edits, stacklevel=2)
    with keeping_all_generators():
        model = _filled(config.with_values(_ON_THE_CPU | {"memory.recompute": None}), found)
        model.to(choose_device(config))  # after the building, whose imports may make a device known
    return model.eval()


def _filled(config: Config, weights: Weights) -> nn.Module:
    model = _model_alone(config, weights.source_copies)
    if (misfit := _fill(model, weights)) and config.settings.callbacks:  # a `setup` may have changed layers
        del model
        with (
            scratch_setup(config, None, weights.source_copies) as setup,
            built_job(setup, fresh=False) as job,
        ):
            model = job.task.model
        misfit = _fill(model, weights)
    if misfit:
        raise config.error("model", f"does not fit {weights}: {misfit}")
    return model


def _fill(model: nn.Module, weights: Weights) -> str | None:
    """Returns what does not fit. Lazy layers take their sizes from the weights, and need no batch."""
    try:
        load_into(model, weights.state, _CPU)
    except RuntimeError as error:
        return str(error)
    return None


def _model_alone(config: Config, copies: Path | None) -> nn.Module:
    """With the run's seeds, since a model may draw what its state dict does not hold."""
    settings, seeder = config.settings, Seeder(config.settings.seed or 0, _CPU)
    builder = _builder_with_references(config, copies, seeder)
    seeder.reseed("build", "model")
    model = builder.build(settings.model, "model")
    if not isinstance(model, nn.Module):
        raise config.error("model", f"must build a torch.nn.Module, not {type(model).__name__}")
    Hardware(settings, _CPU).place_module(model)
    return model


def _builder_with_references(config: Config, copies: Path | None, seeder: Seeder) -> Builder:
    """It has built what the model refers to."""
    keys = [key for key in config.flat if key.startswith("model.") and key.endswith(f".{REF}")]
    references = {key.removesuffix(f".{REF}"): str(config.flat[key]).strip() for key in keys}
    needs_data = not all(reference.startswith("vars.") for reference in references.values())
    if not needs_data:
        builder = make_builder(config, copies)
        seeder.reseed("build", "vars")
        before = _next_draws()
        for key, reference in references.items():
            builder.resolve({REF: reference}, key)
        if _next_draws() == before:  # or else they depend on what the other vars drew before them
            return builder
    builder = make_builder(config, copies)
    seeder.reseed("build", "vars")
    builder.build_vars()
    if needs_data:
        data = DataBuilder(config, builder, seeder, _CPU, Ranks(), lambda _: None).build()
        builder.provide(
            "run.total_steps", run_length(config.settings, steps_per_epoch(config.settings, data.train))[0]
        )
    return builder


def _next_draws() -> tuple[float, ...]:
    with keeping_host_generators():
        return random.random(), np.random.rand(), torch.rand((), device=_CPU).item()
