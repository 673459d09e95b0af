"""Runs a bad batch again, with probes, to find where a non-finite value appears and for which samples."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tui_trainer.engine.checkpoints.snapshot import restored, snapshot
from tui_trainer.engine.compute.buffers import BufferBackup
from tui_trainer.engine.data.feed import Draw
from tui_trainer.engine.health.probing import (
    Finding,
    bad_rows,
    first_bad,
    in_backward,
    in_weights,
    is_finite,
    watching_modules,
)
from tui_trainer.engine.step import Step
from tui_trainer.engine.task import Task
from tui_trainer.nested import batch_length, map_tensors, named_tensors

TRIES = 48  # passes over parts of a batch, to find the samples


class Diagnoser:
    """Leaves the batch, the model, the loss and the step function as it found them."""

    def __init__(self, task: Task, step: Step, index: int, rank: int, tries: int = TRIES) -> None:
        """`index` is the batch's place in its step. `tries` bounds the search for the samples."""
        self._task, self._step, self._index, self._rank, self._tries = task, step, index, rank, tries

    def examine(self, batch: Any) -> Finding | None:
        """None if this batch is sound."""
        batch = self._task.env.hardware.place_batch(batch)
        if (finding := self._trace(batch)) is None:
            return None
        length = batch_length(batch) or 0
        if (broken := in_weights(self._task.model)) is not None:
            return broken
        finding = self._in_input(batch, length) or finding
        if not 0 < len(finding.rows) < length:
            with contextlib.suppress(Exception):  # not every batch can be cut into rows
                finding.rows = self._search(batch, list(range(length)), length) or finding.rows
        return finding

    def _in_input(self, batch: Any, length: int) -> Finding | None:
        """A mask of -inf, or NaN for a missing label, is not to blame if the batch fails without it too."""
        bad = [(path, tensor) for path, tensor in named_tensors(batch) if not is_finite(tensor)]
        if not bad or self._trace(_mended(batch, [tensor for _, tensor in bad])) is not None:
            return None
        culprits = (
            (path, tensor)
            for path, tensor in bad
            if len(bad) == 1
            or self._trace(_mended(batch, [other for _, other in bad if other is not tensor]))
        )
        path, tensor = next(culprits, bad[0])
        return Finding("input", f"batch{path}", f"the input, batch{path}", bad_rows(tensor, length))

    def _trace(self, batch: Any) -> Finding | None:
        task = self._task
        batch = map_tensors(batch, _copied)  # the user's code may change it in place
        outputs: list[Finding] = []
        with self._undone(), watching_modules(task.model, outputs.append, batch_length(batch) or 0):
            uncompiled = functools.partial(task.forward.forward, model=task.model)
            _, _, result = self._step.forward(Draw(batch, None), self._index, self._rank, uncompiled)
            if not is_finite(result.loss):
                # A mask of -inf inside the model is no fault if the model's output is finite.
                sound_output = result.output is not None and first_bad(result.output) is None
                if outputs and not sound_output:
                    return outputs[0]
                terms = [
                    name for name, value in result.scalars.items() if not is_finite(torch.as_tensor(value))
                ]
                words = f"the loss term {terms[0]}" if terms else "the loss"
                return Finding("loss", terms[0] if terms else "loss", f"{words}, from a finite output")
            return in_backward(task.forward, task.model, result.loss)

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
        task = self._task
        parts = [part for part in (task.loss, task.step_function) if hasattr(part, "state_dict")]
        states = [snapshot(part.state_dict()) for part in parts]
        buffers = BufferBackup(task.forward)
        # Plain attributes too: a counter of calls, a hidden state, a generator of its own.
        owners = [*task.forward.modules(), task.loss, task.step_function]
        attributes = [
            (own, dict(own)) for own in (getattr(owner, "__dict__", None) for owner in owners) if own
        ]
        values = [value for _, before in attributes for value in before.values()]
        generators = [(value, value.get_state()) for value in values if isinstance(value, torch.Generator)]
        task.forward.zero_grad()
        try:
            yield
        finally:
            task.forward.zero_grad()
            buffers.restore()
            for own, before in attributes:
                own.update(before)
            for generator, generator_state in generators:
                generator.set_state(generator_state)
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(restored(state))


def _copied(tensor: Any) -> Any:
    return (
        tensor.detach().clone().requires_grad_(tensor.requires_grad)
        if isinstance(tensor, Tensor)
        else copy.copy(tensor)
    )


def _mended(batch: Any, bad: list[Tensor]) -> Any:
    def mend(tensor: Any) -> Any:
        return tensor.nan_to_num(1.0, 1.0, 1.0) if any(tensor is other for other in bad) else tensor

    return map_tensors(batch, mend)


def _take_rows(batch: Any, rows: list[int], length: int) -> Any:
    def take(tensor: Any) -> Any:
        has_rows = isinstance(tensor, Tensor) and tensor.ndim and tensor.shape[0] == length
        return tensor[rows] if has_rows else tensor

    return map_tensors(batch, take)
