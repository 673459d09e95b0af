"""A new run that begins with earlier weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tui_trainer import Callback, Refusal, Run
from tui_trainer.builtin.arguments import flag
from tui_trainer.callbacks.arguments import refusal, some_of


class WarmStart(Callback):
    """Loads a run, a checkpoint, a state dict or a safetensors file, in a fresh run only.

    Unless `strict`, what fits by name and shape is loaded, and the rest is reported. The file's names lose
    `strip_prefix` and then gain `add_prefix`.
    """

    def __init__(
        self,
        path: str | Path,
        strict: bool = True,
        weights: str | int | None = None,
        strip_prefix: str = "",
        add_prefix: str = "",
    ) -> None:
        self._path, self._strict = Path(path), flag("strict", strict)
        self._which = None if weights is None else str(weights)
        self._strip_prefix, self._add_prefix = str(strip_prefix), str(add_prefix)

    def setup(self, run: Run) -> None:
        if not run.fresh:
            return
        try:
            weights, source = run.read_weights(self._path, self._which)
        except Refusal as error:
            raise refusal(run, str(error)) from None
        names = (self._add_prefix + str(name).removeprefix(self._strip_prefix) for name in weights)
        fit = WeightsMatch(dict(zip(names, weights.values(), strict=True)), run.model)
        if not fit.loadable or (self._strict and fit.flaws()):
            advice = (
                "`strict: false` loads the rest" if fit.loadable else "strip_prefix or add_prefix may help"
            )
            raise refusal(run, f"{self._path} does not fit the model: {'; '.join(fit.flaws())}. {advice}")
        run.model.load_state_dict(fit.loadable, strict=False)
        run.log_text(f"warm start from {source}: {len(fit.loadable)} loaded: {some_of(fit.loadable)}")
        for flaw in fit.flaws(whole=True):
            run.warn(f"warm start: {flaw}")


class WeightsMatch:
    """How saved weights fit a model, by the model's keys."""

    def __init__(self, weights: Mapping[str, Any], model: nn.Module) -> None:
        own = model.state_dict(keep_vars=True)
        self.loadable: dict[str, Any] = {}
        mismatched, unknown = [], []
        for saved_name, value in weights.items():
            name = saved_name if saved_name in own else _unwrapped(str(saved_name))
            if name not in own:
                unknown.append(str(saved_name))
            elif (shapes := _unequal_shapes(value, own[name])) is not None:
                mismatched.append(f"{name} ({shapes})")
                del own[name]
            else:
                self.loadable[name] = value
        # A file may hold tied weights under one of their names only.
        loaded = {id(own[name]) for name in self.loadable if isinstance(own[name], Tensor)}
        missing = [name for name in own if name not in self.loadable and id(own[name]) not in loaded]
        self._flaws = {"mismatched": mismatched, "missing": missing, "unknown": unknown}

    def flaws(self, *, whole: bool = False) -> list[str]:
        """Long lists are cut short, unless `whole`."""
        listed = ", ".join if whole else some_of
        return [f"{len(names)} {kind}: {listed(names)}" for kind, names in self._flaws.items() if names]


def _unwrapped(name: str) -> str:
    """Without the prefixes that DDP and torch.compile add."""
    return name.replace("_orig_mod.", "").removeprefix("module.")


def _unequal_shapes(saved: Any, own: Any) -> str | None:
    if not isinstance(own, Tensor) or nn.parameter.is_lazy(own):
        return None
    shape = list(saved.shape) if isinstance(saved, Tensor) else type(saved).__name__
    return None if shape == list(own.shape) else f"{shape} in the file, {list(own.shape)} in the model"
