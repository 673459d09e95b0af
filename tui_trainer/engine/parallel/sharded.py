"""The model on several ranks that each hold a part of its parameters, under FSDP2."""

import contextlib
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.optim import Optimizer

from tui_trainer.config import Config
from tui_trainer.engine.compute.layers import chosen_layers
from tui_trainer.engine.compute.meta import is_on_meta, materialise
from tui_trainer.engine.parallel import shardable
from tui_trainer.engine.parallel.averaging import broadcast
from tui_trainer.engine.parallel.lockstep import Lockstep
from tui_trainer.engine.parallel.ranks import Ranks, Wrapper
from tui_trainer.engine.parallel.shardable import KEY
from tui_trainer.run import text


class Sharded(Wrapper):
    """Each chosen layer is gathered while it runs, and all other parameters for the whole of a pass.

    Gradients are reduced after every pass, since to wait for a step's last would keep them whole.
    """

    is_sharded = True

    def __init__(self, module: nn.Module, config: Config, ranks: Ranks, device: torch.device) -> None:
        super().__init__(module)
        self._config, self._ranks, self._device = config, ranks, device
        self._root: Any = None
        self._is_gathered = False
        self._unsharded: dict[str, weakref.ref[Tensor]] = {}

    def shard(self, model: nn.Module, reseed: Callable[..., None], say: Callable[[str], None]) -> None:
        if self._root is not None:
            return
        shardable.check_parameters(self.module, self._config)
        self._unsharded = {
            name: weakref.ref(one) for name, one in model.named_parameters() if not one.is_meta
        }
        self._lockstep = lockstep = Lockstep(self.module, self._ranks)
        mesh = DeviceMesh.from_group(dist.group.WORLD, self._device.type)  # type: ignore[arg-type]
        layers = self._layers(model)
        how = f"with {text.plural(len(layers), 'layer')} gathered one by one" if layers else "as one layer"
        say(f"the model is sharded over {self._ranks.size} ranks, {how}; layer statistics are off")

        def shard_layer(layer: nn.Module) -> None:
            if layer in layers:
                layers.remove(layer)
                layer.register_forward_hook(_without_views)
                layer.register_forward_hook(lockstep.after_layer)
                fully_shard(layer, mesh=mesh)
                layer.register_forward_pre_hook(lockstep.before_layer, prepend=True)

        if is_on_meta(model):
            materialise(model, reseed, shard_layer)
        for layer in reversed(list(model.modules())):  # inner ones first
            shard_layer(layer)
        self._root = fully_shard(_Root(self.module), mesh=mesh, reshard_after_forward=False)
        if self._device.type == "cpu":  # asked for the mean, torch 2.8's gloo gives the sum
            for layer in self._root.modules():
                if isinstance(layer, FSDPModule):
                    layer.set_force_sum_reduction_for_comms(True)
        try:
            with self.gathered():  # FSDP2 looks at the model in its first pass
                pass
        except AssertionError as error:
            raise self._config.error(KEY, f"FSDP2 cannot take this model: {error}") from None
        shardable.check_state(model, self._config)

    def _layers(self, model: nn.Module) -> set[nn.Module]:
        """A layer that shares a parameter with one outside it is sharded with what lies around both."""
        choice = self._config.settings.distributed.shard
        assert choice is not None
        is_named = bool(choice.match or choice.types)
        chosen = chosen_layers(model, choice, self._config, KEY).values() if is_named else _blocks(model)
        owners = defaultdict(list)
        for _, layer in self.module.named_modules(remove_duplicate=False):
            for parameter in layer.parameters(recurse=False):
                owners[parameter].append(layer)

        def stands_alone(layer: nn.Module) -> bool:
            inside = [part for _, part in layer.named_modules(remove_duplicate=False)]
            uses = [one for part in inside for one in part.parameters(recurse=False)]
            return bool(uses) and len(uses) == sum(len(owners[one]) for one in set(uses))

        return {layer for layer in chosen if not _is_list(layer) and stands_alone(layer)}

    def check(self, optimizers: Sequence[Optimizer], callbacks: Mapping[str, Any], sees_folder: bool) -> None:
        if not all(seen := self._ranks.gather(sees_folder)):
            raise self._config.error(
                KEY,
                f"each rank saves its shards, and rank {seen.index(False)} cannot see the run's folder",
            )
        shardable.check_parameters(self.module, self._config, are_sharded=True)
        shardable.check_callbacks(callbacks, self._config)
        if any(parameter() is not None for parameter in self._unsharded.values()):
            gc.collect()
        if held := [name for name, parameter in self._unsharded.items() if parameter() is not None]:
            raise self._config.error(
                KEY,
                f"sharding replaces each parameter, and your code still holds the old {held[0]}, which "
                "would never train. Look it up in the model when you need it, or in a callback's `start`",
            )
        for optimizer in optimizers:
            shardable.check_optimizer(optimizer, next(self.module.parameters()), self._config)

    def __call__(self, batch: Any, context: Any) -> Any:
        returned: dict[str, Any] = {}

        def run() -> Any:
            returned.update(self.module.forward(batch, context))
            self._lockstep.after_layer(self.module)
            self.end_forward(returned)
            return _without_views(self.module, (), returned.get("loss"))

        returned["loss"] = self._root(run)
        return returned

    def share_buffers(self) -> None:
        broadcast(self.module.buffers())

    def end_forward(self, returned: Mapping[str, Any]) -> None:
        self._lockstep.end_forward(returned)

    def reset(self) -> None:
        self._lockstep.follow_freezing()

    def accumulating(self, is_last: bool) -> AbstractContextManager[None]:
        return self._lockstep.training_pass()

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        if self._root is None:  # a callback's `setup` runs the model, which until now lay on the host
            self.module.to(self._device)
        if self._root is None or self._is_gathered:
            yield
            return
        self._lockstep.meet("an evaluation")
        with torch.no_grad():
            self._root(lambda: None)
        self._is_gathered = True
        try:
            yield
            self.end_forward({})
        finally:
            self._is_gathered = False
            self._root.reshard()


class _Root(nn.Module):
    """FSDP2 sees neither batch nor output, which it would take apart and copy."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


def _is_list(layer: nn.Module) -> bool:
    """Such a layer is never called."""
    return type(layer).forward is nn.Module.forward


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The items of its outermost `ModuleList`s and `Sequential`s."""
    for child in module.children():
        is_item = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(child, nn.Sequential)
        yield from [child] if is_item and not _is_list(child) else _blocks(child)


def _without_views(layer: nn.Module, inputs: Any, output: Any) -> Any:
    """FSDP2 puts a hook on a layer's output, and a view loses that when it is changed in place."""
    if type(output) is tuple:
        return tuple(_without_views(layer, inputs, item) for item in output)
    return (
        output.clone()
        if isinstance(output, Tensor) and output.requires_grad and output._is_view()
        else output
    )
