"""ResNet-18 and a small GPT, against a loop that is tuned by hand and never reads from the device."""

import contextlib
import gc
import io
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import tui_trainer
from benchmarks.figures import report
from benchmarks.jobs import DEVICE

_AIM = 0.97
_REHEARSAL = DEVICE.type == "cpu"  # which only shows that the benchmark runs
_WARM_UP, _TIMED = (1, 2) if _REHEARSAL else (20, 60)  # steps
_IMAGES, _SIDE = (2, 32) if _REHEARSAL else (128, 224)
_SEQUENCES, _LENGTH = (2, 8) if _REHEARSAL else (32, 512)
_VOCABULARY, _WIDTH = 8192, 512
_BATCHES = 8  # in memory


def against_a_tuned_loop(rounds: int) -> None:
    """bf16, fused AdamW and random data in the host's memory. Speed as a share of the tuned loop's."""
    if _REHEARSAL:
        print("There is no GPU, so this is a rehearsal, and its figures mean nothing.")
    images = torch.randint(256, (_BATCHES * _IMAGES, 3, _SIDE, _SIDE), dtype=torch.uint8)
    _race("ResNet-18", ResNet18, TensorDataset(images, torch.randint(1000, (len(images),))), rounds)
    tokens = torch.randint(_VOCABULARY, (_BATCHES * _SEQUENCES, _LENGTH + 1))
    _race("GPT", GPT, TensorDataset(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()), rounds)


def _race(name: str, net: Callable[[], nn.Module], dataset: TensorDataset, rounds: int) -> None:
    def seconds(contender: Callable[[nn.Module, TensorDataset], None]) -> float:
        gc.collect()
        model, calls, stamps = net(), itertools.count(), []

        def stamp(*_: object) -> None:
            if next(calls) in (_WARM_UP, _WARM_UP + _TIMED):
                torch.get_device_module(DEVICE).synchronize()
                stamps.append(time.monotonic())

        model.register_forward_pre_hook(stamp)
        contender(model, dataset)
        return stamps[1] - stamps[0]

    marks, ratios = [seconds(_tuned)], []
    for _ in range(rounds):
        ours = seconds(_ours)
        marks.append(seconds(_tuned))
        ratios.append((marks[-2] + marks[-1]) / 2 / ours)
    report(f"{name}: the tuned loop's step", [1e3 * mark / _TIMED for mark in marks], "ms", 1)
    report(f"{name}: tui-trainer, which aims at {_AIM}", ratios)


def _loss(scores: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(scores.flatten(0, -2), labels.flatten())


def _tuned(model: nn.Module, dataset: TensorDataset) -> None:
    torch.backends.cudnn.benchmark = True
    model.to(DEVICE, memory_format=torch.channels_last)
    optimizer, total = torch.optim.AdamW(model.parameters(), fused=True), torch.zeros((), device=DEVICE)
    orders = (torch.randperm(len(dataset)).chunk(_BATCHES) for _ in itertools.count())
    for rows in itertools.islice(itertools.chain.from_iterable(orders), _WARM_UP + _TIMED + 1):
        batch = [tensor.index_select(0, rows) for tensor in dataset.tensors]
        batch = [tensor.pin_memory() for tensor in batch] if DEVICE.type == "cuda" else batch
        inputs, labels = (tensor.to(DEVICE, non_blocking=True) for tensor in batch)
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = _loss(model(inputs), labels)
        loss.backward()
        optimizer.step()
        total += loss.detach()


def _ours(model: nn.Module, dataset: TensorDataset) -> None:
    """One long epoch, as on a real data set, so that no checkpoint falls into the timed steps."""
    steps = _WARM_UP + _TIMED + 1
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=steps * len(dataset) // _BATCHES)
    config: dict[str, Any] = {
        "data": {"train": dataset, "batch_size": len(dataset) // _BATCHES, "sampler": sampler},
        "model": model,
        "loss": _loss,
        "optimizer": "AdamW",
        "train": {"steps": steps},
        "precision": "bf16",
        "speed": {"channels_last": True},
    }
    with contextlib.redirect_stdout(io.StringIO()):
        tui_trainer.fit(config, headless=True)


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = (
            _convolution(inputs, outputs, 3, stride),
            _convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return (self.second(self.first(features).relu_()) + self.shortcut(features)).relu_()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])
        stem = [_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        self.body, self.head = (
            nn.Sequential(*stem, *itertools.starmap(_Residual, widths)),
            nn.Linear(512, 1000),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images.to(memory_format=torch.channels_last) / 255).mean((2, 3)))


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.projection = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.merge = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)
        )

    def forward(self, states: Tensor) -> Tensor:
        heads = self.projection(states).unflatten(2, (3, 8, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        states = states + self.merge(attended.transpose(1, 2).flatten(2))
        return states + self.mlp(states)


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = (
            nn.Embedding(_VOCABULARY, _WIDTH),
            nn.Parameter(torch.zeros(_LENGTH, _WIDTH)),
        )
        self.body = nn.Sequential(
            *(_Block() for _ in range(8)), nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _VOCABULARY)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.body(self.tokens(tokens) + self.places)
