"""Undoes what a pass did to the buffers: one NaN batch would ruin BatchNorm's statistics for good."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tui_trainer.nested import tables_of, versions


class BufferBackup:
    """A layer whose buffers changed also gets its plain attributes back, such as the length of a cache."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = [layer for layer in module.modules() if tables_of(layer)[1]]
        self._attributes = [dict(vars(layer)) for layer in self._layers]
        self._list_buffers()

    def take(self) -> None:
        if not self._layers:
            return
        self._attributes = [dict(vars(layer)) for layer in self._layers]
        if self._replaced():
            self._list_buffers()
        elif self._live:
            with torch.no_grad():
                torch._foreach_copy_(self._copies, self._live)

    @torch.no_grad()
    def restore(self, changed: Collection[nn.Module] = ()) -> None:
        """`changed` are layers whose buffers are known to have changed in place."""
        changed = {*changed, *self._replaced()}
        for layer, attributes in zip(self._layers, self._attributes, strict=True):
            vars(layer).update(attributes if layer in changed else {})
        for _, table, name, buffer, _ in self._entries:
            table[name] = buffer
        for live, copy in zip(self._live, self._copies, strict=True):
            if live.shape != copy.shape or live.requires_grad:
                live.data = copy.clone()
            elif 0 not in live.stride() or not torch.equal(live, copy):  # an expanded constant is read-only
                live.copy_(copy)

    def _replaced(self) -> list[nn.Module]:
        """The layers that have assigned a new tensor to a buffer, or resized one."""
        return [
            layer
            for layer, table, name, buffer, shape in self._entries
            if table.get(name) is not buffer or (shape is not None and table[name].shape != shape)
        ]

    def _list_buffers(self) -> None:
        self._entries: list[tuple[nn.Module, dict[str, Any], str, Any, torch.Size | None]] = [
            (layer, table, name, buffer, buffer.shape if _is_copied(buffer) else None)
            for layer in self._layers
            for table in tables_of(layer)[1:]
            for name, buffer in table.items()
        ]
        # The buffers themselves: an alias would miss `buffer.data = ...`.
        self._live: list[Tensor] = [buffer for *_, buffer, shape in self._entries if shape is not None]
        self._copies = [buffer.detach().clone() for buffer in self._live]


def _is_copied(buffer: Any) -> bool:
    return buffer is not None and buffer.layout is torch.strided and not is_lazy(buffer)


@contextlib.contextmanager
def keeping_buffers(module: nn.Module) -> Iterator[None]:
    backup, before = BufferBackup(module), {layer: _versions(layer) for layer in module.modules()}
    try:
        yield
    finally:
        backup.restore([layer for layer, then in before.items() if then and _versions(layer) != then])


def _versions(layer: nn.Module) -> list[tuple[int, int]] | None:
    """None for a lazy layer, which is meant to change."""
    buffers = list(layer.buffers(recurse=False))
    return None if any(map(is_lazy, buffers)) else versions(buffers)
