"""Sets, models and steps in the forms that `predict`, `eval --worst` and `load` meet."""

from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import IterableDataset, get_worker_info


def form(name, **arguments):
    return {"_target_": f"{Path(__file__)}:{name}", **arguments}


def points(count=10, seed=1):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :3].argmax(1)


NAMES = ["007", "a,b", 'say "x"', "two\nlines", "é", "1e3", "", "nan", " ", "-"]


def samples(kind):
    inputs, labels = points()
    return {
        "bare": list(inputs),
        "single": [(row,) for row in inputs],
        "dict": [{"input": row} for row in inputs],
        "named": list(zip(inputs, NAMES, strict=True)),
        "vectors": list(zip(inputs, inputs[:, :3], strict=True)),
        "binary": list(zip(inputs, (labels[:, None] == 0).float(), strict=True)),
        "sequences": [(inputs[: 1 + index // 4], labels[: 1 + index // 4]) for index in range(10)],
        "boxes": [
            (inputs[: 2 + index % 3], {"boxes": inputs[: index % 5], "id": index}) for index in range(10)
        ],
    }[kind]


class Stream(IterableDataset):
    """Splits itself among workers, and fails at `broken`."""

    def __init__(self, count=10, broken=None):
        self.count, self.broken = count, broken

    def __iter__(self):
        worker, (inputs, labels) = get_worker_info(), points()
        for index in range(*((worker.id, self.count, worker.num_workers) if worker else (self.count,))):
            if index == self.broken:
                raise OSError(f"sample {index} is unreadable")
            yield inputs[index % 10], labels[index % 10]


def loader():
    return torch.utils.data.DataLoader(samples("vectors"), batch_size=4)


def zipped(items):
    return tuple(zip(*items, strict=True))


def without_the_first(items):
    return torch.utils.data.default_collate(items[1:])


class Several(nn.Linear):
    """In eval mode it wraps its scores."""

    def __init__(self, kind):
        super().__init__(4, 3)
        self.kind = kind

    def forward(self, inputs):
        scores = super().forward(inputs)
        wrapped = {
            "tuple": (scores, -scores, scores + 1, scores * 2),  # as many as a batch has samples
            "dict": {"scores": scores, "more": {"size": inputs.norm(dim=1)}, "past_key_values": (scores,)},
            "loss": (scores, scores.sum(), None),
            "state": (scores, torch.zeros(1, len(scores), 2)),
            "columns": scores.T,
        }
        return scores if self.training else wrapped[self.kind]


def scores_loss(output, target):
    return nn.functional.cross_entropy(output, target) if torch.is_grad_enabled() else torch.zeros(())


class Detector(nn.Linear):
    """As torchvision's: losses in training, and in eval mode a dict for each image."""

    def __init__(self):
        super().__init__(4, 4)

    def forward(self, images, targets=None):
        boxes = [nn.Linear.forward(self, image) for image in images]
        if self.training:
            return {"size": sum(one.square().mean() for one in boxes)}
        return [{"boxes": one, "labels": one.argmax(1)} for one in boxes]


def detect(model, batch, context, shows=True):
    images, targets = batch
    if context.training:
        return sum(model(images, targets).values())
    return {"output": model(images), "target": targets} if shows else {"seen": 1}


def doubled(model, batch, context, shows=True):
    inputs, labels = batch
    scores = model(inputs.mul_(2) if shows else inputs.add_(1))
    loss = context.loss(scores, labels) + 0.1 * scores.square().mean()
    return {"loss": loss, "output": scores, "target": labels} if shows else loss


def spoiled(model, batch, context):
    inputs, labels = batch
    is_spoiled = not context.training and torch.equal(inputs, points()[0][6:7])
    return context.loss(model(inputs), labels) * (torch.nan if is_spoiled else 1)


class Projected(nn.Linear):
    """Its random projections are not in its state dict."""

    def __init__(self, shift=0.0):
        super().__init__(4, 3)
        self.register_buffer("projection", torch.randn(4, 4), persistent=False)
        self.shift = shift

    def forward(self, inputs):
        return super().forward(inputs @ self.projection + self.shift)


def from_file(path):
    return torch.utils.data.TensorDataset(*torch.load(path))


class Pruning:
    def setup(self, run):
        prune.l1_unstructured(run.model[0], "weight", 0.5)
