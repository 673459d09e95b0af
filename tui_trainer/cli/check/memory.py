"""Where memory goes, whether the job fits on all its ranks, and which keys would help."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torch import nn

from tui_trainer.cli.check import footprint
from tui_trainer.cli.check.footprint import Footprint, size_of
from tui_trainer.cli.output import table
from tui_trainer.config import Config
from tui_trainer.engine.build import Job
from tui_trainer.engine.compute.layers import chosen_layers
from tui_trainer.engine.compute.recompute import has_forward
from tui_trainer.launch.failures import explain
from tui_trainer.run.linux import own_peak
from tui_trainer.run.text import size

_WORTH_A_KEY = 10**6  # bytes, unless the job does not fit
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class _Need(NamedTuple):
    place: str
    bytes: int
    limit: int | None  # None for a device that does not tell

    @property
    def is_too_much(self) -> bool:
        return self.limit is not None and self.bytes > self.limit


class MemoryReport:
    """`check` is one process. The figures for several ranks are worked out from that one's."""

    def __init__(self, config: Config, section: Callable[[str, Iterable[str]], None]) -> None:
        self._config, self._section, settings = config, section, config.settings
        self._ranks = settings.device_count
        self.is_sharded = settings.distributed.shard is not None and self._ranks > 1
        self._known: Footprint | None = None
        self._job: Job | None = None
        self._earlier_peak = own_peak()

    def begin(self, job: Job) -> None:
        """Before the first step. A process that is killed for its memory could not tell afterwards."""
        self._job, self._known = job, (known := footprint.count(job))
        self._on_cpu, self._host = job.env.hardware.is_cpu, footprint.host_room()
        self._device = self._host if self._on_cpu else footprint.device_room(job.env.hardware.device)
        self._has_ddp = self._ranks > 1 and not job.task.averages_afterwards
        held = known.weights + known.callbacks + (known.optimizer or 0)
        self._other = 0 if self._device is None else max(self._device.used - held, 0)
        blocks = _blocks(job.task.model)
        self._block = type(blocks[0]).__name__ if blocks else None
        self._gathered = self._gathered_share(job.task.model, blocks)
        if any(need.is_too_much for need in self._needs(known)):
            self._section("Memory, before the first step", self._lines(known))

    def measure(self, job: Job) -> None:
        """After some steps and a save."""
        peak, known = own_peak(), footprint.measure(job)
        self._known, self._job = known, None
        if self._on_cpu and peak > self._earlier_peak:  # the heap's gaps can be as large as the tensors
            self._other = max(self._other, peak - known.peak - self._saving(known))
        self._section("Memory", self._lines(known))

    @contextlib.contextmanager
    def telling_if_it_runs_out(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.tell_if_it_ran_out(explain(error)[0].reason)
            raise

    def tell_if_it_ran_out(self, reason: str) -> None:
        if "out of memory" not in reason.lower():
            return
        if (known := self._known if self._job is None else footprint.count(self._job)) is None:
            lines = [
                "DOES NOT FIT: memory ran out while the data and the model were built",
                "distributed.shard=true spreads a model that is built on the meta device over several ranks",
            ]
        else:
            lines = list(self._lines(known, ran_out=True))
        self._section("Memory", lines)

    def _gathered_share(self, model: nn.Module, blocks: list[nn.Module]) -> float:
        """What a sharded rank holds whole: two layers, as the next is fetched ahead, and all outside them."""
        choice = self._config.settings.distributed.shard
        if self.is_sharded and choice is not None and (choice.match or choice.types):
            blocks = list(chosen_layers(model, choice, self._config, "distributed.shard").values())
        blocks = [block for block in blocks if has_forward(block)]
        whole, inside = size_of(model.parameters()), _weights(blocks)
        largest = max((_weights([block]) for block in blocks), default=0)
        return (whole - inside + min(2 * largest, inside)) / (whole or 1)

    def _rank(self, known: Footprint) -> int:
        """The peak of one rank's tensors."""
        if self.is_sharded:
            gathered = self._gathered * (known.weights + known.gradients)
            shards = known.state / self._ranks
            return round(shards + gathered) + (known.activations or 0) + known.callbacks
        buckets = known.gradients if self._has_ddp else 0  # DDP sums the gradients in a copy
        return known.peak + buckets

    def _saving(self, known: Footprint) -> int:
        """One rank makes the copy, or each its share."""
        left_out = known.frozen if self._config.settings.checkpoint.trainable_only else 0
        return known.weights - left_out + (known.optimizer or 0) + known.callbacks

    def _needs(self, known: Footprint) -> list[_Need]:
        rank, saving = self._rank(known) + self._other, self._saving(known)
        host = "on the host" if self._ranks == 1 else f"on the host, for {self._ranks} ranks"
        if self._on_cpu:
            return [_Need(host, self._ranks * rank + saving, self._host.limit)]
        device = "on the device" if self._ranks == 1 else f"on each of {self._ranks} devices"
        return [
            _Need(device, rank, None if self._device is None else self._device.limit),
            _Need(host, self._ranks * self._host.used + saving, self._host.limit),
        ]

    def _lines(self, known: Footprint, *, ran_out: bool = False) -> Iterator[str]:
        settings, needs = self._config.settings, self._needs(known)
        recomputing = ", with memory.recompute" if settings.memory.recompute else ""
        rows = [
            ("weights", known.weights, f"{size(known.frozen)} of them frozen" if known.frozen else ""),
            ("gradients", known.gradients, ""),
            ("optimizer", known.optimizer, ""),
            ("activations", known.activations, f"at their peak{recomputing}"),
            *([("callbacks", known.callbacks, "")] if known.callbacks else []),
            ("saving", self._saving(known), "a checkpoint's copy, on the host"),
            *([("other", self._other, "libraries, data and gaps")] if self._other else []),
        ]
        cells = [(name, size(part), "not measured" if part is None else note) for name, part, note in rows]
        yield from table(cells, right=1)
        if self._ranks > 1:
            kind = "sharded, " if self.is_sharded else "with DDP's copy of the gradients, " * self._has_ddp
            yield f"{kind}the tensors of each rank come to about {size(self._rank(known))}"
        if self.is_sharded:
            whole = size(self._ranks * known.weights)
            yield f"before that, their whole models take {whole} of the host, unless built on the meta device"
        for need in needs:
            limit = "; its limit is not known" if need.limit is None else f" of {size(need.limit)} available"
            yield f"{need.place}: {'about' if known.step else 'at least'} {size(need.bytes)}{limit}"
        fails = ran_out or any(need.is_too_much for need in needs)
        if ran_out and self.is_sharded:
            yield "DOES NOT FIT in one process, which is all that check tries. Sharded, it may"
        elif fails:
            yield "DOES NOT FIT" + (": memory ran out during this check" if ran_out else "")
        elif known.step and all(need.limit is not None for need in needs):
            yield "it fits"
        else:
            yield "whether it fits is not known, but this check did not run out of memory"
        if advice := list(self._advice(known, 0 if fails else _WORTH_A_KEY)):
            yield "To take less:"
            yield from (f"  {line}" for line in table(advice))

    def _advice(self, known: Footprint, least: int) -> Iterator[tuple[str, str]]:
        """A key is worth naming if it acts on a quarter of what is held."""
        settings, state = self._config.settings, known.state
        least_held = max(least, (state + (known.activations or 0)) / 4)
        if known.activations is None or known.activations > least_held:
            if settings.memory.recompute is None and self._block:
                yield f"memory.recompute.types={self._block}", "keeps only these layers' inputs"
            if settings.memory.split != "auto" and settings.data.batch_size != 1:
                pieces = 2 * settings.memory.split
                yield f"memory.split={pieces}", "halves the activations, by cutting each batch"
        if not settings.checkpoint.trainable_only and known.frozen > max(least, self._saving(known) / 4):
            yield "checkpoint.trainable_only=true", f"leaves {size(known.frozen)} out of each checkpoint"
        # On the CPU, further ranks bring no further memory.
        if not self.is_sharded and state > least_held and (self._ranks > 1 or not self._on_cpu):
            more = "" if self._ranks > 1 else " devices=2"
            yield f"distributed.shard=true{more}", f"spreads {size(state)} over the ranks"


def _weights(layers: Iterable[nn.Module]) -> int:
    return size_of(parameter for layer in layers for parameter in layer.parameters())


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The layers that the model is a stack of. Where stages hold blocks, the blocks."""
    kinds: dict[type, list[nn.Module]] = defaultdict(list)
    for holder in model.modules():
        for layer in holder.children() if isinstance(holder, _LISTS) else ():
            if any(True for _ in layer.children()) and type(layer) not in _LISTS and has_forward(layer):
                kinds[type(layer)].append(layer)
    stacks = [layers for layers in kinds.values() if len(layers) > 1]
    most = max(map(_weights, stacks), default=0)
    large = [layers for layers in stacks if _weights(layers) >= 0.75 * most]
    return max(large, key=lambda layers: (len(layers), _weights(layers)), default=[])
