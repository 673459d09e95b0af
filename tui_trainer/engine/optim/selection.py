"""Picks parameters by name pattern, layer type and number of dimensions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn


class Named(NamedTuple):
    name: str
    layer: nn.Module  # the one that owns it
    parameter: Tensor


def parameters_of(module: nn.Module) -> Iterator[Named]:
    for name, parameter in module.named_parameters():
        owner = name.partition("parametrizations.")[0].rpartition(".")[0]
        yield Named(name, module.get_submodule(owner), parameter)


@dataclass(frozen=True)
class Selection:
    """A parameter must meet each criterion that is given."""

    match: Sequence[str] = ()
    types: Sequence[str] = ()
    ndim: Sequence[int] = ()

    def takes(self, named: Named) -> bool:
        kinds = {kind.__name__ for kind in type(named.layer).__mro__}
        return (
            (not self.match or any(fnmatchcase(named.name, pattern) for pattern in self.match))
            and (not self.types or not kinds.isdisjoint(self.types))
            and (not self.ndim or named.parameter.ndim in self.ndim)
        )
