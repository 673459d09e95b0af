"""Frozen parameters that a saved state leaves out, because building the model brings them back.

The state keeps a fingerprint of each, and is loaded only into a model that has those very values.
"""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tui_trainer.engine.compute.shards import Piece, is_sharded, laid_out, own_part, own_rows
from tui_trainer.errors import Refusal
from tui_trainer.run import text

_BLOCK = 1 << 20  # elements. Saved fingerprints depend on it
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Frozen:
    """A parameter is left out while it is frozen and has the values that it was built with.

    So one that has trained, or that a callback has loaded or changed, is saved like any other.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built: dict[str, int] = {}
        self._seen_frozen: set[str] = set()
        self._originals: dict[str, Any] = {}  # of those that were released, for a rewind to before that

    def note_as_built(self) -> None:
        """Without this, nothing is left out. Before the callbacks' `setup`, which may differ by launch."""
        self._as_built = fingerprints(self._named())

    def _named(self) -> dict[str, Tensor]:
        return dict(self._model.named_parameters(remove_duplicate=False))

    def follow(self) -> None:
        """After parameters were frozen or released, and before they train."""
        for name, parameter in self._named().items():
            if not parameter.requires_grad and name in self._as_built:
                self._seen_frozen.add(name)
            elif parameter.requires_grad and name in self._seen_frozen:
                self._keep(name, parameter)

    def _keep(self, name: str, parameter: Tensor) -> None:
        if name not in self._originals:
            copy = own_part(parameter).detach().to("cpu", copy=True)
            self._originals[name] = Piece(parameter.shape, copy) if is_sharded(parameter) else copy

    def to_leave_out(self) -> dict[str, int]:
        """The fingerprints by name. With shards, all ranks call it together."""
        frozen = {
            name: parameter
            for name, parameter in self._named().items()
            if name in self._seen_frozen and not parameter.requires_grad
        }
        return {name: mark for name, mark in fingerprints(frozen).items() if mark == self._as_built[name]}

    @property
    def released(self) -> list[str]:
        return list(self._originals)

    def before_loading(self, released: list[str]) -> dict[str, Tensor]:
        """`released` is the checkpoint's. Returns the values that those had before they trained."""
        named = self._named()
        for name in released:
            if name in named:
                self._keep(name, named[name])
        return {
            name: laid_out(saved, named[name]) for name, saved in self._originals.items() if name in named
        }


def rebuilt(
    left_out: Mapping[str, int],
    model: nn.Module,
    originals: Mapping[str, Tensor] = {},
    *,
    strict: bool = True,
) -> dict[str, Tensor]:
    """The model's own values for those that were left out. Unless `strict`, only those that are the same."""
    own = dict(model.named_parameters(remove_duplicate=False)) | dict(originals)
    marks = fingerprints({name: own[name] for name in left_out if name in own})
    if strict and (other := [name for name in left_out if marks.get(name) != left_out[name]]):
        raise Refusal(
            f"checkpoint.trainable_only left out the frozen {text.some_of(other, 3)}, and this model does "
            "not have the values that were trained with: it must be built from the same files, in the same "
            "precision, and nothing may have changed them since"
        )
    return {name: own[name].detach() for name in marks if marks[name] == left_out[name]}


def fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Sums of integers, and so the same on any device, however a tensor is sharded.

    Lazy, sparse and quantised tensors get none, and are therefore never left out.
    """
    plain = {name: tensor for name, tensor in tensors.items() if _has_plain_bits(tensor)}
    if not plain:
        return {}
    sums = {id(tensor): _weighted_sum(tensor) for tensor in dict.fromkeys(plain.values())}
    device = next(iter(sums.values())).device
    marks = torch.stack([sums[id(tensor)].to(device) for tensor in plain.values()])
    if any(map(is_sharded, plain.values())):
        dist.all_reduce(marks)
    forms = (zlib.crc32(f"{tensor.dtype} {list(tensor.shape)}".encode()) for tensor in plain.values())
    return {name: mark ^ form for name, mark, form in zip(plain, marks.tolist(), forms, strict=True)}


def _has_plain_bits(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided or tensor.is_quantized:
        return False
    is_plain = type(own_part(tensor).detach()) is type(torch.empty(0, device=tensor.device))
    return is_plain and tensor.element_size() in _INTEGERS


def _weighted_sum(tensor: Tensor) -> Tensor:
    """Each element's bits, times an odd number that follows from its place. Overflow wraps around."""
    bits = own_part(tensor).detach().reshape(-1).view(_INTEGERS[tensor.element_size()])
    start = own_rows(tensor).start * tensor.shape[1:].numel() if is_sharded(tensor) else 0
    weights, done = _weights(bits.device), 0
    total = torch.zeros((), dtype=torch.int64, device=bits.device)
    while done < len(bits):
        block, place = divmod(start + done, _BLOCK)
        part = bits[done : done + _BLOCK - place]
        terms = part.to(torch.int64, copy=True).mul_(weights[place : place + len(part)])
        total += terms.sum() * weights[block % _BLOCK]
        done += len(part)
    return total


@functools.cache
def _weights(device: torch.device) -> Tensor:
    """Scrambled by arithmetic of our own, since torch's generators may change."""
    numbers = torch.arange(1, _BLOCK + 1, device="cpu")
    for factor in (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D, 0x27BB2EE687B0B0FD):
        numbers = numbers * factor
        numbers = numbers ^ (numbers >> 29)
    return (numbers | 1).to(device)
