"""`memory.recompute`: a layer keeps only its inputs, and runs again in the backward pass.

Torch's checkpointing does that. Its wrapper module would change names and classes, so here each layer stays
what it is and only its `forward` is exchanged. The layer's own hooks, and so sharding's, stay outside.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tui_trainer.config import Config
from tui_trainer.engine.compute.forward_hooks import ForwardHooks
from tui_trainer.engine.compute.layers import chosen_layers
from tui_trainer.engine.compute.moment import Moment
from tui_trainer.errors import Refusal
from tui_trainer.run import text

_KEY = "memory.recompute"
# An older compiler counts their batches twice.
_COMPILED_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d) if torch.__version__ >= "2.13" else ()


def recompute_layers(model: nn.Module, config: Config, warn: Callable[[str], None]) -> None:
    """Of chosen layers that lie within each other, only the outermost: it covers the rest."""
    if (choice := config.settings.memory.recompute) is None:
        return
    chosen = chosen_layers(model, choice, config, _KEY)
    covered: set[nn.Module] = set()
    uncompiled = []
    for name, layer in chosen.items():
        if layer in covered or not has_forward(layer):
            continue
        covered.update(layer.modules())
        scripted = [part for part in layer.modules() if isinstance(part, torch.jit.ScriptModule)]
        if layer in scripted or any(True for part in scripted for _ in part.buffers()):
            raise config.error(_KEY, f"{name} is or holds TorchScript, which cannot be recomputed")
        has_tensors = any(isinstance(one, Tensor) for part in layer.modules() for one in vars(part).values())
        # A partial of a bound method follows the layer through `deepcopy` and `pickle`.
        forward = functools.partial(_checkpointed, name, layer, layer.forward, has_tensors)
        vars(forward)["__wrapped__"] = layer.forward  # for code that reads the signature
        layer.forward = forward
        if config.settings.compile and (has_tensors or _has_buffers(layer)):
            uncompiled.append(name)
    if uncompiled:
        warn(f"{_KEY} leaves layers with buffers uncompiled: {text.some_of(uncompiled, 2)}")
    if not covered:
        name = next(iter(chosen))
        raise config.error(_KEY, f"{name} only holds layers, and is never called; try `match: {name}.*`")


def has_forward(layer: nn.Module) -> bool:
    """False for a container such as `ModuleList`."""
    return getattr(layer.forward, "__func__", None) is not nn.Module.forward


def _has_buffers(layer: nn.Module) -> bool:
    """The compiler would recompute from a tensor that the first pass has changed, and get other gradients."""
    parts = [part for part in layer.modules() if type(part) not in _COMPILED_NORMS]
    return len([buffer for part in parts for buffer in part.buffers(recurse=False)]) > 0


def _checkpointed(
    name: str, layer: nn.Module, forward: Callable[..., Any], has_tensors: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    arguments = [(args, kwargs)]
    first: list[tuple[Moment, ForwardHooks]] = []

    def run(*_: Any) -> Any:
        # The compiler recomputes within its graph. A layer that it cannot trace whole goes on below.
        if torch.compiler.is_compiling():
            has_state = has_tensors or _has_buffers(layer)  # a callback may have added some
            call = torch.compiler.disable(forward) if has_state else forward
            return call(*arguments[0][0], **arguments[0][1])
        if first:
            return _repeat(name, forward, *first[0])
        given = arguments.pop()  # or the graph would hold a cache that holds the graph
        first.append((Moment(layer, given), hooks := ForwardHooks(layer)))
        with hooks.through(again=False):
            return forward(*given[0], **given[1])

    # Torch takes the device, whose autocast it repeats, from the tensors that it is given.
    tensors = [one for one in (*args, *kwargs.values(), *layer.parameters()) if isinstance(one, Tensor)]
    marks = [torch.empty(0, device=device) for device in {tensor.device for tensor in tensors}]
    return checkpoint(run, *marks, use_reentrant=False)


def _repeat(name: str, forward: Callable[..., Any], moment: Moment, hooks: ForwardHooks) -> None:
    if moment.inputs_changed:
        raise Refusal(
            f"{_KEY}: {name} cannot run again, as its input was changed in place, "
            "by `inplace=True` or `+=` for instance. Change that, or choose a layer around it"
        )
    with moment.revisited() as (args, kwargs), hooks.through(again=True):
        forward(*args, **kwargs)
