"""Memory for one snapshot after another, since fresh pages cost several times more than the copying."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

_SMALLEST_BYTES = 1 << 16

Form = tuple[torch.dtype, torch.Size]


class Spares:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._free: defaultdict[Form, list[Tensor]] = defaultdict(list)
        self._lent: list[Tensor] = []

    def copy(self, tensor: Tensor) -> Tensor:
        """On the CPU."""
        tensor = tensor.detach()
        if (form := form_of(tensor)) is None:
            return tensor.to("cpu", copy=True)
        free = self._free[form]
        self._lent.append(free.pop().copy_(tensor) if free else tensor.to("cpu", copy=True))
        return self._lent[-1]

    def take_back(self) -> None:
        """The last snapshot is no longer needed."""
        self._free.clear()
        for tensor in self._lent:
            self._free[tensor.dtype, tensor.shape].append(tensor)
        self._lent = []

    def give_away(self) -> None:
        """The last snapshot lives on."""
        self._lent = []

    def reserve(self, forms: Iterable[Form]) -> None:
        for (dtype, shape), count in Counter(forms).items():
            free = self._free[dtype, shape]
            free += [torch.zeros(shape, dtype=dtype, device="cpu") for _ in range(count - len(free))]


def form_of(value: object) -> Form | None:
    """None for all but large, plain tensors."""
    if (
        type(value) is not Tensor
        or value.layout is not torch.strided
        or value.is_quantized
        or value.is_nested
    ):
        return None
    return (value.dtype, value.shape) if value.nbytes >= _SMALLEST_BYTES and value.is_contiguous() else None
