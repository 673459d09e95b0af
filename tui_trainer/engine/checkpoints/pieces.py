"""A checkpoint's sharded tensors, in `step-N.shards/`: one file for each rank, with its rows of each.

`step-N.pt` names the files, and is written last. Each save has names of its own, so the checkpoint before
it stays whole until then. `torch.distributed.checkpoint` plans the reading, but the files are plain ones of
`torch.save`: its own have no checksums, and an index that is a pickle.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tui_trainer.engine.checkpoints.snapshot import map_leaves
from tui_trainer.engine.compute.shards import Piece, Stored, own_part
from tui_trainer.errors import Refusal

_TAG = "__shard__"


def directory_of(checkpoint: Path) -> Path:
    return checkpoint.with_suffix(".shards")


def taken_apart(checkpoint: Any) -> tuple[Any, dict[str, Tensor]]:
    """With a note in the place of each piece; and this rank's rows, by their place in the checkpoint."""
    rows: dict[str, Tensor] = {}
    first_places: dict[int, str] = {}  # tied tensors stay tied

    def note(path: str, leaf: Any) -> Any:
        if not isinstance(leaf, Piece):
            return leaf
        rows[path] = leaf.rows
        return {_TAG: first_places.setdefault(id(leaf.rows), path), "shape": leaf.shape}

    return map_leaves(checkpoint, note), rows


def put_together(checkpoint: Any, files: list[Path]) -> Any:
    """With a `Stored` in the place of each note."""
    shards = Shards(files)

    def stored(_: str, leaf: Any) -> Any:
        return _InShards(shards, leaf[_TAG], leaf["shape"]) if is_note(leaf) else leaf

    def is_note(value: Any) -> bool:
        return type(value) is dict and _TAG in value

    return map_leaves(checkpoint, stored, is_note)


def find_files(path: Path, names: Mapping[str, int]) -> list[Path]:
    """Beside the checkpoint; or further down, if that is a copy such as `last.pt` or was being moved."""
    path, first = path.resolve(), Path(next(iter(names))).name
    directory = directory_of(path)
    if not (directory / first).exists():
        places = (f"{top}*.shards/{first}" for top in ("", "abandoned/*/"))
        directory = next((file.parent for place in places for file in path.parent.glob(place)), directory)
    return [directory / Path(name).name for name in names]


class Shards:
    """The files, once their checksums were compared. Each rank maps them, and touches only what it needs."""

    def __init__(self, files: list[Path]) -> None:
        self._files = files
        self.wholes: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return Shards, (self._files,)

    @cached_property
    def by_rank(self) -> list[dict[str, Tensor]]:
        try:
            return [torch.load(file, "cpu", weights_only=True, mmap=True) for file in self._files]
        except OSError as error:
            raise Refusal(f"cannot read {error.filename}: {error.strerror}") from None


@dataclass(eq=False)
class _InShards(Stored):
    shards: Shards
    key: str
    shape: torch.Size

    @property
    def _parts(self) -> list[Tensor]:
        return [saved[self.key] for saved in self.shards.by_rank]

    def sharded_like(self, like: Any) -> Tensor:
        """Torch plans which parts of which files this rank needs, whatever number of ranks wrote them."""
        from torch.distributed.checkpoint import default_planner, metadata  # slow to import

        parts, chunks, start = self._parts, [], 0
        for part in parts:
            offsets = torch.Size([start] + [0] * (part.ndim - 1))
            chunks.append(metadata.ChunkStorageMetadata(offsets, part.shape))
            start += len(part)
        stored = metadata.TensorStorageMetadata(metadata.TensorProperties(parts[0].dtype), self.shape, chunks)
        tensor, index = torch.empty_like(like, dtype=parts[0].dtype), metadata.Metadata({self.key: stored})
        for item in default_planner.create_default_local_load_plan({self.key: tensor}, index).items:
            source = parts[item.storage_index.index or 0].narrow(0, item.storage_offsets[0], item.lengths[0])
            own_part(tensor).narrow(0, item.dest_offsets[0], item.lengths[0]).copy_(source)
        return tensor

    def whole(self) -> Tensor:
        if (whole := self.shards.wholes.get(self.key)) is None:
            whole = self.shards.wholes[self.key] = torch.cat(self._parts)
        return whole
