"""What FSDP2 takes for granted in a pass. Where that does not hold, it would hang or be wrong in silence."""

import contextlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tui_trainer.engine.compute.shards import is_sharded, own_part, own_rows
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.engine.parallel.shardable import KEY, name_in_model
from tui_trainer.errors import Refusal
from tui_trainer.nested import named_tensors

# The passes in which weights are compared, since that waits for the device.
_FIRST_PASSES, _THEN_EVERY = 10, 100
_ONLY_INSIDE = (
    f"with {KEY}, a chosen layer's parameters are whole only while that layer is called. "
    "Use them in its `forward`, or choose other layers"
)


class Lockstep:
    """It knows layers and parameters by their names in `module`. All ranks raise its refusals together."""

    def __init__(self, module: nn.Module, ranks: Ranks) -> None:
        self._module, self._ranks = module, ranks
        self._names = {layer: name for name, layer in module.named_modules()}
        self._shards: dict[str, Tensor] = {}
        self._handles: list[RemovableHandle] = []
        self._used: list[str] = []
        self._changed: list[str] = []
        self._passes, self._compares = 0, False

    def meet(self, place: str) -> None:
        """FSDP2 pairs the ranks' requests by their order alone, and would put two layers' halves together."""
        for rank, theirs in enumerate(self._ranks.gather(place)):
            if theirs != place:
                there = theirs if isinstance(theirs, str) else "other work"
                raise Refusal(
                    f"with {KEY}, all ranks must call the same layers in the same order, but rank "
                    f"{self._ranks.rank} came to {place} and rank {rank} to {there}. "
                    "Layers that are dropped at random do that, and so does generating until a text ends"
                )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_layer(self, layer: nn.Module, _: Any) -> None:
        self.meet(name_in_model(self._names[layer]))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_layer(self, layer: nn.Module, *_: Any) -> None:
        """While it is still gathered: into copies, which are dropped with all that was done to them."""
        for name, whole in layer.named_parameters(self._names[layer]) if self._compares else ():
            if not is_sharded(whole) and (shard := self._shards.get(name)) is not None:
                rows = own_rows(shard)
                own = whole.detach()[rows.start : rows.stop]
                if not torch.allclose(own, own_part(shard), rtol=0, atol=0, equal_nan=True):
                    self._changed.append(name)

    def end_forward(self, returned: Mapping[str, Any]) -> None:
        self.meet("the end of the pass")
        for key, value in returned.items():
            if any(is_sharded(tensor) for _, tensor in named_tensors([value])):
                raise Refusal(
                    f"the step's `{key}` is made from this rank's part of a parameter: {_ONLY_INSIDE}"
                )

    def follow_freezing(self) -> None:
        """Torch takes a hook only on a parameter that trains."""
        for handle in self._handles:
            handle.remove()
        self._shards = dict(self._module.named_parameters())
        self._handles = [
            shard.register_post_accumulate_grad_hook(lambda _, name=name: self._used.append(name))
            for name, shard in self._shards.items()
            if shard.requires_grad
        ]

    @contextlib.contextmanager
    def training_pass(self) -> Iterator[None]:
        self._used, self._changed, self._passes = [], [], self._passes + 1
        self._compares = self._passes <= _FIRST_PASSES or not self._passes % _THEN_EVERY
        try:
            yield
        except RuntimeError as error:
            if "DTensor" in str(error):
                error.add_note(_ONLY_INSIDE)
            raise
        finally:
            self._compares = False
        own = zlib.crc32(" ".join(self._used).encode()), self._changed[:1]
        used, changed = zip(*self._ranks.gather(own), strict=True)
        if names := [name for theirs in changed for name in theirs]:
            raise Refusal(
                f"the forward pass changes {name_in_model(names[0])}, and with {KEY} that is lost, as it "
                "works on a copy. Change weights in a callback's `step_end`"
            )
        if len(set(used)) > 1:  # one rank's gradient was added to that of another parameter
            raise Refusal(f"with {KEY}, all ranks must use the same parameters in a pass, and did not")
