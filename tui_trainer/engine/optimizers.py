"""Parameter groups, and the optimizer or optimizers over them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tui_trainer.config import Builder, Config
from tui_trainer.config.schema import GroupSettings

_KERNEL_OPTIONS = ("fused", "foreach", "capturable")


@dataclass
class Group:
    name: str
    settings: GroupSettings
    parameters: list[Tensor]


class Combined(Optimizer):
    """Several optimizers as one, for schedulers and checkpoints."""

    def __init__(self, parts: list[Optimizer]) -> None:
        self.parts = parts
        self.defaults = parts[0].defaults

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for part in self.parts for group in part.param_groups]

    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for part in self.parts:
            part.step()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}


class Optimization:
    """`groups` lines up with `optimizer.param_groups`. All exist from the start, also the frozen ones."""

    def __init__(self, optimizer: Optimizer, groups: list[Group]) -> None:
        self.optimizer = optimizer
        self.groups = groups
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty

    def freeze_for(self, epoch: int) -> list[str]:
        """Returns the groups that this froze or released."""
        changed = []
        for group in self.groups:
            if (first := group.settings.frozen_until_epoch) is not None:
                if group.parameters[0].requires_grad != (epoch >= first):
                    changed.append(group.name)
                for parameter in group.parameters:
                    parameter.requires_grad_(epoch >= first)
        return changed

    def set_weight_decay(self, value: float) -> None:
        for group, options in zip(self.groups, self.optimizer.param_groups, strict=True):
            if group.settings.weight_decay is None and group.settings.optimizer is None:
                options["weight_decay"] = value

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        combined = self.optimizer if isinstance(self.optimizer, Combined) else None
        parts, states = (combined.parts, state["parts"]) if combined else ([self.optimizer], [state])
        for part, saved in zip(parts, states, strict=True):
            _load(part, saved)


def _load(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """The kernel and the memory layout are this launch's, which may be on another device."""
    for saved, current in zip(state["param_groups"], optimizer.param_groups, strict=True):
        saved.update({option: current[option] for option in _KERNEL_OPTIONS if option in current})
    optimizer.load_state_dict(state)
    for parameter, values in optimizer.state.items():
        for name, value in values.items() if isinstance(values, dict) else ():
            fits = isinstance(value, Tensor) and value.shape == parameter.shape and not value.is_sparse
            if fits and value.stride() != parameter.stride():
                values[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def build_optimization(
    config: Config, builder: Builder, model: nn.Module, trained: nn.Module
) -> Optimization:
    """`trained` holds the model, and the loss and the step if those have parameters too."""
    spec = config.settings.optimizer
    if isinstance(spec, Optimizer):
        if config.settings.groups:
            raise config.error("groups", "cannot be applied to an optimizer that is already built")
        return _as_built(spec)
    groups = _sort_into_groups(config, model, trained)
    can_fuse = config.settings.speed.fused and not any(
        getattr(part, "sparse", False) is True for part in trained.modules()
    )
    shared = [group for group in groups if group.settings.optimizer is None]
    own = [group for group in groups if group.settings.optimizer is not None]
    parts = [_build(builder, spec, "optimizer", shared, can_fuse)] if shared else []
    for group in own:
        parts.append(
            _build(builder, group.settings.optimizer, f"groups.{group.name}.optimizer", [group], can_fuse)
        )
    if not isinstance(parts[0], Optimizer):
        raise config.error("optimizer", f"must build a torch optimizer, not {type(parts[0]).__name__}")
    if not config.settings.groups:
        return _as_built(parts[0])  # the user's own factory may have made groups
    return Optimization(parts[0] if len(parts) == 1 else Combined(parts), shared + own)


def _as_built(optimizer: Optimizer) -> Optimization:
    groups = [Group("", GroupSettings(), options["params"]) for options in optimizer.param_groups]
    return Optimization(optimizer, groups)


def _build(builder: Builder, spec: Any, key: str, groups: list[Group], can_fuse: bool) -> Any:
    defaults = {}
    stated = isinstance(spec, Mapping) and spec.keys() & {*_KERNEL_OPTIONS, "differentiable"}
    fusable = all(_is_dense_float(parameter) for group in groups for parameter in group.parameters)
    if (
        can_fuse
        and fusable
        and not stated
        and builder.resolve(spec, key) in (torch.optim.Adam, torch.optim.AdamW)
    ):
        defaults["fused"] = True
    options = [
        {"params": group.parameters}
        | group.settings.model_dump(include={"lr", "weight_decay"}, exclude_none=True)
        for group in groups
    ]
    is_plain = len(options) == 1 and len(options[0]) == 1
    return builder.build(spec, key, groups[0].parameters if is_plain else options, **defaults)


def _is_dense_float(parameter: Tensor) -> bool:
    dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return dense and parameter.is_floating_point() and type(parameter) is nn.Parameter


def _sort_into_groups(config: Config, model: nn.Module, trained: nn.Module) -> list[Group]:
    """A parameter joins the first group whose every criterion it meets. The rest come first."""
    rest = Group("", GroupSettings(), [])
    groups = [Group(name, settings, []) for name, settings in config.settings.groups.items()]
    for name, owner, parameter in _trainable(model, trained):
        chosen = next((group for group in groups if _fits(group.settings, name, owner, parameter)), rest)
        chosen.parameters.append(parameter)
    for group in groups:
        if not group.parameters:
            names = ", ".join(name for name, _, _ in list(_trainable(model, trained))[:8])
            raise config.error(
                f"groups.{group.name}", f"no trainable parameter is left for it; the first are {names}"
            )
    if not groups and not rest.parameters:
        raise config.error("model", "has no trainable parameters")
    return [rest, *groups] if rest.parameters else groups


def _trainable(model: nn.Module, trained: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    own = set(map(id, model.parameters()))
    for root, prefix in ((model, ""), (trained, "loss.")):
        for name, parameter in root.named_parameters():
            if parameter.requires_grad and (root is model or id(parameter) not in own):
                owner = root.get_submodule(name.rpartition(".")[0])
                yield prefix + (name if root is model else name.split(".", 2)[2]), owner, parameter


def _fits(settings: GroupSettings, name: str, owner: nn.Module, parameter: Tensor) -> bool:
    kinds = {kind.__name__ for kind in type(owner).__mro__}
    return (
        (not settings.match or any(fnmatchcase(name, pattern) for pattern in settings.match))
        and (not settings.types or not kinds.isdisjoint(settings.types))
        and (not settings.ndim or parameter.ndim in settings.ndim)
    )
