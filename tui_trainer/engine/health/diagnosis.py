"""Runs a bad batch again, with probes, to find where a non-finite value appears and for which samples."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tui_trainer.engine.checkpoints.snapshot import device_paths, load_into, snapshot
from tui_trainer.engine.compute.modes import BufferBackup
from tui_trainer.engine.data.feed import Draw
from tui_trainer.engine.forward import Pass
from tui_trainer.engine.optim.gradients import gradients_of, total_norm
from tui_trainer.engine.optim.learner import Learner, named
from tui_trainer.engine.step import Step
from tui_trainer.engine.task import Task
from tui_trainer.nested import batch_length, copied, map_tensors, named_tensors
from tui_trainer.run import text

TRIES = 48  # passes over parts of a batch, to find the samples
Place = Literal["input", "weights", "module", "loss", "gradient", "unknown"]


@dataclass
class Finding:
    place: Place
    name: str
    words: str
    rows: list[int] = field(default_factory=list)  # of the batch

    def among(self, samples: list[int]) -> list[int]:
        """`samples` has the data set's index for each row of the batch, where that is known."""
        return sorted(samples[row] for row in self.rows if row < len(samples))

    def explain(self, samples: list[int]) -> str:
        words = f"a non-finite value first appears in {self.words}"
        numbers, noun = (self.among(samples), "sample") if samples else (self.rows, "batch row")
        if len(numbers) == len(samples) > 1:
            return f"{words}, for every sample of the batch"
        plural = "s" if len(numbers) > 1 else ""
        return f"{words}, for {noun}{plural} {text.some_of(numbers)}" if numbers else words


class Diagnoser:
    """Leaves the batch, the model, the loss and the step function as it found them."""

    def __init__(self, task: Task, step: Step, place: Pass, tries: int = TRIES) -> None:
        """`tries` bounds the search for the samples."""
        self._task, self._step, self._place, self._tries = task, step, place, tries
        (self._learner,) = named(step.learners, place.turn)
        earlier = takewhile(lambda one: one is not self._learner, step.due())  # they fill `context.shared`
        self._turns = [*(one.turn for one in earlier), place.turn]

    def examine(self, batch: Any) -> Finding | None:
        """None if this batch is sound."""
        batch = self._task.env.hardware.place_batch(batch)
        if (finding := self._trace(batch)) is None:
            return None
        length = batch_length(batch) or 0
        for name, weights in self._task.model.named_parameters():
            if not _is_finite(weights):
                return Finding("weights", name, f"the weights {name}, from an earlier update")
        finding = self._in_input(batch, length) or finding
        if not 0 < len(finding.rows) < length:
            with contextlib.suppress(Exception):  # not every batch can be cut into rows, or in time
                finding.rows = self._search(batch, list(range(length)), length) or finding.rows
        return finding

    def examine_in_one_pass(self, batch: Any) -> Finding | None:
        """For a sharded model, which all ranks must run equally often: forward only, and with no search."""
        batch = self._task.env.hardware.place_batch(batch)
        if (finding := self._trace(batch)) is not None:
            for path, tensor in _non_finite(batch).items():
                if tensor.isnan().any():  # and not just a mask of -inf
                    rows = _bad_rows(tensor, batch_length(batch) or 0)
                    return Finding("input", f"batch{path}", f"the input, batch{path}", rows)
        return finding

    def _in_input(self, batch: Any, length: int) -> Finding | None:
        """A mask of -inf, or NaN for a missing label, is not to blame if the batch fails without it too."""
        bad = _non_finite(batch)

        def fails_with(culprit: Tensor | None) -> bool:
            mended = {id(one): one.nan_to_num(1.0, 1.0, 1.0) for one in bad.values() if one is not culprit}
            return self._trace(map_tensors(batch, lambda one: mended.get(id(one), one))) is not None

        if not bad or fails_with(None):
            return None
        path = next((path for path in bad if len(bad) == 1 or fails_with(bad[path])), next(iter(bad)))
        return Finding("input", f"batch{path}", f"the input, batch{path}", _bad_rows(bad[path], length))

    def _trace(self, batch: Any) -> Finding | None:
        task = self._task
        batch = copied(batch)
        outputs: list[Finding] = []
        with self._undone(), _watching_modules(task.model, outputs.append, batch_length(batch) or 0):
            uncompiled = functools.partial(task.forward.forward, model=task.model)
            shared: dict[str, Any] = {}
            with task.wrapper.gathered(), torch.set_grad_enabled(not task.wrapper.is_sharded):
                for turn in self._turns:
                    _, _, result = self._step.forward(
                        Draw(batch), self._place._replace(turn=turn), shared, uncompiled
                    )
            if _is_finite(result.loss) and task.wrapper.is_sharded:
                return None
            if _is_finite(result.loss):
                return _in_backward(task.forward, task.model, result.loss, self._learner)
            # A mask of -inf inside the model is no fault if the model's output is finite.
            if outputs and (result.output is None or _non_finite(result.output)):
                return outputs[0]
            for name, value in result.scalars.items():
                if not _is_finite(torch.as_tensor(value)):
                    return Finding("loss", name, f"the loss term {name}, from a finite output")
            return Finding("loss", "loss", "the loss, from a finite output")

    def _search(self, batch: Any, rows: list[int], length: int) -> list[int]:
        """Halves the rows, and halves again what still fails."""
        if len(rows) <= 1:
            return rows
        found = []
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            self._tries -= 1
            if self._tries < 0:
                raise TimeoutError
            # BatchNorm refuses a single sample, but takes it twice.
            if self._trace(_take_rows(batch, half * 2 if len(half) == 1 else half, length)):
                found += self._search(batch, half, length)
        return found

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        task = self._task
        with contextlib.ExitStack() as undo:
            for part in task.callables.values():
                if hasattr(part, "state_dict"):
                    state, device = part.state_dict(), task.env.hardware.device
                    undo.callback(load_into, part, snapshot(state), device, device_paths(state))
            # Plain attributes too: a counter of calls, a hidden state, a generator of its own.
            for owner in (*task.forward.modules(), *task.callables.values()):
                attributes = getattr(owner, "__dict__", {})
                undo.callback(attributes.update, dict(attributes))
                for value in attributes.values():
                    if isinstance(value, torch.Generator):
                        undo.callback(value.set_state, value.get_state())
            undo.callback(BufferBackup(task.forward).restore)
            undo.callback(task.forward.zero_grad)
            task.forward.zero_grad()
            yield


