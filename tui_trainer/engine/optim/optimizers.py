"""Builds the optimizer, or one for each group that has its own, and loads its state."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from tui_trainer.config import Builder, Config
from tui_trainer.config.sections import GroupSettings
from tui_trainer.engine.compute.shards import laid_out
from tui_trainer.engine.optim.adapter import arguments_of
from tui_trainer.run import text

_KERNEL_OPTIONS = ("fused", "foreach", "capturable")
_SETS_THE_RATES = {lr_scheduler.OneCycleLR: "max_lr", lr_scheduler.CyclicLR: "base_lr"}


class Named(NamedTuple):
    name: str
    layer: nn.Module  # the one that owns it
    parameter: Tensor


def parameters_of(module: nn.Module) -> Iterator[Named]:
    for name, parameter in module.named_parameters():
        owner = name.partition("parametrizations.")[0].rpartition(".")[0]
        yield Named(name, module.get_submodule(owner), parameter)


@dataclass(frozen=True)
class Selection:
    """A parameter must meet each criterion that is given."""

    match: Sequence[str] = ()
    types: Sequence[str] = ()
    ndim: Sequence[int] = ()

    def takes(self, named: Named) -> bool:
        kinds = {kind.__name__ for kind in type(named.layer).__mro__}
        return (
            (not self.match or any(fnmatchcase(named.name, pattern) for pattern in self.match))
            and (not self.types or not kinds.isdisjoint(self.types))
            and (not self.ndim or named.parameter.ndim in self.ndim)
        )


class Built(NamedTuple):
    optimizer: Optimizer
    settings: list[GroupSettings]  # for each of its groups; empty if the config has no `groups`
    default_decay: Any = None  # what the factory takes `weight_decay` to be if the config leaves it out
    names: Sequence[str] = ()  # of the config's groups, in the order of `settings`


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

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ValueError("a group cannot be added in mid-run where groups have optimizers of their own")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts:
            part.zero_grad(set_to_none)

    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for part in self.parts:
            part.step()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.parts if isinstance(optimizer, Combined) else [optimizer]


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether it runs a step's batches several times, as LBFGS does."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """The kernel and the memory layout are this launch's, which may be on another device."""
    for part, saved in zip(parts_of(optimizer), state.get("parts", [state]), strict=True):
        by_index: dict[int, Tensor] = {}
        for then, now in zip(saved["param_groups"], part.param_groups, strict=True):
            then.update({option: now[option] for option in _KERNEL_OPTIONS if option in now})
            by_index.update(zip(then["params"], now["params"], strict=False))
        part.state.clear()  # the device may not hold the old beside the new
        states = {index: laid_out(one, by_index.get(index)) for index, one in saved.get("state", {}).items()}
        part.load_state_dict(saved := saved | {"state": states})
        for index, parameter in by_index.items():
            values, before = part.state.get(parameter), saved["state"].get(index)
            if isinstance(values, dict) and isinstance(before, dict):
                values.update(
                    (name, _as_saved(value, before.get(name), parameter))
                    for name, value in list(values.items())
                    if isinstance(value, Tensor)
                )


def _as_saved(value: Tensor, saved: Any, parameter: Tensor) -> Tensor:
    # Torch casts all state to the parameter's type, also 8-bit moments and fp32 copies of bf16 weights.
    if isinstance(saved, Tensor) and (saved.dtype, type(saved)) != (value.dtype, type(value)):
        value = saved if saved.device == value.device else saved.to(value.device)
    fits = type(value) is Tensor and value.shape == parameter.shape and not value.is_sparse
    if fits and value.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    return value


@dataclass
class _Group:
    name: str
    settings: GroupSettings
    parameters: list[Tensor] = field(default_factory=list)

    def takes(self, named: Named) -> bool:
        return Selection(self.settings.match, self.settings.types, self.settings.ndim).takes(named)


def build_optimizer(
    config: Config,
    builder: Builder,
    turn: str | None,
    every: list[Named],
    also: Collection[int] = (),
) -> Built:
    """Over the trainable ones among `every` parameter of the learner, and those whose id is in `also`."""
    main_key, spec = config.settings.for_turn(turn, "optimizer")
    if isinstance(spec, Optimizer) and config.settings.groups:
        raise config.error("groups", "cannot be applied to an optimizer that is already built")
    if isinstance(spec, Optimizer):
        return Built(_checked(spec, config, main_key, every), [])
    groups = _sort_into_groups(config, every, also, turn)
    _refuse_overwritten_rates(config, builder, groups)
    is_sparse = any(getattr(named.layer, "sparse", False) is True for named in every)
    can_fuse = config.settings.speed.fused and not is_sparse
    shared = [group for group in groups if group.settings.optimizer is None]
    own = [group for group in groups if group.settings.optimizer is not None]
    recipes = [(main_key, spec, shared)] if shared else []
    recipes += [(f"groups.{group.name}.optimizer", group.settings.optimizer, [group]) for group in own]
    parts = []
    for key, recipe, members in recipes:
        if config.settings.groups and not builder.wants_parameters(recipe, key):
            raise config.error(key, "picks its parameters itself, so the config cannot have `groups` too")
        part = _checked(_build(builder, recipe, key, members, can_fuse), config, key, every)
        if len(recipes) > 1 and needs_closure(part):
            raise config.error(key, f"{type(part).__name__} cannot work beside another optimizer")
        if config.settings.groups and len(part.param_groups) != len(members):
            raise config.error(key, "forms groups of its own, so the config cannot have `groups` too")
        parts.append(part)
    settings = [group.settings for group in shared + own] if config.settings.groups else []
    decay = arguments_of(builder.resolve(spec, main_key)).get("weight_decay")
    optimizer = parts[0] if len(parts) == 1 else Combined(parts)
    return Built(optimizer, settings, decay and decay.default, [group.name for group in shared + own])


