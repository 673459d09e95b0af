"""The optimizer's parameter groups in mid-run: which parameters they hold, and their weight decay."""

from collections.abc import Callable, Collection, Mapping
from operator import attrgetter, itemgetter
from typing import Any

from torch import Tensor

from tui_trainer.engine.optim.optimizers import Built, Combined, needs_closure, parts_of
from tui_trainer.errors import Refusal

_MEMBERS, _IS_TRAINABLE = itemgetter("params"), attrgetter("requires_grad")


class Groups:
    """Frozen parameters are left out until their release, since a factory or a kernel may count on that."""

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        build: Callable[[Collection[int]], Built],
        warn: Callable[[str], None],
    ) -> None:
        """`build` makes an optimizer over the trainable `parameters`, and those whose ids it is given."""
        self.optimizer, self.settings, self._default_decay, self._names = build(())
        self._build, self._warn = build, warn
        self._by_name, self._has_warned = dict(parameters), False
        self._as_built = [list(group["params"]) for group in self.optimizer.param_groups]
        self._frozen_as_built = [one for one in self._by_name.values() if not one.requires_grad]
        self._built_decays = [group.get("weight_decay") for group in self.optimizer.param_groups]
        self._decay: float | None = None  # the `optimizer.weight_decay` that the groups' decays stand for
        self._built_decay: float | None = None
        self._list(self._frozen_as_built)
        held = set(map(id, self.parameters))
        if idle := {id(one) for one in self._by_name.values() if one.requires_grad} - held:
            more = f" and {len(idle) - 1} more" if len(idle) > 1 else ""
            warn(f"your optimizer leaves out the trainable {self._name(idle)}{more}, which will not train")

    def _list(self, frozen: list[Tensor]) -> None:
        members = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.parameters: list[Tensor] = list(dict.fromkeys(members))  # a tied weight may be listed twice
        self._size, held = len(members), set(map(id, members))
        self._left_out = [parameter for parameter in frozen if id(parameter) not in held]

    def warn_of_no_gradient(self, turn: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            is_frozen = not any(map(_IS_TRAINABLE, self.parameters))
            cause = (
                "they are all frozen after its forward pass" if is_frozen else "it does not depend on them"
            )
            self._warn(f"the loss of turn {turn} gave none of its parameters a gradient, as {cause}")

    def rates(self) -> dict[str, float]:
        """Of several groups, each by the config's name for it, or the factory's, or else by its number."""
        if len(groups := self.optimizer.param_groups) == 1:
            return {}
        rates, names = {}, dict(enumerate(self._names))
        for index, group in enumerate(groups):
            if group.get("lr") is not None:
                key = f"lr/{names.get(index) or group.get('name') or index}"
                rates[f"{key}_{index}" if key in rates else key] = float(group["lr"])
        return rates

    def freeze_for(self, epoch: int) -> None:
        for group, settings in zip(self.optimizer.param_groups, self.settings, strict=False):
            if settings.frozen_until_epoch is not None:
                for parameter in group["params"]:
                    parameter.requires_grad_(epoch >= settings.frozen_until_epoch)

    def follow_releases(self) -> list[dict[str, Any]]:
        """Before each step. Returns the groups that it had to add."""
        if self._size != sum(map(len, map(_MEMBERS, self.optimizer.param_groups))):
            self._list(self._left_out)  # a callback has added some itself
        if not any(map(_IS_TRAINABLE, self._left_out)):
            return []
        added = self._take_in({id(one) for one in self._left_out if one.requires_grad})
        self._list([parameter for parameter in self._left_out if not parameter.requires_grad])
        return added

    def _take_in(self, new: set[int]) -> list[dict[str, Any]]:
        """Puts them where a second optimizer has them, which is built with them for that alone."""
        if (twin := self._build(set(map(id, self.parameters))).optimizer) is self.optimizer:
            self._warn(f"{self._name(new)} was released, but does not train: your optimizer does not hold it")
            return []
        parts, twins = parts_of(self.optimizer), parts_of(twin)
        if len(parts) != len(twins) or needs_closure(self.optimizer):
            raise self._no_room(new)
        added = []
        for part, other in zip(parts, twins, strict=True):
            homes = {frozenset(map(id, group["params"])): group for group in part.param_groups}
            for index, group in enumerate(other.param_groups):
                if not (joining := [parameter for parameter in group["params"] if id(parameter) in new]):
                    continue
                old = frozenset(map(id, group["params"])) - new
                if old and old in homes:
                    homes[old]["params"] = group["params"]
                elif not old and not next(iter(part.param_groups[index:]), group)["params"]:
                    part.param_groups[index]["params"] = joining  # the factory had left this one empty
                elif isinstance(self.optimizer, Combined):
                    raise self._no_room(new)
                else:
                    part.add_param_group(group | {"params": joining})
                    added.append(part.param_groups[-1])
                part.state.update({one: other.state[one] for one in joining if one in other.state})
        return added

    def _name(self, ids: set[int]) -> str:
        return next(name for name, one in self._by_name.items() if id(one) in ids).split(".", 2)[-1]

    def _no_room(self, new: set[int]) -> Refusal:
        return Refusal(
            f"{self._name(new)} was released, but this optimizer cannot take in parameters in mid-run. "
            "Leave it trainable in the model, and freeze it in the callback's `start`"
        )

    def set_weight_decay(self, spec: Any) -> None:
        """To that of the optimizer's entry in the config. A factory's groups keep their ratio."""
        if not isinstance(spec, Mapping) or "weight_decay" not in self.optimizer.defaults:
            return
        decay = spec.get("weight_decay")
        decay = self._default_decay if decay is None else decay
        if not isinstance(decay, int | float):
            largest = max(built or 0 for built in self._built_decays)
            decay = self.optimizer.defaults["weight_decay"] if self.settings else largest
        old, self._decay, groups = self._decay, decay, self.optimizer.param_groups
        if old is None:
            self._built_decay = decay
        elif decay == old:
            return  # a callback may have set others since
        elif not self.settings:
            for group in groups:
                group["weight_decay"] = decay * (group["weight_decay"] / old if old else 1)
            if sum(bool(group["weight_decay"]) for group in groups) > 1:
                decays = ", ".join(f"{group['weight_decay']:g}" for group in groups)
                self._warn(f"optimizer.weight_decay went from {old:g} to {decay:g}: the groups have {decays}")
        for group, settings in zip(groups, self.settings, strict=False):
            if settings.weight_decay is None and settings.optimizer is None:
                group["weight_decay"] = decay

    def state_dict(self) -> dict[str, Any]:
        names = {id(parameter): name for name, parameter in self._by_name.items()}
        members = [[names.get(id(one)) for one in group["params"]] for group in self.optimizer.param_groups]
        has_grown = list(map(len, members)) != list(map(len, self._as_built))
        return {"members": members if has_grown else None, "weight_decay": self._decay}

    def prepare_load(self, state: dict[str, Any], optimizer_state: dict[str, Any]) -> None:
        """Gives the groups the form that they had, so that the optimizer's state fits."""
        members = self._as_built
        if state.get("members"):
            if missing := {name for names in state["members"] for name in names} - self._by_name.keys():
                raise Refusal(
                    f"the optimizer had taken in {len(missing)} parameters that the model lacks now. "
                    "Add parameters in a callback's `setup`, where each launch does it again"
                )
            members = [[self._by_name[name] for name in names] for names in state["members"]]
        groups = self.optimizer.param_groups
        groups[len(members) :] = []
        groups += [groups[0] | {"params": []} for _ in members[len(groups) :]]
        for group, parameters in zip(groups, members, strict=True):
            group["params"][:] = parameters
        self._list(self._frozen_as_built)
        self._decay = state.get("weight_decay", self._built_decay)
        if "weight_decay" not in state and self._decay is not None:  # older runs do not say, so we go by ours
            saved = (
                group
                for part in optimizer_state.get("parts", [optimizer_state])
                for group in part["param_groups"]
            )
            for group, decay in zip(saved, self._built_decays, strict=False):
                group |= {} if decay is None else {"weight_decay": decay}
