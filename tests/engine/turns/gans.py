"""Tiny GANs as a user would write them, and their jobs."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, softplus


class Pair(nn.Module):
    def __init__(self, batch_norm=True):
        super().__init__()
        norm = nn.BatchNorm1d if batch_norm else nn.Identity
        self.g = nn.Sequential(nn.Linear(2, 8, bias=False), norm(8), nn.Tanh(), nn.Linear(8, 4))
        self.d = nn.Sequential(nn.Linear(4, 8, bias=False), norm(8), nn.LeakyReLU(0.2), nn.Linear(8, 1))

    def picture(self, noise):
        return self.g(noise).view(-1, 2, 2)


def noise(real, drawn=True):
    """If not `drawn` it follows from the samples, however they are dealt out."""
    return torch.randn(len(real), 2, device=real.device) if drawn else (7 * real[:, :2]).sin()


def d_step(model, batch, context, drawn=True):
    fake = context.shared["fake"] = model.g(noise(batch[0], drawn))
    scores = model.d(batch[0])
    return {"loss": softplus(-scores).mean() + softplus(model.d(fake.detach())).mean(), "real": scores.mean()}


def g_step(model, batch, context, nan_in=(), place="loss"):
    fake = context.shared["fake"]
    if context.training and context.step in nan_in:
        fake = fake * torch.nan if place == "loss" else fake + (fake * 0).sqrt()
    return softplus(-model.d(fake)).mean()


def critic_step(model, batch, context, drawn=True):
    real = batch[0]
    with torch.no_grad():
        fake = model.g(noise(real, drawn))
    share = torch.rand(len(real), 1, device=real.device) if drawn else real[:, :1].sigmoid()
    mixed = (share * real + (1 - share) * fake).requires_grad_()
    (slopes,) = torch.autograd.grad(model.d(mixed).sum(), mixed, create_graph=True)
    return model.d(fake).mean() - model.d(real).mean() + 10 * (slopes.norm(dim=1) - 1).square().mean()


def generator_step(model, batch, context, drawn=True):
    return -model.d(model.g(noise(batch[0], drawn))).mean()


class Adapted(nn.Module):
    """An encoder that both turns train."""

    def __init__(self):
        super().__init__()
        self.encoder, self.head, self.critic = nn.Linear(4, 5), nn.Linear(5, 3), nn.Linear(5, 1)


def domain_step(model, batch, context):
    return softplus(model.critic(model.encoder(batch[0]))).mean()


def label_step(model, batch, context):
    output = model.head(model.encoder(batch[0]))
    return {"loss": cross_entropy(output, batch[1]), "output": output, "target": batch[1]}


def samples(count=24):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


def own(name, **arguments):
    return {"_target_": f"{__file__}:{name}", **arguments}


def gan_job(batch_size=4, drawn=True, **keys):
    """Three epochs of six steps."""
    return {
        "name": "gan",
        "device": "cpu",
        "data": {"train": own("samples"), "val": own("samples", count=10), "batch_size": batch_size},
        "model": own("Pair", batch_norm=drawn),
        "turns": {
            "d": {
                "match": "d.*",
                "step": own("d_step", drawn=drawn),
                "optimizer": {"_target_": "Adam", "lr": 0.04},
            },
            "g": {"match": "g.*", "step": own("g_step")},
        },
        "optimizer": {"_target_": "SGD", "lr": 0.01, "momentum": 0.5},
        "train": {"epochs": 3},
        "log": {"system": False},
    } | keys


def wgan_job(batch_size=4, drawn=True, **keys):
    turns = {
        "d": {"match": "d.*", "step": own("critic_step", drawn=drawn)},
        "g": {"match": "g.*", "step": own("generator_step", drawn=drawn), "every": 5},
    }
    return gan_job(batch_size, model=own("Pair", batch_norm=False), turns=turns) | keys
