"""Holds saved weights against a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tui_trainer.callbacks.arguments import some_of
from tui_trainer.engine.checkpoints.snapshot import restored


@dataclass
class Overlap:
    """How weights fit a model, by the model's keys."""

    loadable: dict[str, Any]
    mismatched: list[str]
    missing: list[str]
    unknown: list[str]

    @classmethod
    def of(cls, weights: Mapping[str, Any], model: nn.Module) -> "Overlap":
        own = model.state_dict(keep_vars=True)
        overlap = cls({}, [], [], [])
        for saved_name, value in restored(dict(weights)).items():
            name = saved_name if saved_name in own else _unwrapped(str(saved_name))
            if name not in own:
                overlap.unknown.append(str(saved_name))
            elif (shapes := _unequal_shapes(value, own[name])) is not None:
                overlap.mismatched.append(f"{name} ({shapes})")
                del own[name]
            else:
                overlap.loadable[name] = value
        loaded = {id(own[name]) for name in overlap.loadable if isinstance(own[name], Tensor)}
        # A file may hold tied weights under one of their names only.
        overlap.missing = [
            name for name in own if name not in overlap.loadable and id(own[name]) not in loaded
        ]
        return overlap

    def flaws(self, *, whole: bool = False) -> list[str]:
        """Long lists are cut short, unless `whole`."""
        listed = ", ".join if whole else some_of
        kinds = {"mismatched": self.mismatched, "missing": self.missing, "unknown": self.unknown}
        return [f"{len(names)} {kind}: {listed(names)}" for kind, names in kinds.items() if names]

    def load_into(self, model: nn.Module) -> None:
        model.load_state_dict(self.loadable, strict=False)


def _unwrapped(name: str) -> str:
    """Without the prefixes that DDP and torch.compile add."""
    return name.replace("_orig_mod.", "").removeprefix("module.")


def _unequal_shapes(saved: Any, own: Any) -> str | None:
    if not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
        return None
    shape = list(saved.shape) if isinstance(saved, Tensor) else type(saved).__name__
    return None if shape == list(own.shape) else f"{shape} in the file, {list(own.shape)} in the model"
