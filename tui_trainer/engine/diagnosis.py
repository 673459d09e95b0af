"""Runs a bad batch again, with probes, to find where a non-finite value appears and for which samples."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tui_trainer.engine.batches import batch_length, map_tensors, named_tensors
from tui_trainer.engine.buffers import BufferBackup
from tui_trainer.engine.checkpoints.snapshot import restored, snapshot
from tui_trainer.engine.forward import read_result
from tui_trainer.engine.job import Job

Place = Literal["input", "weights", "module", "loss", "gradient", "unknown"]


@dataclass
class Finding:
    place: Place
    name: str
    words: str
    rows: list[int] = field(default_factory=list)  # of the batch


class Examiner:
    """Leaves weights, buffers and the state of the loss and the step function as it found them."""

    def __init__(self, job: Job, index: int, tries: int) -> None:
        """`index` is the batch's place in its step. `tries` bounds the search for the samples."""
        self._job, self._index, self._tries = job, index, tries

    def examine(self, batch: Any) -> Finding | None:
        """None if this batch is sound."""
        batch = self._job.hardware.place_batch(batch)
        if (finding := self._trace(batch)) is None:
            return None
        length = batch_length(batch) or 0
        finding = _in_input(batch, length) or _in_weights(self._job.model) or finding
        if finding.place not in ("input", "weights") and not 0 < len(finding.rows) < length:
            finding.rows = []
            with contextlib.suppress(Exception):  # not every batch can be cut into rows
                finding.rows = self._search(batch, list(range(length)), length)
        return finding

    def _trace(self, batch: Any) -> Finding | None:
        job = self._job
        outputs: list[Finding] = []
        with self._undone(), _watching_modules(job.model, outputs.append, batch_length(batch) or 0):
            context = job.context("train", job.progress.epoch_batches + self._index)
            job.seeder.reseed("forward", context.step, self._index, job.ranks.rank)
            result = read_result(job.forward.forward(batch, context, job.model), batch, context)
            if not _is_finite(result.loss):
                # A mask of -inf inside the model is no fault if the model's output is finite.
                sound_output = result.output is not None and _first_bad(result.output) is None
                if outputs and not sound_output:
                    return outputs[0]
                terms = [
                    name for name, value in result.scalars.items() if not _is_finite(torch.as_tensor(value))
                ]
                words = f"the loss term {terms[0]}" if terms else "the loss"
                return Finding("loss", terms[0] if terms else "loss", f"{words}, from a finite output")
            return _in_backward(job.forward, job.model, result.loss)

    def _search(self, batch: Any, rows: list[int], length: int) -> list[int]:
        """Halves the batch, and halves again what still fails. Empty if that shows nothing in time."""
        found: list[int] = []
        suspects = [rows]
        while suspects:
            if len(rows := suspects.pop()) == 1:
                found += rows
                continue
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                self._tries -= 1
                if self._tries < 0:
                    return []
                # BatchNorm refuses a single sample, but takes it twice.
                if half and self._trace(_take_rows(batch, half * (2 if len(half) == 1 else 1), length)):
                    suspects.append(half)
        return sorted(found)

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        job = self._job
        parts = [part for part in (job.loss, job.step_function) if hasattr(part, "state_dict")]
        states = [snapshot(part.state_dict()) for part in parts]
        buffers = BufferBackup(job.forward)
        job.forward.zero_grad()
        try:
            yield
        finally:
            job.forward.zero_grad()
            buffers.restore()
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(restored(state))


def _is_finite(tensor: Tensor) -> bool:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return not values.is_floating_point() or bool(values.isfinite().all())


def _first_bad(value: Any) -> tuple[str, Tensor] | None:
    return next(((path, tensor) for path, tensor in named_tensors(value) if not _is_finite(tensor)), None)


def _bad_rows(tensor: Tensor, length: int) -> list[int]:
    if not tensor.ndim or tensor.shape[0] != length or tensor.is_sparse:
        return []
    rows: list[int] = (~tensor.isfinite()).reshape(length, -1).any(1).nonzero().flatten().tolist()
    return rows


def _in_input(batch: Any, length: int) -> Finding | None:
    if (bad := _first_bad(batch)) is None:
        return None
    return Finding("input", f"batch{bad[0]}", f"the input, batch{bad[0]}", _bad_rows(bad[1], length))


def _in_weights(model: nn.Module) -> Finding | None:
    name = next((name for name, weights in model.named_parameters() if not _is_finite(weights)), None)
    return None if name is None else Finding("weights", name, f"the weights {name}, from an earlier update")


@contextlib.contextmanager
def _watching_modules(model: nn.Module, report: Callable[[Finding], None], length: int) -> Iterator[None]:
    """A module that gets a bad value from its parent's own code is not to blame; the parent is."""
    names = {
        module: name
        for name, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)
    }

    def look(module: nn.Module, inputs: Any, output: Any) -> None:
        if (bad := _first_bad(output)) is not None and (_first_bad(inputs) is None or module is model):
            name, kind = names[module], type(module).__name__
            words = f"the output of {name} ({kind})" if name else f"the model's own forward ({kind})"
            report(Finding("module", name, words, _bad_rows(bad[1], length)))

    with contextlib.ExitStack() as stack:
        for module in names:
            stack.enter_context(module.register_forward_hook(look))
        yield


def _in_backward(trained: nn.Module, model: nn.Module, loss: Tensor) -> Finding | None:
    names = {id(parameter): name for root in (trained, model) for name, parameter in root.named_parameters()}
    parameters: list[str] = []
    operations: list[str] = []

    def watch(node: Any) -> Any:
        def look(produced: Any, received: Any) -> None:
            if _first_bad(produced) is not None and _first_bad(received) is None:
                operations.append(node.name())

        return node.register_hook(look)

    def check(parameter: Tensor) -> None:
        if parameter.grad is not None and not _is_finite(parameter.grad):
            parameters.append(names[id(parameter)])

    with contextlib.ExitStack() as stack:
        for node in _graph(loss):
            stack.enter_context(watch(node))
        for parameter in trained.parameters():
            if parameter.requires_grad:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(check))
        loss.backward()
    if not parameters:
        return None
    source = f", from {operations[0]}" if operations else ""
    return Finding("gradient", parameters[0], f"the gradient of {parameters[0]}{source}")


def _graph(loss: Tensor) -> set[Any]:
    nodes: set[Any] = set()
    ahead: list[Any] = [loss.grad_fn]
    while ahead:
        if (node := ahead.pop()) is not None and node not in nodes:
            nodes.add(node)
            ahead += [following for following, _ in node.next_functions]
    return nodes


def _take_rows(batch: Any, rows: list[int], length: int) -> Any:
    def take(tensor: Any) -> Any:
        has_rows = isinstance(tensor, Tensor) and tensor.ndim and tensor.shape[0] == length
        return tensor[rows] if has_rows else tensor

    return map_tensors(batch, take)
