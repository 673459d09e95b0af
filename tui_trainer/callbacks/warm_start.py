"""A new run that begins with earlier weights."""

from pathlib import Path

from tui_trainer.builtin.arguments import flag
from tui_trainer.callbacks.arguments import refusal, some_of
from tui_trainer.callbacks.overlap import Overlap
from tui_trainer.engine.callbacks.protocol import Callback
from tui_trainer.engine.callbacks.run import Run
from tui_trainer.engine.checkpoints.weights import find_weights
from tui_trainer.errors import Refusal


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
            weights = find_weights(self._path, self._which, bare=True)
        except Refusal as error:
            raise ValueError(refusal(run, str(error))) from None
        renamed = {
            self._add_prefix + str(name).removeprefix(self._strip_prefix): value
            for name, value in weights.state.items()
        }
        fit = Overlap.of(renamed, run.model)
        if not fit.loadable or (self._strict and fit.flaws()):
            advice = (
                "`strict: false` loads the rest" if fit.loadable else "strip_prefix or add_prefix may help"
            )
            reason = f"{self._path} does not fit the model: {'; '.join(fit.flaws())}. {advice}"
            raise ValueError(refusal(run, reason))
        fit.load_into(run.model)
        source = f"{weights.folder} ({weights})" if weights.folder else self._path
        run.log_text(f"warm start from {source}: {len(fit.loadable)} loaded: {some_of(fit.loadable)}")
        for flaw in fit.flaws(whole=True):
            run.warn(f"warm start: {flaw}")
