"""Streams as people write them."""

import random

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tests.support.parts import Augmented, points

COUNT = 22


class Plain(IterableDataset):
    """No length and no state. It shuffles and augments with the global generators."""

    def __init__(self, split=True):
        self.split = split

    def __iter__(self):
        worker, samples = get_worker_info(), Augmented(COUNT)
        order = list(range(COUNT))
        if worker and not self.split:
            yield from points(COUNT)
            return
        order = order[worker.id :: worker.num_workers] if worker else order
        random.shuffle(order)
        yield from (samples[index] for index in order)


class KeepsItsPlace(IterableDataset):
    """Goes on where it was, and starts again when it has run out."""

    def __init__(self, count=COUNT):
        self.samples, self.place = points(count), 0

    def __iter__(self):
        while self.place < len(self.samples):
            self.place += 1
            yield self.samples[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class StartsWhereTold(IterableDataset):
    """Each pass starts at the top, except the first one after a load."""

    def __init__(self):
        self.samples, self.place, self.start = points(COUNT), 0, 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.place in range(start + 1, COUNT + 1):
            yield self.samples[self.place - 1]

    def state_dict(self):
        return {"place": self.start or self.place}

    def load_state_dict(self, state):
        self.start = self.place = state["place"]


class Endless(IterableDataset):
    """Skipping ahead cannot resume it: only its state can."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __iter__(self):
        while True:
            inputs = torch.randn(4, generator=self.generator)
            yield inputs, inputs[:3].argmax()

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


class OwnGenerator(IterableDataset):
    """Its order depends on the passes before, and it saves nothing."""

    def __init__(self):
        self.samples, self.random = points(COUNT), random.Random(0)

    def __iter__(self):
        return (self.samples[index] for index in self.random.sample(range(COUNT), COUNT))


class NoTorchBase:
    def __iter__(self):
        return iter(points(COUNT))


def loader(workers=0, generator=None):
    options = {"num_workers": workers, "persistent_workers": workers > 0, "generator": generator}
    return DataLoader(Augmented(COUNT), batch_size=4, shuffle=True, **options)


def seeded():
    return torch.Generator().manual_seed(1)


def loader_around(dataset):
    return DataLoader(dataset, batch_size=4)


def one_pass():
    yield from points(COUNT)


def changes_its_batch(model, batch, context):
    inputs, labels = batch
    return context.loss(model(inputs.mul_(2)), labels)
