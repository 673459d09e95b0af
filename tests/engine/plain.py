"""What a person would write by hand, to compare the engine with."""

import copy

import torch
from torch.utils.data import DataLoader

from tests.support.parts import net, points


def plain_job(**keys):
    """No shuffling and no dropout, so that no draw matters. Also returns a twin of the model."""
    torch.manual_seed(5)
    model = net(batch_norm=keys.pop("batch_norm", False))
    config = {
        "name": "plain",
        "device": "cpu",
        "data": {"train": points(), "batch_size": 4, "shuffle": False} | keys.pop("data", {}),
        "model": model,
        "loss": "CrossEntropyLoss",
        "optimizer": {"_target_": "SGD", "lr": 0.1, "momentum": 0.9},
        "train": {"epochs": 3} | keys.pop("train", {}),
        "log": {"system": False},
    }
    return config | keys, copy.deepcopy(model)


def batches(dataset=None, size=4):
    return DataLoader(points() if dataset is None else dataset, batch_size=size)


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)


def assert_same_weights(run, model, tolerance=0.0):
    torch.testing.assert_close(run.weights(), model.state_dict(), rtol=0, atol=tolerance)
