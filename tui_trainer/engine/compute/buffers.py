"""A copy of the buffers from before a step: one NaN batch would ruin BatchNorm's statistics for good."""

from typing import Any

import torch
from torch import Tensor, nn


class BufferBackup:
    def __init__(self, module: nn.Module) -> None:
        self._tables: list[dict[str, Any]] = [part._buffers for part in module.modules() if part._buffers]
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
        self._live = [buffer for buffer in buffers if buffer.layout is torch.strided]
        self._copies = [buffer.detach().clone() for buffer in self._live]
