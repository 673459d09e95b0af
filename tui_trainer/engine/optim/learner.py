"""One optimizer with all that belongs to it: parameters, rate, clipping and fp16's loss scale."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from tui_trainer.config import Config
from tui_trainer.engine.optim.fused_adam import step_directly
from tui_trainer.engine.optim.gradients import LossScale, backward, gradients_of, total_norm
from tui_trainer.engine.optim.groups import Groups
from tui_trainer.engine.optim.optimizers import load_optimizer, needs_closure, parts_of
from tui_trainer.engine.optim.rate import LearningRate
from tui_trainer.engine.optim.schedule import Length
from tui_trainer.errors import Refusal
from tui_trainer.run.events import SkipCause


class Learner:
    def __init__(
        self, groups: Groups, rate: LearningRate, scale: LossScale, turn: str | None = None, every: int = 1
    ) -> None:
        self.groups, self.rate, self.scale, self.turn, self.every = groups, rate, scale, turn, every
        self.suffix = "" if turn is None else f" of {turn}"  # for messages, as in "the rate of d"
        self.optimizer = groups.optimizer
        self._clip_norm: float | None = None
        self._clip_value: float | None = None
        self._max_grad_norm: float | None = None
        self._needs_closure = needs_closure(self.optimizer)
        # A schedule-free optimizer trains at one point, and is scored and saved at another.
        self._with_modes: list[Any] = [
            part for part in parts_of(self.optimizer) if hasattr(part, "train") and hasattr(part, "eval")
        ]
        self._at_training_point = False

    def configure(self, config: Config, length: Length) -> None:
        self.rate.configure(config, length)
        self.groups.set_weight_decay(config.settings.for_turn(self.turn, "optimizer")[1])
        _, self._clip_norm = config.settings.for_turn(self.turn, "train.clip_norm")
        self._clip_value = config.settings.train.clip_value
        self._max_grad_norm = config.settings.nan.max_grad_norm

    def begin_step(self, step: int) -> None:
        self.rate.notice()
        if added := self.groups.follow_releases():
            self.rate.join(added)
        self.rate.apply(step)
        for optimizer in self._with_modes:
            optimizer.train()
            self._at_training_point = True

    def zero_grad(self) -> None:
        for parameter in self.groups.parameters:
            parameter.grad = None

    def backward(self, loss: Tensor) -> None:
        """A turn's reaches its own parameters alone, and leaves the rest of the graph for later turns."""
        if self.turn is None:
            backward(loss)
        elif loss.requires_grad and (own := [one for one in self.groups.parameters if one.requires_grad]):
            loss.backward(inputs=own)

    def take_gradients(self) -> dict[Tensor, Tensor]:
        taken = {one: one.grad for one in self.groups.parameters if one.grad is not None}
        if not taken:
            self.groups.warn_of_no_gradient(str(self.turn))
        self.zero_grad()
        return taken

    def gradients(self) -> list[Tensor]:
        return gradients_of(self.groups.parameters)

    def scale_gradients(self, factor: float) -> None:
        if gradients := self.gradients():
            torch._foreach_mul_(gradients, factor)

    def judge(self, loss: float, grad_norm: float) -> SkipCause | None:
        """Why there must be no update from these."""
        if not math.isfinite(loss):
            return "loss"
        if not math.isfinite(grad_norm):
            return "overflow" if self.scale.back_off() else "gradient"
        self.scale.held()
        return "norm" if self._max_grad_norm is not None and grad_norm > self._max_grad_norm else None

    def update(self, gradients: list[Tensor], norm: Tensor, loss: float, again: Callable[[], float]) -> None:
        """Clips and steps. `again` repeats forward and backward, and returns the loss."""
        self._clip(gradients, norm)
        if self._needs_closure:
            self.optimizer.step(self._closure(loss, again))
        elif not step_directly(self.optimizer):
            self.optimizer.step()
        if self.turn is not None:  # after a fused kernel, a later turn's stale graph would pass unnoticed
            torch.autograd.graph.increment_version(self.groups.parameters)

    def _clip(self, gradients: list[Tensor], norm: Tensor | None = None) -> None:
        """By norm first and then by value, with the arithmetic of `torch.nn.utils`."""
        if self._clip_norm is not None and gradients:
            norm = total_norm(gradients, gradients[0].device) if norm is None else norm
            torch._foreach_mul_(gradients, torch.clamp(self._clip_norm / (norm + 1e-6), max=1.0))
        if self._clip_value is not None and gradients:
            torch._foreach_clamp_min_(gradients, -self._clip_value)
            torch._foreach_clamp_max_(gradients, self._clip_value)

    def _closure(self, loss: float, again: Callable[[], float]) -> Any:
        """For LBFGS and the like. A first call at the weights that the step began with is already done."""
        known = [self._copy()]

        def closure() -> Tensor:
            if known and self._equals(known.pop()):
                return torch.tensor(loss, dtype=torch.float64)
            with torch.enable_grad():
                value = again()
            self._clip(self.gradients())
            return torch.tensor(value, dtype=torch.float64)

        return closure

    def eval(self) -> None:
        """Moves the weights to the point that is scored, until the next step."""
        if self._at_training_point:
            self._at_training_point = False
            for optimizer in self._with_modes:
                optimizer.eval()

    @contextlib.contextmanager
    def at_eval_point(self) -> Iterator[None]:
        """The way back would round, and then a save or an evaluation would change the run. So we copy."""
        if not self._at_training_point:
            yield
            return
        before = self._copy()
        self.eval()
        has_moved = not self._equals(before)  # a callback of the user's may have switched already
        try:
            yield
        finally:
            self._at_training_point = True
            if has_moved:
                for optimizer in self._with_modes:
                    optimizer.train()
                self._put(before)

    def _copy(self) -> list[Tensor]:
        """On the host, since the device may have no room for it."""
        return [parameter.detach().to("cpu", copy=True) for parameter in self.groups.parameters]

    def _equals(self, weights: list[Tensor]) -> bool:
        return all(map(torch.equal, weights, (parameter.cpu() for parameter in self.groups.parameters)))

    @torch.no_grad()
    def _put(self, weights: list[Tensor]) -> None:
        for parameter, values in zip(self.groups.parameters, weights, strict=True):
            parameter.copy_(values)

    def state_dict(self) -> dict[str, Any]:
        """Its keys are parts of a checkpoint's state."""
        held = (parameter for group in self.optimizer.param_groups for parameter in group["params"])
        point = list(dict.fromkeys(held)) if self._at_training_point else None
        return self.rate.state_dict() | {
            "optimizer": self.optimizer.state_dict(),
            "groups": self.groups.state_dict(),
            "scale": self.scale.state_dict(),
            "training_point": point,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """After the model's, which is at the eval point."""
        self.groups.prepare_load(state.get("groups", {}), state["optimizer"])
        load_optimizer(self.optimizer, state["optimizer"])
        self.rate.load_state_dict(state)
        self.scale.load_state_dict(state["scale"])
        self._at_training_point = state.get("training_point") is not None
        if self._at_training_point:
            self._put(state["training_point"])


def named(learners: list[Learner], turn: str | None = None) -> list[Learner]:
    """That turn's learner, or else all. Raises `Refusal`."""
    if turn is None:
        return learners
    if not (found := [learner for learner in learners if learner.turn == turn]):
        turns = ", ".join(learner.turn for learner in learners if learner.turn)
        raise Refusal(
            f"there is no turn {turn}: " + (f"the turns are {turns}" if turns else "this run has none")
        )
    return found


@contextlib.contextmanager
def at_eval_point(learners: Iterable[Learner]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for learner in learners:
            stack.enter_context(learner.at_eval_point())
        yield