def _take_rows(batch: Any, rows: list[int], length: int) -> Any:
    def take(tensor: Any) -> Any:
        has_rows = isinstance(tensor, Tensor) and tensor.ndim and tensor.shape[0] == length
        return tensor[rows] if has_rows else tensor

    return map_tensors(batch, take)


def _is_finite(tensor: Tensor) -> bool:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return not values.is_floating_point() or bool(values.isfinite().all())


def _non_finite(value: Any) -> dict[str, Tensor]:
    return {path: tensor for path, tensor in named_tensors(value) if not _is_finite(tensor)}


def _severity(value: Any) -> int:
    """0 if all is finite, 1 with an infinity, which may be a mask, and 2 with a NaN."""
    return max((1 + bool(tensor.isnan().any()) for tensor in _non_finite(value).values()), default=0)


def _bad_rows(tensor: Tensor, length: int) -> list[int]:
    if not tensor.ndim or tensor.shape[0] != length or tensor.is_sparse:
        return []
    rows: list[int] = (~tensor.isfinite()).reshape(length, -1).any(1).nonzero().flatten().tolist()
    return rows


@contextlib.contextmanager
def _watching_modules(model: nn.Module, report: Callable[[Finding], None], length: int) -> Iterator[None]:
    """A module that gets a bad value from its parent's own code is not to blame; the parent is."""
    given: dict[nn.Module, int] = {}

    def look_before(module: nn.Module, *inputs: Any) -> None:
        given[module] = _severity(inputs)  # afterwards, a layer that works in place has changed them

    def look(name: str, module: nn.Module, _: Any, output: Any) -> None:
        if _severity(output) > (0 if module is model else given[module]):
            kind, first = type(module).__name__, next(iter(_non_finite(output).values()))
            words = f"the output of {name} ({kind})" if name else f"the model's own forward ({kind})"
            report(Finding("module", name, words, _bad_rows(first, length)))

    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(look_before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(functools.partial(look, name)))
        yield


def _in_backward(trained: nn.Module, model: nn.Module, loss: Tensor, learner: Learner) -> Finding | None:
    names = {parameter: name for root in (trained, model) for name, parameter in root.named_parameters()}
    parameters: list[str] = []
    operations: list[str] = []

    def look(node: Any, produced: Any, received: Any) -> None:
        if _non_finite(produced) and not _non_finite(received):
            operations.append(node.name())

    def check(parameter: Any) -> None:
        if parameter.grad is not None and not _is_finite(parameter.grad):
            parameters.append(names[parameter])

    with contextlib.ExitStack() as stack:
        for node in _graph(loss):
            stack.enter_context(node.register_hook(functools.partial(look, node)))
        for parameter in trained.parameters():
            if parameter.requires_grad:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(check))
        learner.backward(loss)
    if not parameters:
        return _too_large(names, loss.device)
    source = f", from {operations[0]}" if operations else ""
    return Finding("gradient", parameters[0], f"the gradient of {parameters[0]}{source}")


def _too_large(names: dict[nn.Parameter, str], device: torch.device) -> Finding | None:
    """A diverging run mostly gets here first: each element is finite, but the sum of their squares is not."""
    gradients = {name: one for parameter, name in names.items() for one in gradients_of([parameter])}
    if _is_finite(total_norm(list(gradients.values()), device)):
        return None
    size, name = max((float(one.abs().max()), name) for name, one in gradients.items() if one.numel())
    return Finding("gradient", name, f"the gradient's norm, as the gradient of {name} reaches {size:.1e}")


def _graph(loss: Tensor) -> set[Any]:
    nodes: set[Any] = set()
    ahead: list[Any] = [loss.grad_fn]
    while ahead:
        if (node := ahead.pop()) is not None and node not in nodes:
            nodes.add(node)
            ahead += [following for following, _ in node.next_functions]
    return nodes
