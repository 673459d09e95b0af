"""`compile`: how much of a job goes into the compiler's graph."""

import functools
from types import FunctionType
from typing import Any

import torch

from tui_trainer.config import Builder, Config
from tui_trainer.config.values import PARTIAL, TARGET
from tui_trainer.engine.forward import DefaultStep
from tui_trainer.engine.task import Task
from tui_trainer.losses import is_torch_loss, takes_extras

_WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")  # their next run overwrites a loss that we still hold


def compile_task(task: Task, config: Config, builder: Builder) -> None:
    options = config.settings.compile if isinstance(config.settings.compile, dict) else {}
    compiler = builder.build(options | {TARGET: "torch.compile", PARTIAL: True}, "compile")
    try:
        compiler(torch.relu)  # it compiles nothing yet, and checks the options
    except (RuntimeError, TypeError) as error:
        raise config.error("compile", str(error)) from None
    step, model = task.forward.step, task.model
    if task.turns is not None:
        task.forward.use_compiled(task.turns.compiled(model, compiler))
    elif (
        isinstance(step, DefaultStep)
        and _is_fixed(task.loss)
        and options.get("mode") not in _WITH_CUDA_GRAPHS
    ):
        task.forward.use_compiled(functools.partial(step, model, scored=compiler(step.scored)))
    else:
        task.forward.use_compiled(functools.partial(step, compiler(model)))


def _is_fixed(loss: Any) -> bool:
    """A loss that may change from step to step would have the model compiled again and again."""
    is_function = isinstance(getattr(loss, "func", loss), FunctionType)
    return loss is not None and (is_torch_loss(loss) or (is_function and not takes_extras(loss)))