def _build(builder: Builder, spec: Any, key: str, groups: list[_Group], can_fuse: bool) -> Any:
    is_stated = isinstance(spec, Mapping) and spec.keys() & {*_KERNEL_OPTIONS, "differentiable"}
    is_adam = builder.resolve(spec, key) in (torch.optim.Adam, torch.optim.AdamW)
    is_fusable = all(_is_dense_float(parameter) for group in groups for parameter in group.parameters)
    defaults = {"fused": True} if can_fuse and is_adam and is_fusable and not is_stated else {}
    options = [
        {"params": group.parameters}
        | group.settings.model_dump(include={"lr", "weight_decay"}, exclude_none=True)
        for group in groups
    ]
    is_plain = len(options) == 1 and len(options[0]) == 1
    parameters = (
        [groups[0].parameters if is_plain else options] if builder.wants_parameters(spec, key) else []
    )
    return builder.build(spec, key, *parameters, **defaults)


def _checked(optimizer: Any, config: Config, key: str, every: list[Named]) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise config.error(key, f"must build a torch optimizer, not {type(optimizer).__name__}")
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    own = {id(named.parameter) for named in every}
    if config.settings.turns and held - own:
        raise config.error(key, "holds parameters that its turn does not match")
    if held.isdisjoint(own):
        raise config.error(key, "holds none of this model's parameters; build it after the model")
    return optimizer


def _is_dense_float(parameter: Tensor) -> bool:
    dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    is_plain = type(parameter) in (nn.Parameter, type(torch.empty(0, device=parameter.device)))
    return dense and is_plain and parameter.is_floating_point()


def _sort_into_groups(
    config: Config, every: list[Named], also: Collection[int], turn: str | None
) -> list[_Group]:
    """A parameter joins the first group whose every criterion it meets. The rest come first."""
    rest = _Group("", GroupSettings())
    groups = [_Group(name, settings) for name, settings in config.settings.groups.items()]
    trainable = [named for named in every if named.parameter.requires_grad or id(named.parameter) in also]
    if not trainable and turn is not None:  # a callback or another turn's step may release them
        trainable = every
    if not trainable:
        raise config.error("model", "has no trainable parameters")

    def group_of(named: Named) -> _Group:
        return next((group for group in groups if group.takes(named)), rest)

    for named in trainable:
        group_of(named).parameters.append(named.parameter)
    for group in groups:
        if not group.parameters and config.settings.callbacks:  # one of them may release its parameters
            group.parameters = [named.parameter for named in every if group_of(named) is group]
        if not group.parameters:
            names = ", ".join(named.name for named in trainable[:8])
            raise config.error(
                f"groups.{group.name}", f"no trainable parameter is left for it; the first are {names}"
            )
    if not rest.parameters and all((group.settings.frozen_until_epoch or 1) > 1 for group in groups):
        raise config.error("groups", "every parameter is frozen in the first epoch")
    return [rest, *groups] if rest.parameters else groups


def parameters_by_turn(config: Config, model: nn.Module, trained: nn.Module) -> dict[str | None, list[Named]]:
    """`trained` holds the model, and the loss and the steps. Without turns, None has all parameters."""
    every = list(_named(model, trained))
    by_turn: dict[str | None, list[Named]] = {}
    for name, turn in config.settings.turns.items():
        by_turn[name] = list(filter(Selection(turn.match, turn.types, turn.ndim).takes, every))
        if not by_turn[name]:
            names = text.some_of([named.name for named in every])
            raise config.error(f"turns.{name}", f"matches no parameter; the model has {names or 'none'}")
    taken = {id(named.parameter) for own in by_turn.values() for named in own}
    left = [
        named.name for named in every if named.parameter.requires_grad and id(named.parameter) not in taken
    ]
    if by_turn and left:
        raise config.error(
            "turns", f"no turn matches the trainable {text.some_of(left, 4)}; match or freeze them"
        )
    return by_turn or {None: every}


def _named(model: nn.Module, trained: nn.Module) -> Iterator[Named]:
    """The parameters of the loss and of the step go by `loss.NAME`."""
    own = set(map(id, model.parameters()))
    yield from parameters_of(model)
    for named in parameters_of(trained):
        if id(named.parameter) not in own:
            yield named._replace(name="loss." + named.name.split(".", 2)[2])


def _refuse_overwritten_rates(config: Config, builder: Builder, groups: list[_Group]) -> None:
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
