"""Ordinary PyTorch code, as people write it for a loop of their own. Any part fits with any other."""

import os
import signal
import time

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune
from torch.utils._pytree import tree_map_only

# Models. Each maps rows of four features to scores for three classes.


class Observer(nn.Module):
    """Follows its input's range in eval mode too, as in quantisation-aware training."""

    def __init__(self):
        super().__init__()
        self.register_buffer("range", torch.ones(()))

    def forward(self, rows):
        self.range.lerp_(rows.detach().abs().max(), 0.1)
        return rows / self.range.clone()


def model(kind, first_frozen):
    torch.manual_seed(1)
    first, middle = nn.Linear(4, 8), nn.Identity()
    match kind:
        case "dropout" | "pretrained":
            middle = nn.Dropout(0.3)
        case "batch_norm":
            middle = nn.BatchNorm1d(8)
        case "frozen_part":
            middle = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
            middle.requires_grad_(False).eval()
        case "weight_norm":
            nn.utils.weight_norm(first)
        case "pruned":
            prune.l1_unstructured(first, "weight", 0.3)
        case "observer":
            middle = Observer()
    net = nn.Sequential(first.requires_grad_(not first_frozen), middle, nn.Tanh(), nn.Linear(8, 3))
    return net.eval() if kind == "pretrained" else net


# Batches. A sample is five to seven rows and a label; each form has a collate function and a loss.


def samples(count):
    generator = torch.Generator().manual_seed(count)
    inputs = [torch.randn(5 + index % 3, 4, generator=generator) for index in range(count)]
    return [(rows, rows[0, :3].argmax()) for rows in inputs]


def as_tuple(samples):
    return torch.stack([rows[0] for rows, _ in samples]), torch.stack([label for _, label in samples])


def tuple_loss(model, batch, context=None):
    return cross_entropy(model(batch[0]), batch[1])


def as_dict(samples):
    return dict(zip(("input", "labels"), as_tuple(samples), strict=True))


def dict_loss(model, batch, context=None):
    return cross_entropy(model(batch["input"]), batch["labels"])


def as_list(samples):
    return [rows for rows, _ in samples], [{"label": label} for _, label in samples]


def list_loss(model, batch, context=None):
    inputs, targets = batch
    scores = model(torch.cat(inputs)).split([len(rows) for rows in inputs])
    labels = torch.stack([target["label"] for target in targets])
    return cross_entropy(torch.stack([part.mean(0) for part in scores]), labels)


def as_sequence_first(samples):
    padded = [nn.functional.pad(rows, (0, 0, 0, 8 - len(rows))) for rows, _ in samples]
    return torch.stack(padded, 1), as_tuple(samples)[1]


def sequence_first_loss(model, batch, context=None):
    inputs, labels = batch
    return cross_entropy(model(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2]).mean(0), labels)


class Graphs:
    """All samples' nodes in one tensor, and for each node the number of its sample."""

    def __init__(self, samples):
        self.x, self.y = torch.cat([rows for rows, _ in samples]), as_tuple(samples)[1]
        self.batch = torch.repeat_interleave(torch.tensor([len(rows) for rows, _ in samples]))
        self.num_graphs = len(samples)


def as_graphs(samples):
    return Graphs(samples)


def graphs_loss(model, batch, context=None):
    return cross_entropy(torch.zeros(batch.num_graphs, 3).index_add(0, batch.batch, model(batch.x)), batch.y)


# Optimizers


def two_groups(params, lr, weight_decay):
    params = list(params)
    matrices = {"params": [each for each in params if each.ndim > 1]}
    vectors = {"params": [each for each in params if each.ndim == 1], "lr": lr / 2, "weight_decay": 0.0}
    return torch.optim.SGD([matrices, vectors], lr=lr, momentum=0.5, weight_decay=weight_decay)


