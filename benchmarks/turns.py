"""A GAN with `turns`, against the usual loop."""

import contextlib
import io
import itertools
import time
from typing import Any

import torch
from torch import nn

import tui_trainer
from benchmarks import jobs
from benchmarks.jobs import BATCH_SIZE, DEVICE
from benchmarks.throughput import race
from configs import gan

ADAM = {"lr": 2e-4, "betas": (0.5, 0.999)}


def dcgan(rounds: int) -> None:
    """The nets of configs/dcgan.yaml, on 3,200 images. Speed as a share of a hand-written loop's."""
    race(by_hand, {"tui-trainer": ours}, stamped_pair, jobs.fashion(3200), rounds)


def stamped_pair() -> nn.Module:
    pair = gan.Pair()
    pair.g.register_forward_pre_hook(lambda *_: jobs.STAMPS.append(time.monotonic()))
    return pair


def by_hand(pair: gan.Pair, dataset: Any, steps: int) -> None:
    """With no loader and no safety, and with fused Adam."""
    images, criterion, d, g = dataset.tensors[0], nn.BCEWithLogitsLoss(), pair.d.to(DEVICE), pair.g.to(DEVICE)
    of_d, of_g = (torch.optim.Adam(net.parameters(), **ADAM, fused=True) for net in (d, g))
    orders = (torch.randperm(len(images)).split(BATCH_SIZE) for _ in itertools.count())
    ones, zeros = torch.ones(BATCH_SIZE, 1, device=DEVICE), torch.zeros(BATCH_SIZE, 1, device=DEVICE)
    losses = []
    for rows in itertools.islice(itertools.chain.from_iterable(orders), steps):
        of_d.zero_grad()
        on_real = criterion(d(images.index_select(0, rows).to(DEVICE) * 2 - 1), ones)
        on_real.backward()
        fake = g(torch.randn(BATCH_SIZE, pair.noise, device=DEVICE))
        on_fake = criterion(d(fake.detach()), zeros)
        on_fake.backward()
        of_d.step()
        of_g.zero_grad()
        fooled = criterion(d(fake), ones)
        fooled.backward()
        of_g.step()
        losses.append(((on_real + on_fake).item(), fooled.item()))


def ours(pair: gan.Pair, dataset: Any, steps: int) -> None:
    config = {
        "data": {"train": dataset, "batch_size": BATCH_SIZE},
        "model": pair,
        "turns": {"d": {"match": "d.*", "step": gan.d_step}, "g": {"match": "g.*", "step": gan.g_step}},
        "optimizer": {"_target_": "Adam", "lr": ADAM["lr"], "betas": list(ADAM["betas"])},
        "train": {"steps": steps},
    }
    with contextlib.redirect_stdout(io.StringIO()):
        tui_trainer.fit(config, headless=True)
