"""The processes that train one model together. This class is a process on its own; `Group` is several."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import nn

T = TypeVar("T")


class Ranks:
    """All ranks call the same methods in the same order, or they wait for each other for ever."""

    rank = 0
    size = 1
    local_rank: int | None = None
    samples = 0  # that this rank has trained on in this launch, counted where there are several

    @property
    def leads(self) -> bool:
        """Whether this is the rank that writes the run folder."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Each rank's small value, on every rank."""
        return [value]

    def share(self, produce: Callable[[], T]) -> T:
        """The leader's result of any size, or its `Refusal`, on every rank."""
        return produce()

    @contextlib.contextmanager
    def leader_first(self) -> Iterator[None]:
        yield

    def prepare(self, model: nn.Module) -> nn.Module:
        """Called on the model before the optimizer is built."""
        return model

    def wrap(self, module: nn.Module) -> Callable[..., Any]:
        """Calling the result calls `module`, so that backward averages its gradients over the ranks."""
        return module.forward

    def synchronised(self, wrapped: Callable[..., Any]) -> AbstractContextManager[Any]:
        """For a step's last forward and backward. It can be entered again and again."""
        return contextlib.nullcontext()

    def unsynchronised(self, wrapped: Callable[..., Any]) -> AbstractContextManager[Any]:
        """Forward and backward in this context keep their gradients on this rank."""
        return contextlib.nullcontext()

    def copy_buffers(self, module: nn.Module) -> None:
        """Give every rank the leader's buffers, which are the ones that checkpoints hold."""

    def on_its_own(self, module: nn.Module) -> AbstractContextManager[Any]:
        """In this context each rank may run `module` as often as it likes."""
        return contextlib.nullcontext()
