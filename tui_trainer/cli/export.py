"""`export`: a run's history or its weights, in a file of their own."""

import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tui_trainer.cli.output import complain, show
from tui_trainer.cli.status import one_run
from tui_trainer.errors import Refusal, refusing
from tui_trainer.run import text
from tui_trainer.run.files import replacing, write_whole
from tui_trainer.run.folder import MEMBER_KINDS, RunFolder
from tui_trainer.run.read.history import gap_warnings, history, write_history
from tui_trainer.run.read.reader import FolderReader
from tui_trainer.run.read.sources import tensorboard_reader

_WEIGHT_ENDINGS = (".pt", ".pth", ".safetensors")


def export_command(run: Path, file: Path, weights: str | None = None) -> int:
    ending = file.suffix.lower()
    if ending != ".csv" and ending not in _WEIGHT_ENDINGS:
        raise Refusal(f"{file} must end in .csv for the history, or in .pt or .safetensors for weights")
    if ending == ".csv" and weights is not None:
        raise Refusal("--weights goes with a file that ends in .pt or .safetensors")
    file = destination(file, run)
    with refusing(f"cannot write {file}"):
        written = _export_history(run, file) if ending == ".csv" else _export_weights(run, file, weights)
    show(f"wrote {written} to {file}")
    return 0


def destination(file: Path, source: Path) -> Path:
    """Refuses one that cannot be written, or that belongs to any run."""
    file = file.expanduser()
    place = file.parent.resolve() / file.name
    folder = RunFolder(place.parent)
    if RunFolder.around(place) or (
        folder.holds_run()
        and place in (folder.epochs, folder.model, folder.ranking, *map(folder.table, MEMBER_KINDS))
    ):
        raise Refusal(f"{file} is one of a run's own files")
    if place == source.expanduser().resolve():
        raise Refusal(f"{file} is the checkpoint itself")
    if file.is_dir() or not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        cause = "it is a folder" if file.is_dir() else f"{file.parent} is no folder that you may write in"
        raise Refusal(f"cannot write {file}: {cause}")
    return file


def _export_history(run: Path, file: Path) -> str:
    folder = one_run(run).single()
    rows: Iterable[tuple[int, int | None, str, float]]
    if folder.foreign:
        reader = tensorboard_reader(folder)
        rows = ((step, None, name, value) for step, name, value in reader.points())
        warnings: Iterable[str] = reader.status().alerts.values()
    else:
        folder.read_identity()  # refuses a newer format
        rows, warnings = history(FolderReader(folder)), gap_warnings(folder)
    with replacing(file) as raw:
        lines = io.TextIOWrapper(raw, encoding="utf-8", newline="")
        count = write_history(rows, lines)
        lines.detach()
    for words in warnings:
        complain(f"warning: {words}")
    return text.plural(count, "row")


def _export_weights(source: Path, file: Path, which: str | None) -> str:
    from tui_trainer.engine.checkpoints.file import write_tensors  # the history needs no torch
    from tui_trainer.engine.checkpoints.snapshot import left_out_of
    from tui_trainer.engine.checkpoints.weights import find_weights

    weights = find_weights(source, which)
    if file.suffix.lower() == ".safetensors":
        write_whole(file, _as_safetensors(weights.state))
    else:
        write_tensors(file, weights.state)
    if left_out := left_out_of(weights.state):
        complain(
            f"warning: checkpoint.trainable_only left out {text.plural(len(left_out), 'frozen parameter')}; "
            "--pretrained and tui_trainer.load build the model, and so have them"
        )
    return str(weights)


def _as_safetensors(state: Mapping[str, Any]) -> bytes:
    """The format cannot share memory, and a strict load wants every key: tied weights are written twice."""
    import torch
    from safetensors.torch import save

    tensors, seen = {}, set()
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_quantized:
            raise Refusal(f"{name} is not a dense tensor, so safetensors cannot hold it; export to .pt")
        memory = value.untyped_storage().data_ptr()
        tensors[name] = value.clone().contiguous() if memory in seen else value.contiguous()
        seen.add(memory)
    return save(tensors, metadata={"format": "pt"})
