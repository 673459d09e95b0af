"""The processes that train a model together. `Ranks` is a process on its own, `DistributedRanks` several."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

T = TypeVar("T")

_NO_CONTEXT = contextlib.nullcontext()


class Wrapper:
    """What a step calls in place of the module. A way to spread a model over ranks is a subclass."""

    is_sharded = False

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, batch: Any, context: Any) -> Any:
        return self.module.forward(batch, context)

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        """Around one forward and backward pass. A step's last averages the gradients over the ranks."""
        return _NO_CONTEXT

    def bypassed(self) -> AbstractContextManager[Any]:
        """In this context each rank may run the bare module as often as it likes."""
        return _NO_CONTEXT

    def share_buffers(self) -> None:
        """Before each step."""

    def average(self, parameters: Sequence[Tensor]) -> None:
        """After a learner's last backward pass."""

    def gathered(self) -> AbstractContextManager[Any]:
        """In this context the bare module may run without gradients, equally often on all ranks."""
        return _NO_CONTEXT

    def end_forward(self, returned: Mapping[str, Any]) -> None:
        """After each of several batches within `gathered`."""

    def shard(self, model: nn.Module, reseed: Callable[..., None], say: Callable[[str], None]) -> None:
        """Replaces each parameter by this rank's part of it, if that is the way and is still to be done."""

    def check(self, optimizers: Sequence[Optimizer], callbacks: Mapping[str, Any], sees_folder: bool) -> None:
        """Refuses what cannot work with it."""

    def reset(self) -> None:
        """After parameters were frozen or released."""


class Ranks:
    """All ranks call the same methods in the same order, or they wait for each other for ever."""

    rank = 0
    size = 1
    local_rank: int | None = None
    shards = False  # whether each holds only a part of the model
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

    def leader_first(self) -> AbstractContextManager[None]:
        return _NO_CONTEXT

    def second_line(self) -> "Ranks":
        """The same ranks, for another thread to talk to meanwhile."""
        return self

    def prepare(self, model: nn.Module) -> None:
        """Called on the model before the optimizer is built."""

    def wrap(self, module: nn.Module) -> Wrapper:
        return Wrapper(module)

    def averaging(self, module: nn.Module) -> Wrapper:
        """A wrapper whose forward and backward passes never wait for another rank."""
        return Wrapper(module)

    def copy_buffers(self, module: nn.Module) -> None:
        """Give every rank the leader's buffers, which are the ones that checkpoints hold."""
