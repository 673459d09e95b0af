"""Builds a run's model without its job, and gives it saved weights."""

import random
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn

from tui_trainer.config import Builder, Config
from tui_trainer.config.values import REF
from tui_trainer.engine.build import built_job
from tui_trainer.engine.checkpoints.snapshot import completed, load_into
from tui_trainer.engine.checkpoints.weights import Weights
from tui_trainer.engine.compute.hardware import Hardware
from tui_trainer.engine.compute.meta import is_on_meta, materialise
from tui_trainer.engine.compute.seeding import Seeder, keeping_host_generators
from tui_trainer.engine.data.sets import DataBuilder
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.engine.plan import run_length, steps_per_epoch
from tui_trainer.errors import Refusal
from tui_trainer.launch.builders import make_builder
from tui_trainer.launch.scratch import scratch_setup

_CPU = torch.device("cpu")
ON_THE_CPU = {"device": "cpu", "devices": 1}


def saved_model(
    config: Config, weights: Weights, before_filling: Callable[[nn.Module], None] = lambda _: None
) -> nn.Module:
    """On the CPU, with the weights. What `trainable_only` left out of them comes from the building."""
    config = config.with_values(ON_THE_CPU | {"memory.recompute": None})
    model = _model_alone(config, weights.source_copies)
    before_filling(model)
    if (misfit := _fill(model, weights)) and config.settings.callbacks:  # a `setup` may have changed layers
        del model
        with (
            scratch_setup(config, None, weights.source_copies) as setup,
            built_job(setup, fresh=False) as job,
        ):
            model = job.task.model
        before_filling(model)
        misfit = _fill(model, weights)
    if misfit:
        raise config.error("model", f"does not fit {weights}: {misfit}")
    return model


def _fill(model: nn.Module, weights: Weights) -> str | None:
    """Returns what does not fit. Lazy layers take their sizes from the weights, and need no batch."""
    try:
        load_into(model, completed(weights.state, model), _CPU)
    except (RuntimeError, Refusal) as error:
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
    if is_on_meta(model):
        materialise(model, seeder.reseed)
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
