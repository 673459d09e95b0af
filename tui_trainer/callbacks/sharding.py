"""For parameters that `distributed.shard` has cut up. A random draw on one would repeat on each rank."""

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "full_tensor")


def own_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def whole(tensor: Any) -> Tensor:
    """All ranks call it together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def cut_like(values: Tensor, like: Any) -> Tensor:
    """`values` is the same on all ranks."""
    if not is_sharded(like) or is_sharded(values):
        return values
    from torch.distributed.tensor import distribute_tensor  # slow to import

    return distribute_tensor(values, like.device_mesh, like.placements, src_data_rank=None)


def noise_like(like: Tensor) -> Tensor:
    if not is_sharded(like):
        return torch.randn_like(like)
    return cut_like(torch.randn(like.shape, dtype=like.dtype, device=like.device), like)