def _with_gradients(optimizer):
    return [(group, p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


class NoRate(torch.optim.Optimizer):
    """Finds its own step size, as Adafactor can."""

    def __init__(self, params):
        super().__init__(params, {"lr": None})

    @torch.no_grad()
    def step(self, closure=None):
        for group, parameter in _with_gradients(self):
            assert group["lr"] is None
            state = self.state[parameter]
            state["steps"] = state.get("steps", 0) + 1
            parameter.sub_(parameter.grad, alpha=0.2 / state["steps"] ** 0.5)


class TwoPoints(torch.optim.Optimizer):
    """Trains a little ahead of the point at which it is scored and saved, as schedule-free optimizers do."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "train_mode": False})

    def train(self):
        self._move(True)

    def eval(self):
        self._move(False)

    @torch.no_grad()
    def _move(self, mode):
        for group in self.param_groups:
            if group["train_mode"] != mode:
                group["train_mode"] = mode
                for parameter in group["params"]:
                    parameter.add_(self.state.get(parameter, {}).get("ahead", 0), alpha=1 if mode else -1)

    @torch.no_grad()
    def step(self, closure=None):
        for group, parameter in _with_gradients(self):
            assert group["train_mode"], "call optimizer.train() first"
            self.state[parameter]["ahead"] = -0.5 * group["lr"] * parameter.grad
            parameter.sub_(parameter.grad, alpha=group["lr"])


class Packed(torch.Tensor):
    """A tensor without storage of its own, as the state of low-bit optimizers is."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return f"Packed({self.inner})"

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __tensor_unflatten__(cls, tensors, *_):
        return cls(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda packed: packed.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, function(*args, **kwargs))


torch.serialization.add_safe_globals([Packed])


class PackedMomentum(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group, parameter in _with_gradients(self):
            momentum = self.state[parameter].setdefault("momentum", Packed(torch.zeros_like(parameter)))
            parameter.sub_(momentum.inner.mul_(0.8).add_(parameter.grad), alpha=group["lr"])


# Schedulers


class WarmUpThen(torch.optim.lr_scheduler.LRScheduler):
    """Holds another scheduler, which the inherited `state_dict` includes as an object."""

    def __init__(self, optimizer):
        self.after = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [rate * (self.last_epoch + 1) / 2 for rate in self.base_lrs]
        self.after.step()
        return self.after.get_last_lr()


class Told:
    """Counts nothing itself, as timm's schedulers: it is told both the epoch and the step, and uses one."""

    def __init__(self, optimizer, in_epochs):
        self.optimizer, self.in_epochs = optimizer, in_epochs
        self.first_rates = [group["lr"] for group in optimizer.param_groups]

    def step(self, epoch, metric=None):
        if self.in_epochs:
            self._set(1 / (1 + epoch))

    def step_update(self, num_updates, metric=None):
        if not self.in_epochs:
            self._set(0.9**num_updates)

    def _set(self, factor):
        for group, rate in zip(self.optimizer.param_groups, self.first_rates, strict=True):
            group["lr"] = rate * factor

    def state_dict(self):
        return {"first_rates": self.first_rates}

    def load_state_dict(self, state):
        self.first_rates = state["first_rates"]


# Callbacks


def release_then_freeze(model, epoch):
    if epoch == 2:
        model[0].requires_grad_(True)
    if epoch == 3:
        model[-1].requires_grad_(False)


class ReleaseThenFreeze:
    def epoch_start(self, run):
        release_then_freeze(run.model, run.epoch)


class Peek:
    def start(self, run):
        run.evaluate(run.example_batch())

    epoch_start = start


class Kill:
    """Ends the first launch during the step after the one whose checkpoint it waits for."""

    def __init__(self, saved_step):
        self.saved_step = saved_step

    def step_end(self, run, applied):
        if run.fresh and run.step > self.saved_step:
            while not (run.run_dir / f"checkpoints/step-{self.saved_step:08}.pt").exists():
                time.sleep(0.005)
            os.kill(os.getpid(), signal.SIGKILL)
