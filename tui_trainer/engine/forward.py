"""One batch through the model and the loss, the same in training, evaluation and diagnosis."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tui_trainer.engine.compute.hardware import Hardware
from tui_trainer.engine.data.feed import Draw, Size, size_of
from tui_trainer.errors import Refusal
from tui_trainer.losses import NO_LABEL, RESERVED_KEYS, TARGET_KEYS, AdaptedLoss, ModelCall
from tui_trainer.nested import map_tensors

BY_TURN = "_by_turn_"  # under this key, an evaluation gets what each turn's step function returned


class Again(Exception):
    """The passes so far do not count. What they failed on has been changed, and they are to be run again."""


class Pass(NamedTuple):
    """A forward pass's place in its step."""

    index: int  # type: ignore[assignment]  # of the batch
    piece: int
    rank: int
    turn: str | None

    @property
    def seed(self) -> tuple[object, ...]:
        return self if self.piece or self.turn else (self.index, self.rank)


@dataclass(slots=True)
class Context:
    """What a step function, a loss or a callback may know about the batch at hand."""

    step: int  # the one under way, from 1
    epoch: int  # likewise
    training: bool
    split: str  # `train`, `val`, `val/NAME`, `test`, ...
    batch_index: int  # within the epoch, or within the set being evaluated
    device: torch.device
    run_dir: Path
    loss: Any  # the configured one
    module: nn.Module  # the model, neither compiled nor wrapped
    turn: str | None = None
    shared: dict[str, Any] = field(default_factory=dict)  # lasts for one batch, through all turns


@dataclass(slots=True)
class BatchResult:
    """What one batch gave."""

    loss: Any  # a mean over `count`; None if an evaluation gave none
    count: Any  # samples or tokens: a number or a tensor
    samples: int
    output: Any
    target: Any
    scalars: dict[str, Any]
    turns: Sequence["BatchResult"] = ()  # in an evaluation: each one's scalars, over its own count


StepFunction = Callable[[Any, Any, Context], Any]


class Forward(nn.Module):
    """Holds all that has parameters, so that DDP sees one call a batch whatever the step function does."""

    def __init__(
        self,
        model: nn.Module,
        step: StepFunction,
        others: Iterable[Any],
        hardware: Hardware,
        warn: Callable[[str], None],
    ) -> None:
        """`others` may have parameters too: the step functions and the loss."""
        super().__init__()
        self._warn: Callable[[str], None] | None = warn  # until it has done so once
        self.parts = nn.ModuleList(part for part in (model, *others) if isinstance(part, nn.Module))
        usual: Callable[[Any, Context], Any] = partial(step, model)
        self._calls = (usual, step, hardware)  # in a tuple, so as not to register the modules twice

    @property
    def step(self) -> StepFunction:
        return self._calls[1]

    def use_compiled(self, call: Callable[[Any, Context], Any]) -> None:
        self._calls = (call, *self._calls[1:])

    def forward(self, batch: Any, context: Context, model: Any = None) -> dict[str, Any]:
        """A `model` that is given runs uncompiled."""
        usual, step, hardware = self._calls
        with hardware.autocast(), hardware.default_device():
            returned = usual(batch, context) if model is None else step(model, batch, context)
        return as_dict(returned)

    def read(self, returned: dict[str, Any], draw: Draw, context: Context) -> BatchResult:
        """As `read_result`, for a batch from a feed."""
        if draw.size and not draw.size.is_clear and "count" not in returned and self._warn:
            self._warn(
                f"it is unclear how many samples a batch of {context.split} holds, and this one counts as "
                f"{draw.size.samples}. Means and accumulated gradients are weighted by that: to say what the "
                "loss is a mean over, return `count` from the step function or the loss."
            )
            self._warn = None
        return read_result(returned, draw.batch, context, draw.size)


def as_dict(returned: Any) -> dict[str, Any]:
    return dict(returned) if isinstance(returned, Mapping) else {"loss": returned}


def read_result(
    returned: dict[str, Any], batch: Any, context: Context, size: Size | None = None
) -> BatchResult:
    if BY_TURN in returned:
        turns = returned[BY_TURN].items()
        return _of_turns({turn: detached(read_result(one, batch, context, size)) for turn, one in turns})
    loss = returned.get("loss")
    if context.training and not isinstance(loss, Tensor):
        raise Refusal(f"the step function must return a tensor, or a dict with one as `loss`, not {loss!r}")
    if loss is not None and (not isinstance(loss, Tensor) or loss.ndim):
        loss = torch.as_tensor(one_number("loss", loss))
    samples = (size or size_of(batch)).samples
    scalars = {key: one_number(key, value) for key, value in returned.items() if key not in RESERVED_KEYS}
    count = returned.get("count", samples)
    return BatchResult(loss, count, samples, returned.get("output"), returned.get("target"), scalars)


