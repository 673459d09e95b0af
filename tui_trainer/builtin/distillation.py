"""A student that learns from a frozen teacher as well as from the labels."""

import warnings
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tui_trainer.builtin.arguments import ByStep, built_loss, by_step, positive_number, require, whole_number
from tui_trainer.builtin.metrics import widened
from tui_trainer.losses import NO_LABEL, TARGET_KEYS, Loss, ModelCall, adapt_loss
from tui_trainer.nested import map_tensors


class Distillation(nn.Module):
    """Training minimises (1 - blend) x `loss` + blend x the soft loss. Evaluation has `loss` alone.

    The soft loss is temperature^2 x KL(teacher || student) over `class_dim`, or else `soft_loss` of the two
    outputs. The teacher runs on `device`, by default the student's, and is in no checkpoint.
    """

    def __init__(
        self,
        teacher: nn.Module,
        loss: Loss | None = None,
        blend: ByStep = 0.5,
        temperature: float = 2.0,
        class_dim: int = 1,
        soft_loss: Loss | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__()
        is_model = isinstance(teacher, nn.Module)
        require("teacher", teacher, is_model, "a model, as in {_target_: Pretrained, path: RUN}")
        self.loss = nn.CrossEntropyLoss() if loss is None else built_loss("loss", loss)
        self.soft_loss = None if soft_loss is None else built_loss("soft_loss", soft_loss)
        self._hard = adapt_loss(self.loss)
        self._soft = None if self.soft_loss is None else adapt_loss(self.soft_loss)
        self._blend_at = by_step("blend", blend, minimum=0, maximum=1)
        self._temperature = positive_number("temperature", temperature)
        self._class_dim = whole_number("class_dim", class_dim, minimum=None)
        self._teacher = _Teacher(teacher, device)

    def forward(self, output: Any, target: Any, batch: Any, context: Any) -> dict[str, Any]:
        result = self._hard(output, target, batch, context)
        if not context.training:
            return result
        student = result.get("output", output)
        if not isinstance(student, Tensor):
            raise ValueError(f"Distillation needs one tensor from the model, not {type(student).__name__}")
        taught = self._teacher.output_for(batch, student)
        if self._soft is None:
            soft = self._divergence(student, taught, target)
        else:
            soft = self._soft(student, taught.to(student.dtype), batch, context)["loss"]
        hard, blend = result["loss"], self._blend_at(context.step)
        loss = (1 - blend) * hard + blend * soft
        return result | {"loss": loss, "hard": hard, "soft": soft, "blend": blend}

    def get_extra_state(self) -> int:
        return self._teacher.checksum

    def set_extra_state(self, state: int) -> None:
        if state != self._teacher.checksum:
            warnings.warn(
                "the teacher's weights are not those that this run had: the resume is not exact", stacklevel=1
            )

    def _divergence(self, student: Tensor, teacher: Tensor, target: Any) -> Any:
        shape, dim, temperature = list(student.shape), self._class_dim, self._temperature
        if student.shape != teacher.shape:
            raise ValueError(f"the student gives the shape {shape}, the teacher {list(teacher.shape)}")
        if not -student.ndim <= dim < student.ndim or shape[dim] < 2:
            raise ValueError(f"the shape {shape} has no classes along {dim}: set class_dim or soft_loss")
        learnt = (widened(student) / temperature).log_softmax(dim)
        taught = (teacher.to(learnt.dtype) / temperature).softmax(dim)
        # A class that both have masked out would give 0 x inf.
        each = nn.functional.kl_div(learnt.masked_fill(taught == 0, 0), taught, reduction="none").sum(dim)
        is_padded = isinstance(target, Tensor) and target.ndim > 1 and target.shape == each.shape
        if is_padded and not target.is_floating_point():
            counted = target != getattr(self.loss, "ignore_index", NO_LABEL)
            return temperature**2 * ((each * counted).sum() / counted.count_nonzero().clamp(min=1))
        return temperature**2 * each.mean()


class _Teacher:
    """No module itself, which keeps the teacher out of the optimizer, the checkpoints and training mode."""

    def __init__(self, model: nn.Module, device: str | None) -> None:
        self._model = model.eval().requires_grad_(False)
        self.checksum = 0
        for tensor in model.state_dict().values():
            if isinstance(tensor, Tensor) and tensor.layout is torch.strided:
                raw = tensor.detach().cpu().flatten().contiguous().view(torch.uint8)
                self.checksum = zlib.crc32(raw.numpy().data, self.checksum)
        try:
            self._device = None if device is None else torch.zeros((), device=device).device
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"the teacher cannot run on {device!r}: {str(error).splitlines()[0]}") from None
        self._call = ModelCall(model)
        self._buffers: list[tuple[nn.Module, str, Tensor]] | None = None  # once it is on its device

    @torch.no_grad()
    def output_for(self, batch: Any, student: Tensor) -> Tensor:
        device = self._device or student.device
        if self._buffers is None:
            self._model.to(device, torch.float64 if student.dtype is torch.float64 else None)
            self._buffers = _changeable_buffers(self._model)
        if isinstance(batch, list | tuple):
            batch = batch[0] if isinstance(batch[0], Mapping) else batch[:1]
        output = self._call(self._model, map_tensors(batch, lambda each: each.to(device)), TARGET_KEYS)
        for layer, name, buffer in self._buffers:
            setattr(layer, name, buffer.clone())
        output = getattr(output, "logits", output)
        output = output[0] if isinstance(output, list | tuple) else output
        if not isinstance(output, Tensor):
            raise ValueError(f"the teacher must give a tensor, not {type(output).__name__}")
        return output.to(student.device)


def _changeable_buffers(model: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Some change in eval mode too, as an observer's range does. Normalisation's never do."""
    saved = model.state_dict().keys()
    return [
        (layer, name, buffer.clone())
        for path, layer in model.named_modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if f"{path}.{name}".lstrip(".") in saved and not hasattr(layer, "track_running_stats")
    ]
