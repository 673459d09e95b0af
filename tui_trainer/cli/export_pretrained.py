"""`export --pretrained`: the folder that the model's own `save_pretrained` writes."""

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Any

from tui_trainer.cli.output import complain, show
from tui_trainer.engine.checkpoints.weights import find_weights
from tui_trainer.engine.compute.frozen import fingerprints
from tui_trainer.errors import Refusal, refusing
from tui_trainer.launch.pretrained import edits_since
from tui_trainer.launch.saved_model import saved_model
from tui_trainer.launch.scratch import trial
from tui_trainer.run import text
from tui_trainer.run.folder import RunFolder

_OF_A_MODEL = ("*.safetensors", "*model*.bin", "*.index.json", "adapter_config.json")


def export_pretrained(source: Path, directory: Path, which: str | None) -> int:
    directory = _destination(directory)
    weights = find_weights(source, which, bare=True)
    config, as_built = weights.config(), {}
    if edits := edits_since(weights, config):
        complain(f"warning: {edits}")

    def look_at(model: Any) -> None:
        if hasattr(model, "peft_config"):
            as_built.update(fingerprints(model.state_dict()))

    with trial(config, complain), contextlib.redirect_stdout(sys.stderr):
        model: Any = saved_model(config, weights, look_at).eval()
        if not callable(getattr(model, "save_pretrained", None)):
            raise Refusal(
                f"the model, a {type(model).__name__}, has no save_pretrained; export to .pt or .safetensors"
            )
        if lost := _changed_outside_the_adapter(model, as_built):
            complain(f"warning: the run also changed {text.some_of(lost, 3)}, which an adapter may not hold")
        with refusing(f"cannot write {directory}"):
            _save(model, directory)
    show(f"wrote {weights} to {directory}")
    return 0


def _destination(directory: Path) -> Path:
    directory = directory.expanduser()
    if RunFolder(directory).holds_run() or RunFolder.around(directory.resolve() / "file"):
        raise Refusal(f"{directory} holds a run's own files; name a folder for the model alone")
    if directory.exists() and not directory.is_dir():
        raise Refusal(f"--pretrained writes a folder, and {directory} is a file")
    return directory


def _changed_outside_the_adapter(model: Any, as_built: dict[str, int]) -> list[str]:
    """peft saves what bears an adapter's name, and the biases if its config says so."""
    if not as_built:
        return []
    now, adapters = fingerprints(model.state_dict()), model.peft_config
    has_biases = any(getattr(one, "bias", "none") != "none" for one in adapters.values())
    return [
        name
        for name, mark in as_built.items()
        if now.get(name) != mark
        and adapters.keys().isdisjoint(name.split("."))
        and not (has_biases and name.endswith("bias"))
    ]


def _save(model: Any, directory: Path) -> None:
    """An earlier export stays until the new one is whole. Other files, such as a tokenizer's, stay."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=directory) as name:
        model.save_pretrained(name)
        new = [file.relative_to(name) for file in Path(name).rglob("*") if file.is_file()]
        there = (file.name for pattern in _OF_A_MODEL for file in directory.glob(pattern))
        if stale := [file for file in there if Path(file) not in new]:
            raise Refusal(f"{directory} holds another model's {stale[0]}, which could be loaded in its place")
        for file in new:
            (directory / file).parent.mkdir(parents=True, exist_ok=True)
            Path(name, file).replace(directory / file)