def _of_turns(results: Mapping[str, BatchResult]) -> BatchResult:
    """The sum of the losses, with the output of the first turn that has one."""
    losses, turns = [result.loss for result in results.values() if result.loss is not None], []
    for turn, result in results.items():
        means = ({} if result.loss is None else {"loss": result.loss}) | result.scalars
        scalars = {f"{turn}/{name}": mean for name, mean in means.items()}
        turns.append(BatchResult(None, result.count, 0, None, None, scalars))
    scored = min(results.values(), key=lambda result: result.output is None)
    return replace(scored, loss=sum(losses) if losses else None, scalars={}, turns=turns)


def detached(result: BatchResult) -> BatchResult:
    """For metrics and callbacks, which must not keep the graph alive."""
    output = map_tensors(result.output, _detach)
    loss = None if result.loss is None else result.loss.detach()
    return BatchResult(
        loss, result.count, result.samples, output, result.target, result.scalars, result.turns
    )


def _detach(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def one_number(key: str, value: Any) -> Any:
    """A float, or a tensor without dimensions that stays on its device."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise Refusal(
                f"`{key}` must be one number, the batch's mean, but has the shape {list(value.shape)}"
            )
        return value.reshape(()) if key == "loss" else value.detach().reshape(())
    try:
        return float(value)
    except (TypeError, ValueError):
        raise Refusal(f"`{key}` must be a number, not {type(value).__name__}") from None


class DefaultStep:
    """`loss(model(x), y)`, or the loss that the model returns itself."""

    def __init__(self, module: nn.Module, loss: AdaptedLoss | None, model_input: str) -> None:
        self._loss, self._call = loss, ModelCall(module, model_input)

    def __call__(self, model: Any, batch: Any, context: Context, scored: Any = None) -> Any:
        """`scored` stands in for that method, once it is compiled."""
        target, keys = batch, []
        if isinstance(batch, list | tuple):
            target = batch[1] if len(batch) > 1 else batch[0]
        elif isinstance(batch, Mapping):
            keys = target_keys(batch)
            target = batch[keys[0]] if keys else None
        if self._loss is None:
            return _with_own_loss(self._call(model, batch), target, context.module)
        return self._call(partial(scored or self.scored, model, target, batch, context), batch, hidden=keys)

    def scored(
        self, model: Any, target: Any, batch: Any, context: Context, /, *inputs: Any, **named: Any
    ) -> Any:
        assert self._loss is not None
        scores = scores_of(model(*inputs, **named))
        return {"output": scores, "target": target} | self._loss(scores, target, batch, context)


def target_keys(batch: Any) -> list[str]:
    """The key that holds a dict's target, if it has one."""
    return [key for key in TARGET_KEYS if key in batch][:1] if isinstance(batch, Mapping) else []


def scores_of(output: Any) -> Any:
    """Hugging Face models wrap their scores in an object."""
    is_plain = isinstance(output, Tensor) or hasattr(output, "_fields")
    return output if is_plain or getattr(output, "logits", None) is None else output.logits


def _with_own_loss(output: Any, labels: Any, module: nn.Module) -> dict[str, Any]:
    """The model gave the loss alone, as the first of a tuple, or under the name `loss`."""
    loss: Any
    scores: Any
    if isinstance(output, Tensor):
        loss, scores = output, None
    elif type(output) in (tuple, list):
        loss, scores = [*output, None, None][:2]
    else:
        loss, scores = _field(output, "loss"), _field(output, "logits")
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        hint = "; a Hugging Face model needs `labels` in the batch" if hasattr(output, "logits") else ""
        raise Refusal(f"the config has neither `loss` nor `step`, and the model did not return a loss{hint}")
    result = {"loss": loss, "output": scores, "target": labels}
    if _scores_tokens(scores, labels):
        if _predicts_next_token(module, output):
            scores, labels = scores[:, :-1], labels[:, 1:]
        count = (labels != NO_LABEL).count_nonzero()
        # With nothing to count the model gives 0/0, which would pass for a diverging run.
        result = {"loss": loss.masked_fill(count == 0, 0), "output": scores, "target": labels, "count": count}
    if isinstance(output, Mapping):
        result |= {key: output[key] for key in RESERVED_KEYS - {"loss"} if key in output}
    return result


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _scores_tokens(scores: Any, labels: Any) -> bool:
    """Such a model averages its loss over the tokens that have a label."""
    if not (isinstance(scores, Tensor) and isinstance(labels, Tensor)):
        return False
    return scores.ndim == 3 and scores.shape[:2] == labels.shape and not labels.is_floating_point()


def _predicts_next_token(module: nn.Module, output: Any) -> bool:
    """By Hugging Face's names. That of the output also shows through a wrapper, such as LoRA's."""
    names = (kind.__name__ for kind in (type(output), *type(module).__mro__))
    return any("CausalLM" in name or name.endswith("LMHeadModel") for name in names)
