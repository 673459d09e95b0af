"""Probes on one forward and backward pass, which tell where a non-finite value first appears."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from tui_trainer.engine.optim.gradients import gradients_of, total_norm
from tui_trainer.nested import named_tensors
from tui_trainer.run import text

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
        return (
            f"{words}, for {noun}{'s' if numbers[1:] else ''} {text.some_of(numbers)}" if numbers else words
        )


def is_finite(tensor: Tensor) -> bool:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return not values.is_floating_point() or bool(values.isfinite().all())


def first_bad(value: Any) -> tuple[str, Tensor] | None:
    return next(((path, tensor) for path, tensor in named_tensors(value) if not is_finite(tensor)), None)


def _severity(value: Any) -> int:
    """0 if all is finite, 1 with an infinity, which may be a mask, and 2 with a NaN."""
    bad = [tensor for _, tensor in named_tensors(value) if not is_finite(tensor)]
    return max((1 + bool(tensor.isnan().any()) for tensor in bad), default=0)


def bad_rows(tensor: Tensor, length: int) -> list[int]:
    if not tensor.ndim or tensor.shape[0] != length or tensor.is_sparse:
        return []
    rows: list[int] = (~tensor.isfinite()).reshape(length, -1).any(1).nonzero().flatten().tolist()
    return rows


def in_weights(model: nn.Module) -> Finding | None:
    name = next((name for name, weights in model.named_parameters() if not is_finite(weights)), None)
    return None if name is None else Finding("weights", name, f"the weights {name}, from an earlier update")


@contextlib.contextmanager
def watching_modules(model: nn.Module, report: Callable[[Finding], None], length: int) -> Iterator[None]:
    """A module that gets a bad value from its parent's own code is not to blame; the parent is."""
    names = {
        module: name
        for name, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)
    }

    given: dict[nn.Module, int] = {}

    def look_before(module: nn.Module, *inputs: Any) -> None:
        given[module] = _severity(inputs)  # afterwards, a layer that works in place has changed them

    def look(module: nn.Module, _: Any, output: Any) -> None:
        if (bad := first_bad(output)) is not None and (module is model or _severity(output) > given[module]):
            name, kind = names[module], type(module).__name__
            words = f"the output of {name} ({kind})" if name else f"the model's own forward ({kind})"
            report(Finding("module", name, words, bad_rows(bad[1], length)))

    with contextlib.ExitStack() as stack:
        for module in names:
            stack.enter_context(module.register_forward_pre_hook(look_before, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(look))
        yield


def in_backward(trained: nn.Module, model: nn.Module, loss: Tensor) -> Finding | None:
    names = {id(parameter): name for root in (trained, model) for name, parameter in root.named_parameters()}
    parameters: list[str] = []
    operations: list[str] = []

    def watch(node: Any) -> Any:
        def look(produced: Any, received: Any) -> None:
            if first_bad(produced) is not None and first_bad(received) is None:
                operations.append(node.name())

        return node.register_hook(look)

    def check(parameter: Tensor) -> None:
        if parameter.grad is not None and not is_finite(parameter.grad):
            parameters.append(names[id(parameter)])

    with contextlib.ExitStack() as stack:
        for node in _graph(loss):
            stack.enter_context(watch(node))
        for parameter in trained.parameters():
            if parameter.requires_grad:
                stack.enter_context(parameter.register_post_accumulate_grad_hook(check))
        loss.backward()
    if not parameters:
        return _too_large(trained, names)
    source = f", from {operations[0]}" if operations else ""
    return Finding("gradient", parameters[0], f"the gradient of {parameters[0]}{source}")


def _too_large(trained: nn.Module, names: dict[int, str]) -> Finding | None:
    """A diverging run mostly gets here first: each element is finite, but the sum of their squares is not."""
    gradients = {
        names[id(parameter)]: gradient
        for parameter in trained.parameters()
        for gradient in gradients_of([parameter])
        if gradient.numel()
    }
    found = list(gradients.values())
    if not found or is_finite(total_norm(found, found[0].device)):
        return None
    size, name = max((float(gradient.abs().max()), name) for name, gradient in gradients.items())
    return Finding("gradient", name, f"the gradient's norm, as the gradient of {name} reaches {size:.1e}")


def _graph(loss: Tensor) -> set[Any]:
    nodes: set[Any] = set()
    ahead: list[Any] = [loss.grad_fn]
    while ahead:
        if (node := ahead.pop()) is not None and node not in nodes:
            nodes.add(node)
            ahead += [following for following, _ in node.next_functions]
    return nodes
