"""What cannot work with a sharded model. Each is refused before training, with the reason."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tui_trainer.config import Config
from tui_trainer.engine.compute.shards import is_sharded, own_part, own_rows
from tui_trainer.nested import named_tensors

KEY = "distributed.shard"


def check_settings(config: Config) -> None:
    settings = config.settings
    board = settings.log.tensorboard
    obstacles = {
        "memory.split": (
            settings.memory.split == "auto",
            "a rank that runs out of memory leaves the others waiting inside a pass; give a number",
        ),
        "distributed.find_unused_parameters": (
            settings.distributed.find_unused_parameters,
            "all ranks must use the same parameters in a step. Those that none of them uses need no key",
        ),
        "speed.channels_last": (settings.speed.channels_last, "FSDP2 takes only contiguous parameters"),
        "log.tensorboard.histograms_every_steps": (
            board is not None and board.histograms_every_steps,
            "no rank has the whole weights",
        ),
        "model": (
            isinstance(settings.model, nn.Module),
            "a model that is already built would be left in pieces; name a function that builds it",
        ),
    }
    for key, (is_set, reason) in obstacles.items():
        if is_set:
            raise config.error(key, f"cannot work with {KEY}: {reason}")


def name_in_model(path: str) -> str:
    """From one in the module that holds model, loss and step function."""
    return path.split(".", 2)[-1]


def check_parameters(module: nn.Module, config: Config, *, are_sharded: bool = False) -> None:
    for path, layer in module.named_modules():
        for key, parameter in layer.named_parameters(recurse=False):
            name = name_in_model(f"{path}.{key}")
            if not parameter.ndim:
                raise config.error(KEY, f"{name} has no dimension to cut along; give it the shape [1]")
            if getattr(layer, "sparse", False) is True:
                raise config.error(KEY, f"{name} has sparse gradients, which cannot be sharded")
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
                raise config.error(KEY, f"{name} has a max_norm, which would be applied to a copy of it")
            if are_sharded and not is_sharded(parameter):
                raise config.error(
                    KEY, f"{name} was added too late: a model on the meta device is sharded before `setup`"
                )


def check_state(model: nn.Module, config: Config) -> None:
    """Saving and loading find a shard's parameter by its name."""
    names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    for name, value in model.state_dict().items():
        if name not in names and any(is_sharded(tensor) for _, tensor in named_tensors([value])):
            raise config.error(KEY, f"the state_dict has weights under {name}, which is no parameter's name")


def check_callbacks(callbacks: Mapping[str, Any], config: Config) -> None:
    for name, callback in callbacks.items():
        keeps_models = getattr(getattr(callback, "models", None), "__qualname__", "Callback.models")
        if keeps_models != "Callback.models":
            reason = "it keeps a copy of the model, and a sharded model cannot be copied"
        elif hasattr(callback, "state_dict") and any(
            is_sharded(tensor) for _, tensor in named_tensors(callback.state_dict())
        ):
            reason = "its state holds sharded tensors, which only the model and the optimizer can load"
        else:
            continue
        raise config.error(f"callbacks.{name}", f"cannot work with {KEY}: {reason}")


def check_optimizer(optimizer: Optimizer, like: Any, config: Config) -> None:
    """One of its kind must update a small sharded matrix as it does a whole one. `like` is any parameter."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        reason = "it searches along all parameters as one vector"
    elif hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
        reason = "it moves the weights to another point for each evaluation and save"
    else:
        reason = _fault_on_shards(optimizer, like)
    if reason:
        raise config.error("optimizer", f"{type(optimizer).__name__} cannot work with {KEY}: {reason}")


def _fault_on_shards(optimizer: Optimizer, like: Any) -> str:
    rows = 2 * like.device_mesh.size() + 1
    whole = torch.arange(4.0 * rows, device=like.device).cos().reshape(rows, 4)
    try:
        expected = _stepped(optimizer, whole)[0]
    except Exception:  # it is made in some other way, so the first step will have to tell
        return ""
    from torch.distributed.tensor import distribute_tensor

    sharded = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    try:
        weights, state = _stepped(optimizer, sharded)
    except Exception as error:
        return f"it needs whole matrices, and fails on a part of one ({str(error).splitlines()[0]:.100})"
    for _, tensor in named_tensors(state):
        if is_sharded(tensor) and (tensor.shape, tensor.placements) != (whole.shape, like.placements):  # type: ignore[attr-defined]
            return "its state is not one number for each weight, and so cannot be sharded with them"
    own = own_rows(weights)
    differs = (~torch.isclose(own_part(weights), expected[own.start : own.stop], atol=1e-6)).sum()
    torch.distributed.all_reduce(differs)
    return "it needs whole matrices, and updates a part of one differently" if differs else ""


def _stepped(optimizer: Optimizer, values: Tensor) -> tuple[Tensor, Any]:
    parameter = nn.Parameter(values.clone())
    takes = inspect.signature(type(optimizer)).parameters
    twin = type(optimizer)(
        [parameter], **{key: one for key, one in optimizer.defaults.items() if key in takes}
    )
    for _ in range(2):
        parameter.grad = (3 * parameter.detach()).sin()
        twin.step()
    return parameter.detach(), twin.state[parameter]
