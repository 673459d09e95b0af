"""The step functions of a model whose parts take turns, as one step function."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tui_trainer.engine.forward import BY_TURN, Again, Context, StepFunction, as_dict
from tui_trainer.errors import Refusal
from tui_trainer.nested import named_tensors


class Turns:
    def __init__(
        self, steps: Mapping[str, StepFunction], evaluation: StepFunction | None, say: Callable[[str], None]
    ) -> None:
        """`evaluation` is the config's own `step`."""
        self.steps, self._evaluation, self._say = steps, evaluation, say
        self._compiled: dict[nn.Module, Callable[..., Any]] = {}  # the `forward` of each part
        self._running: str | None = None
        self._uncompiled: list[str] = []  # the turns that need a gradient of a gradient

    def __call__(self, model: Any, batch: Any, context: Context) -> Any:
        if context.turn is not None:
            return self.steps[context.turn](model, batch, context)
        if self._evaluation is not None:
            return self._evaluation(model, batch, context)
        with torch.enable_grad(), contextlib.ExitStack() as undo:  # a gradient penalty is a part of the loss
            for step in self.steps.values():  # written for training, one may feed a pool of images
                if hasattr(step, "load_state_dict") and not isinstance(step, nn.Module):
                    undo.callback(step.load_state_dict, copy.deepcopy(step.state_dict()))  # type: ignore[attr-defined]
            returned = {
                turn: as_dict(step(model, batch, dataclasses.replace(context, turn=turn)))
                for turn, step in self.steps.items()
            }
        return {BY_TURN: returned}

    def compiled(self, model: nn.Module, compiler: Callable[[Any], Any]) -> Callable[[Any, Context], Any]:
        """Part by part, as a graph that spans two could not be shared between turns."""
        self._compiled = {part: compiler(part.forward) for part in _parts(model)}

        def call(batch: Any, context: Context) -> Any:
            self._running = context.turn
            if context.turn is None or context.turn in self._uncompiled:
                return self(model, batch, context)
            with self._compiled_parts(context.turn):
                return self(model, batch, context)

        return call

    @contextlib.contextmanager
    def _compiled_parts(self, turn: str) -> Iterator[None]:
        """For this call alone, so that a copy of the model does not run the original's weights."""

        def refuse_second_order(_: Tensor) -> None:
            if not torch.is_grad_enabled():  # else `create_graph`, where compiled code may fail in silence
                return
            if self._running != turn:
                raise Refusal(
                    f"turn {self._running} takes a second gradient through what turn {turn} has shared, "
                    "which compiled code cannot give. Compute that anew in the turn, or set compile=false"
                )
            self._uncompiled.append(turn)
            self._say(f"turn {turn} runs uncompiled, as it needs a gradient of a gradient")
            raise Again

        def watch(part: nn.Module, inputs: Any, output: Any) -> None:
            for _, tensor in named_tensors(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(refuse_second_order)

        with contextlib.ExitStack() as undo:
            for part, compiled in self._compiled.items():
                own = vars(part)
                undo.callback(own.update, {"forward": own["forward"]} if "forward" in own else {})
                undo.callback(own.pop, "forward")
                own["forward"] = compiled
                undo.enter_context(part.register_forward_hook(watch))
            yield

    def state_dict(self) -> dict[str, Any]:
        return {"uncompiled": self._uncompiled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._uncompiled = list(state["uncompiled"])


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules below it that can be called."""
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            yield from _parts(child)
        elif not isinstance(child, torch.jit.ScriptModule):
            yield child
