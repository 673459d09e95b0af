"""What is being trained: the user's model, loss and step function."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tui_trainer.engine.compute.frozen import Frozen
from tui_trainer.engine.compute.modes import Modes, evaluating, modes_of, set_modes
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.forward import BatchResult, Context, Forward, read_result
from tui_trainer.engine.progress import Progress
from tui_trainer.engine.turns import Turns
from tui_trainer.run.events import ModelSummary, ModuleInfo
from tui_trainer.run.text import some_of


@dataclass(eq=False)
class Task:
    env: Environment
    model: nn.Module  # neither compiled nor wrapped
    loss: Any
    step_function: Any
    forward: Forward  # all three as one module
    progress: Progress
    turns: Turns | None = None
    averages_afterwards: bool = False  # the gradients over the ranks, and not during the backward pass

    def __post_init__(self) -> None:
        ranks = self.env.ranks
        self.wrapper = ranks.averaging(self.forward) if self.averages_afterwards else ranks.wrap(self.forward)
        self.frozen = Frozen(self.model)
        self._trainable: list[bool] | None = None
        self.in_no_turn: dict[str, Tensor] = {}  # frozen parameters, by name
        self._training_modes, self._has_warned = modes_of(self.model), False
        self.take_stock()

    def take_stock(self) -> None:
        """Again after the callbacks' `setup`, which may add, freeze or switch layers."""
        self.modes = Modes(self.forward)
        self._parameters = list(self.forward.parameters())
        self.frozen.follow()

    def shard(self) -> None:
        """If the launch does that. The parameters are other objects afterwards."""
        if self.wrapper.is_sharded:
            self._parameters, self.modes = [], Modes(nn.Module())  # or the whole ones would stay in memory
            self.wrapper.shard(self.model, self.env.seeder.reseed, self.env.reporter.say)
            self.take_stock()

    def keep_training_mode(self) -> None:
        """Notes the layers' modes, or goes back to those last noted if the whole model is in eval mode."""
        if self.model.training:
            self._training_modes = modes_of(self.model)
        elif (self.model, True) in self._training_modes:
            set_modes(self._training_modes)
            if not self._has_warned:
                self._has_warned = True
                self.env.warn(
                    "the model was left in eval mode, and is put back into training mode. "
                    "To train in eval mode, switch to it in each `epoch_start`"
                )

    def follow_freezing(self) -> None:
        """Before each step."""
        if (trainable := [parameter.requires_grad for parameter in self._parameters]) != self._trainable:
            self._trainable = trainable
            self.wrapper.reset()
            self.frozen.follow()
            self.env.reporter.emit(summarise(self.model))
            if idle := [name for name, parameter in self.in_no_turn.items() if parameter.requires_grad]:
                self.env.warn(f"{some_of(idle, 2)} will not train though released, as no turn matches that")

    def context(self, split: str, batch_index: int, module: nn.Module | None = None) -> Context:
        progress, training = self.progress, split == "train"
        return Context(
            progress.step + training,
            progress.epoch + (training or progress.epoch_steps > 0),
            training,
            split,
            batch_index,
            self.env.hardware.device,
            self.env.folder.last_seen,
            self.loss,
            self.model if module is None else module,
        )

    def ready_to_evaluate(
        self, batch: Any, key: str, split: str, index: int, module: nn.Module | None = None, piece: int = 0
    ) -> tuple[Any, Context]:
        """Places a batch of the set `key`, and seeds for it. The training set too is then not trained on."""
        batch, context = self.env.hardware.place_batch(batch), self.context("val", index, module)
        context.split = split
        self.env.seeder.reseed("evaluation", key, index, self.env.ranks.rank, *[piece] if piece else [])
        return batch, context

    def evaluate(self, batch: Any) -> BatchResult:
        """One batch that is on the device, as in evaluation."""
        context = self.context("val", 0)
        with self.wrapper.gathered(), evaluating(self.forward):
            return read_result(self.forward.forward(batch, context, self.model), batch, context)

    def set_loss_weights(self, spec: Any) -> None:
        """To those in the loss's entry in the config."""
        if isinstance(spec, Mapping) and hasattr(self.loss, "set_weight"):
            for name, weight in (spec.get("weights") or {}).items():
                if isinstance(weight, int | float):
                    self.loss.set_weight(name, weight)

    @property
    def callables(self) -> dict[str, Any]:
        """The loss and the step functions, by their names in a checkpoint."""
        steps = {} if self.turns is None else self.turns.steps
        return {"loss": self.loss, "step": self.step_function} | {
            f"step/{turn}": steps[turn] for turn in steps
        }

    def stateful(self) -> dict[str, Any]:
        parts = {"model": self.model, **self.callables, "modes": self.modes, "turn_steps": self.turns}
        return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}


def summarise(model: nn.Module) -> ModelSummary:
    def count(module: nn.Module, trainable: bool) -> int:
        return sum(
            parameter.numel() for parameter in module.parameters() if parameter.requires_grad == trainable
        )

    return ModelSummary(
        modules=[
            ModuleInfo(name, type(module).__name__, count(module, True), count(module, False))
            for name, module in model.named_modules()
        ]
    )
