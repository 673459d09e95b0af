"""Parameter groups, and the optimizer or optimizers over them."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from tui_trainer.config import Builder, Config
from tui_trainer.config.schema import GroupSettings
from tui_trainer.engine.optim.selection import Named, Selection, parameters_of

_KERNEL_OPTIONS = ("fused", "foreach", "capturable")
_SETS_THE_RATES = {lr_scheduler.OneCycleLR: "max_lr", lr_scheduler.CyclicLR: "base_lr"}


@dataclass
class Group:
    name: str
    settings: GroupSettings
    parameters: list[Tensor]

    def takes(self, named: Named) -> bool:
        return Selection(self.settings.match, self.settings.types, self.settings.ndim).takes(named)


class Combined(Optimizer):
    """Several optimizers as one, for schedulers, callbacks and checkpoints."""

    def __init__(self, parts: list[Optimizer]) -> None:
        self.parts = parts
        # Schedulers that cycle the momentum take an option named here to exist in every group.
        self.defaults = {
            option: value
            for option, value in parts[0].defaults.items()
            if option not in ("betas", "momentum") or all(option in part.defaults for part in parts)
        }

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for part in self.parts for group in part.param_groups]

    @property
    def state(self) -> dict[Tensor, Any]:  # type: ignore[override]
        return {parameter: state for part in self.parts for parameter, state in part.state.items()}

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts:
            part.zero_grad(set_to_none)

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
        self.needs_closure = needs_closure(optimizer)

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


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether it runs a step's batches several times, as LBFGS does."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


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
        built = _as_built(spec)
        if set(map(id, built.parameters)).isdisjoint(map(id, trained.parameters())):
            raise config.error("optimizer", "holds none of this model's parameters; build it after the model")
        return built
    groups = _sort_into_groups(config, model, trained)
    _refuse_overwritten_rates(config, builder, groups)
    can_fuse = config.settings.speed.fused and not any(
        getattr(part, "sparse", False) is True for part in trained.modules()
    )
    shared = [group for group in groups if group.settings.optimizer is None]
    own = [group for group in groups if group.settings.optimizer is not None]
    recipes = [("optimizer", spec, shared)] if shared else []
    recipes += [(f"groups.{group.name}.optimizer", group.settings.optimizer, [group]) for group in own]
    parts = []
    for key, recipe, members in recipes:
        part = _build(builder, recipe, key, members, can_fuse)
        if not isinstance(part, Optimizer):
            raise config.error(key, f"must build a torch optimizer, not {type(part).__name__}")
        if len(recipes) > 1 and needs_closure(part):
            raise config.error(key, f"{type(part).__name__} cannot work beside another optimizer")
        parts.append(part)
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
    trainable = list(_trainable(model, trained))
    if not trainable:
        raise config.error("model", "has no trainable parameters")
    for named in trainable:
        next((group for group in groups if group.takes(named)), rest).parameters.append(named.parameter)
    for group in groups:
        if not group.parameters:
            names = ", ".join(named.name for named in trainable[:8])
            raise config.error(
                f"groups.{group.name}", f"no trainable parameter is left for it; the first are {names}"
            )
    if not rest.parameters and all((group.settings.frozen_until_epoch or 1) > 1 for group in groups):
        raise config.error("groups", "every parameter is frozen in the first epoch")
    return [rest, *groups] if rest.parameters else groups


def _trainable(model: nn.Module, trained: nn.Module) -> Iterator[Named]:
    """The parameters of the loss and of the step go by `loss.NAME`."""
    own = set(map(id, model.parameters()))
    yield from (named for named in parameters_of(model) if named.parameter.requires_grad)
    for named in parameters_of(trained):
        if named.parameter.requires_grad and id(named.parameter) not in own:
            yield named._replace(name="loss." + named.name.split(".", 2)[2])


def _refuse_overwritten_rates(config: Config, builder: Builder, groups: list[Group]) -> None:
    """Some schedulers replace each group's rate by one of their own."""
    spec = config.settings.scheduler
    if not isinstance(spec, Mapping):
        return
    argument = _SETS_THE_RATES.get(builder.resolve(spec, "scheduler"))
    if argument is None or isinstance(spec.get(argument), list):
        return
    for group in groups:
        own = group.settings.optimizer
        if group.settings.lr is not None or (isinstance(own, Mapping) and "lr" in own):
            raise config.error(
                f"groups.{group.name}",
                f"scheduler.{argument} would replace this group's own rate. Give the group an lr_scale "
                f"instead, or {argument} a list with a rate for each group",
            )
