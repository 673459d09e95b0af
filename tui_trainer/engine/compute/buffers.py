"""Undoes what a pass did to the buffers: one NaN batch would ruin BatchNorm's statistics for good."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tui_trainer.nested import tables_of, versions


class BufferBackup:
    def __init__(self, module: nn.Module) -> None:
        self._tables = [buffers for _, buffers in map(tables_of, module.modules()) if buffers]
        self._entries: list[tuple[dict[str, Any], str, Tensor | None]] = []
        self._live: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._list_buffers()

    def take(self) -> None:
        if not self._tables:
            return
        # A module may assign a new tensor to a buffer instead of changing the old one.
        if any(table.get(name) is not buffer for table, name, buffer in self._entries) or any(
            live.shape != copy.shape for live, copy in zip(self._live, self._copies, strict=True)
        ):
            self._list_buffers()
        elif self._live:
            with torch.no_grad():
                torch._foreach_copy_(self._copies, self._live)

    @torch.no_grad()
    def restore(self) -> None:
        for table, name, buffer in self._entries:
            table[name] = buffer
        for live, copy in zip(self._live, self._copies, strict=True):
            if live.shape != copy.shape or live.requires_grad:
                live.data = copy.clone()
            elif 0 not in live.stride() or not torch.equal(live, copy):  # an expanded constant is read-only
                live.copy_(copy)

    def _list_buffers(self) -> None:
        self._entries = [(table, name, buffer) for table in self._tables for name, buffer in table.items()]
        buffers = (buffer for _, _, buffer in self._entries if buffer is not None)
        # The buffers themselves: an alias would miss `buffer.data = ...`.
        self._live = [buffer for buffer in buffers if buffer.layout is torch.strided and not is_lazy(buffer)]
        self._copies = [buffer.detach().clone() for buffer in self._live]


@contextlib.contextmanager
def keeping_buffers(module: nn.Module) -> Iterator[None]:
    """A layer whose buffers changed also gets its plain attributes back, such as the length of a cache."""
    backup = BufferBackup(module)
    layers = [
        (layer, _versions(layer), dict(vars(layer))) for layer in module.modules() if tables_of(layer)[1]
    ]
    try:
        yield
    finally:
        for layer, before, attributes in layers:
            if before is not None and _versions(layer) != before:
                vars(layer).update(attributes)
        backup.restore()


def _versions(layer: nn.Module) -> list[tuple[int, int]] | None:
    """None for a lazy layer, which is meant to change."""
    buffers = list(layer.buffers(recurse=False))
    return None if any(map(is_lazy, buffers)) else versions(buffers)
