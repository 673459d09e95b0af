"""Tensors of which each rank holds some rows: FSDP2's `DTensor`s. Only a sharded job imports that class."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_sharded(value: object) -> bool:
    return type(value).__name__ == "DTensor"


def own_part(tensor: Any) -> Any:
    """This rank's rows, in place. Anything that is not sharded stays as it is."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def own_rows(tensor: Any) -> range:
    """Of a sharded tensor, which is cut as `torch.chunk` cuts. The last ranks may have none."""
    mesh = tensor.device_mesh
    each = -(-len(tensor) // mesh.size())
    return range(len(tensor))[mesh.get_local_rank() * each :][:each]


def sharded_like(like: Any, rows: Tensor) -> Tensor:
    """From this rank's rows, with no word to the others."""
    rows = rows.to(like.device, copy=True)
    made: Tensor = type(like).from_local(
        rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )
    return made


@dataclass(eq=False)
class Piece:
    """A sharded tensor in a snapshot, which has this rank's rows alone."""

    shape: torch.Size
    rows: Tensor


class Stored(ABC):
    """A sharded tensor in a checkpoint. It is read once it is known who needs which rows."""

    shape: torch.Size

    @abstractmethod
    def sharded_like(self, like: Any) -> Tensor: ...

    @abstractmethod
    def whole(self) -> Tensor: ...


def laid_out(saved: Any, like: Any = None) -> Any:
    """A saved state with its tensors whole, or sharded as `like` is where they have its shape."""
    if type(saved) in (list, tuple):
        return type(saved)(laid_out(item, like) for item in saved)
    if type(saved) is dict:
        return {key: laid_out(item, like) for key, item in saved.items()}
    fits = is_sharded(like) and isinstance(saved, Tensor | Piece | Stored) and saved.shape == like.shape
    if not fits or is_sharded(saved):
        return saved.whole() if isinstance(saved, Stored) else saved
    if isinstance(saved, Piece):
        return sharded_like(like, saved.rows)
    if isinstance(saved, Stored):
        return saved.sharded_like(like)
    rows = own_rows(like)
    return sharded_like(like, saved[rows.start : rows.stop])


def whole_on_leader(tensor: Any) -> Tensor | None:
    """In rank 0's host memory, and None elsewhere. All ranks call it together."""
    own, size = own_part(tensor), dist.get_world_size()
    padded = own.new_zeros(-(-len(tensor) // size), *own.shape[1:])
    padded[: len(own)] = own
    parts = [torch.empty_like(padded) for _ in range(size)] if dist.get_rank() == 0 else None
    dist.gather(padded, parts, 0)
    if parts is None:
        return None
    lengths = map(len, torch.arange(len(tensor)).split(len(padded)))
    return torch.cat([part[:length].cpu() for part, length in zip(parts, lengths, strict=False)])


def norm_of_shards(tensors: list[Tensor]) -> Tensor:
    """The 2-norm of them all, as a plain tensor that is the same on every rank."""
    norms = torch.stack(torch._foreach_norm([own_part(tensor) for tensor in tensors]))
    own = torch.linalg.vector_norm(norms).reshape(1)
    each = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(each, own)
    norm: Tensor = torch.linalg.vector_norm(torch.cat(each))
    return norm
