"""`compile: true`, against a loop that is compiled by hand and against an eager one."""

import contextlib
import functools
import importlib
import io
import itertools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import tui_trainer
from benchmarks import contenders, jobs
from benchmarks.jobs import BATCH_SIZE, DEVICE
from benchmarks.throughput import race

sys.path.append(str(Path(__file__).parents[1] / "configs"))  # its files import each other
gpt = importlib.import_module("gpt")

_TOKENS, _LENGTH = 96, 32
_LAP = 24  # steps within a long epoch, as language models have, so no save is among them


def small(rounds: int) -> None:
    """The small job. Speed as a share of the floor's loop, with model and loss compiled by hand."""
    field = {"tui-trainer": functools.partial(contenders.ours, compile=True), "the eager floor": _by_hand}
    compiled = functools.partial(_by_hand, forward=torch.compile(_classify))
    race(compiled, field, lambda: _stamped(jobs.small_net().inner), jobs.fashion(), rounds)


def transformer(rounds: int) -> None:
    """The GPT of configs/gpt.py, with 2 layers and no dropout. Speed as a share of its eager floor's."""
    _race_gpt(lambda: gpt.GPT(_TOKENS, _LENGTH, layers=2, heads=4, width=128, dropout=0.0), rounds)


def hugging_face(rounds: int) -> None:
    """The same with Hugging Face's GPT-2 at half that width, which leaves the compiler more to fuse."""
    _race_gpt(_Gpt2, rounds)


class _Gpt2(nn.Module):
    def __init__(self) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        size = {"vocab_size": _TOKENS, "n_positions": _LENGTH, "n_layer": 2, "n_head": 4, "n_embd": 64}
        dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        self.inner = GPT2LMHeadModel(GPT2Config(**size, **dropout, bos_token_id=0, eos_token_id=0))

    def forward(self, tokens: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.inner(tokens, use_cache=False).logits
        return logits, cross_entropy(logits.flatten(0, 1), following.flatten())


def _race_gpt(net: Callable[[], nn.Module], rounds: int) -> None:
    text = torch.randint(_TOKENS, (1000 * BATCH_SIZE, _LENGTH + 1))
    field = {
        "tui-trainer, compiled": _ours,
        "compiled by hand": functools.partial(_by_hand, forward=torch.compile(_write)),
    }
    eager, dataset = functools.partial(_by_hand, forward=_write), TensorDataset(text[:, :-1], text[:, 1:])
    race(eager, field, lambda: _stamped(net()), dataset, rounds, lap=_LAP)


def _stamped(model: nn.Module) -> nn.Module:
    """By a gradient's hook, since a stamp in the forward pass would break the graph."""
    next(model.parameters()).register_hook(lambda _: jobs.STAMPS.append(time.monotonic()))
    return model


def _classify(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return (scores := model(images)), cross_entropy(scores, labels)


def _write(model: nn.Module, tokens: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
    return model(tokens, following)


def _by_hand(model: nn.Module, dataset: TensorDataset, steps: int, forward: Any = _classify) -> None:
    optimizer = torch.optim.Adam(model.to(DEVICE).parameters(), fused=True)
    orders = (torch.randperm(len(dataset)).split(BATCH_SIZE) for _ in itertools.count())
    loss_sum = right = 0.0
    for rows in itertools.islice(itertools.chain.from_iterable(orders), steps):
        inputs, labels = (tensor.index_select(0, rows).to(DEVICE) for tensor in dataset.tensors)
        optimizer.zero_grad()
        scores, loss = forward(model, inputs, labels)
        loss.backward()
        optimizer.step()
        loss_sum += loss.item()
        right += (scores.argmax(-1) == labels).sum().item()


def _ours(model: nn.Module, dataset: TensorDataset, steps: int) -> None:
    config = {"data": {"train": dataset, "batch_size": BATCH_SIZE}, "model": model, "train": {"steps": steps}}
    settings = contenders.SETTINGS | {"loss": None, "step": gpt.step, "compile": True}
    with contextlib.redirect_stdout(io.StringIO()):
        tui_trainer.fit(config | settings, headless=True)
