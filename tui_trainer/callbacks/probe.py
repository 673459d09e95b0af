"""A small head that learns from one layer's output, and so shows what that layer holds."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tui_trainer import BatchResult, Callback, Context, Run
from tui_trainer.builtin.arguments import finite_number, require, whole_number
from tui_trainer.callbacks.arguments import refusal, some_of
from tui_trainer.losses import adapt_loss
from tui_trainer.nested import items_of, named_tensors


class Probe(Callback):
    """Predicts the batch's item `target` from the detached output of `layer`, with Adam at the rate `lr`.

    The head is a linear layer with `outputs`, or your own `head`. With `retrain_on`, it starts over on that
    data set once the model's weights are final.
    """

    def __init__(
        self,
        layer: str,
        outputs: int | None = None,
        head: nn.Module | None = None,
        target: int | str = 1,
        loss: Callable[..., Any] | None = None,
        lr: float = 0.01,
        retrain_on: Any = None,
        retrain_epochs: int = 10,
    ) -> None:
        if (outputs is None) == (head is None):
            raise ValueError("give either `outputs`, for a linear head, or a `head` of your own")
        if head is None:
            head = nn.Sequential(nn.Flatten(), nn.LazyLinear(whole_number("outputs", outputs)))
        learns = isinstance(head, nn.Module) and list(head.parameters())
        self.head = require("head", head, learns, "a torch.nn.Module with parameters")
        is_dataset = isinstance(retrain_on, Iterable | None) or hasattr(retrain_on, "__getitem__")
        wanted = "a data set, such as {_ref_: data.train}"
        require("retrain_on", retrain_on, is_dataset and not isinstance(retrain_on, str), wanted)
        self._left_in_eval = [layer for layer in head.modules() if head.training and not layer.training]
        self._layer, self._target = str(layer), target
        self._loss = adapt_loss(nn.CrossEntropyLoss() if loss is None else loss)
        self._parts = nn.ModuleList(part for part in (head, loss) if isinstance(part, nn.Module))
        self._lr = finite_number("lr", lr, minimum=0)
        self._retrain_on, self._retrain_epochs = retrain_on, whole_number("retrain_epochs", retrain_epochs)
        self._count: Any = 0  # behind the gradients gathered since the last update

    def setup(self, run: Run) -> None:
        layers = dict(run.model.named_modules(remove_duplicate=False))
        if self._layer not in layers:
            names = some_of(list(layers)[1:])
            raise refusal(run, f"the model has no layer `{self._layer}`. There is {names}")
        self._seen = _watch(layers[self._layer])
        weights = next(run.model.parameters(), torch.zeros(()))
        self._dtype = torch.float64 if weights.dtype is torch.float64 else torch.float32
        self._parts.to(run.device, self._dtype)
        self.head.train()
        for layer in self._left_in_eval:
            layer.eval()
        seed = torch.initial_seed()
        batch = run.example_batch()
        run.evaluate(batch)
        torch.manual_seed(seed)  # fetching a batch seeds each rank differently
        try:
            self._score(run, batch, _context(run, False))  # gives a lazy head its size
        except (RuntimeError, IndexError) as error:
            raise refusal(run, f"the head, its loss and the target do not fit: {error}") from None
        self._initial = copy.deepcopy(self.head.state_dict())
        self._start_over()

    def after_batch(self, run: Run, batch: Any, result: BatchResult, context: Context) -> dict[str, Any]:
        scalars = self._score(run, batch, context)
        return {f"{run.callback_name}/{name}": value for name, value in scalars.items()}

    def step_end(self, run: Run, applied: bool) -> None:
        if run.ranks > 1:
            self._join_ranks(run)
        self._update(applied)

    def finish(self, run: Run) -> None:
        if self._retrain_on is not None:
            self._retrain(run)
        run.save(f"probes/{run.callback_name}.pt", self.head.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {"head": self.head.state_dict(), "optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.head.load_state_dict(state["head"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._keep_buffers()

    def _start_over(self) -> None:
        self.head.load_state_dict(self._initial)
        self._optimizer = torch.optim.Adam(self.head.parameters(), self._lr)
        self._keep_buffers()

    def _keep_buffers(self) -> None:
        self._buffers = [buffer.clone() for buffer in self.head.buffers()]

    def _score(self, run: Run, batch: Any, context: Context) -> dict[str, Tensor]:
        """In training it also adds the batch's gradients, times its count, to the head's."""
        if not self._seen:
            raise refusal(run, f"the layer `{self._layer}` did not run, or gave no tensor")
        if self._target not in (items := items_of(batch) or {}):
            raise refusal(run, f"`target` is {self._target}, but a batch has {some_of(items) or 'no items'}")
        features, target = self._seen.pop().to(run.device, self._dtype), items[self._target]
        with torch.enable_grad() if context.training else run.evaluating(self.head):
            output = self.head(features)
            result = self._loss(output, target, batch, context)
            if context.training:
                count = result.get("count", len(output))
                (result["loss"] * count).backward()
                self._count = self._count + count
        scalars = {"loss": result["loss"].detach()}
        if isinstance(target, Tensor) and not target.is_floating_point() and output.ndim == target.ndim + 1:
            labelled = (target >= 0).count_nonzero().clamp(min=1)
            scalars["accuracy"] = (output.argmax(1) == target).sum().to(self._dtype) / labelled
        return scalars

    def _join_ranks(self, run: Run) -> None:
        """All ranks get the sum of the gradients, and the leader's buffers."""
        parameters = list(self.head.parameters())
        gradients = [(torch.zeros_like(one) if one.grad is None else one.grad).cpu() for one in parameters]
        own = float(self._count), gradients, [buffer.cpu() for buffer in self.head.buffers()]
        counts, all_gradients, all_buffers = zip(*run.gather(own), strict=True)
        self._count = sum(counts)
        for parameter, *parts in zip(parameters, *all_gradients, strict=True):
            parameter.grad = torch.stack(parts).sum(0).to(run.device) if parameter.requires_grad else None
        for buffer, leaders in zip(self.head.buffers(), all_buffers[0], strict=True):
            buffer.copy_(leaders)

    def _update(self, wanted: bool) -> None:
        gradients = [each.grad.div_(self._count) for each in self.head.parameters() if each.grad is not None]
        if wanted and gradients and math.isfinite(nn.utils.get_total_norm(gradients)):
            self._optimizer.step()
            self._keep_buffers()
        else:
            for buffer, kept in zip(self.head.buffers(), self._buffers, strict=True):
                buffer.copy_(kept)
        self._optimizer.zero_grad()
        self._count = 0

    def _retrain(self, run: Run) -> None:
        """Each rank does all of it, with the same result."""
        self._start_over()
        for batch in run.batches(self._retrain_on, self._retrain_epochs):
            run.evaluate(batch)
            self._score(run, batch, _context(run, True))
            self._update(True)
        sums: dict[str, float] = {}
        samples = 0
        for batch in run.batches(self._retrain_on):
            count = run.evaluate(batch).samples
            samples += count
            for name, value in self._score(run, batch, _context(run, False)).items():
                sums[name] = sums.get(name, 0.0) + float(value) * count
        for name, total in sums.items():
            run.log(f"retrained/{run.callback_name}/{name}", total / samples)


def _context(run: Run, training: bool) -> Context:
    """For the head's loss, on batches that are none of the run's."""
    split = "train" if training else "val"
    return Context(run.step, run.epoch, training, split, 0, run.device, run.run_dir, None, run.model)


def _watch(layer: nn.Module) -> list[Tensor]:
    """A list that holds the layer's newest output, until that is taken."""
    seen: list[Tensor] = []

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        if module is layer:  # copies of the model have this hook too
            # A copy, since an in-place activation may follow.
            seen[:] = [tensor.detach().clone() for _, tensor in list(named_tensors(output))[:1]]

    layer.register_forward_hook(note)
    return seen
