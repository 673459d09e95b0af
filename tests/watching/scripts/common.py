"""What the three scripts share. None of them knows that it is watched."""

import argparse
import json
import os
import time
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--ranks", type=int, default=1)
parser.add_argument("--strategy", default="ddp")
parser.add_argument("--halve-after", type=int, help="the change of the rate, written in by hand")
parser.add_argument("--dawdle", action="store_true", help="until there is a file named hurry")
parser.add_argument("--out", default="used")
options = parser.parse_args()


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.ReLU(), nn.Linear(16, 3))


def samples(count=96):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, 6, generator=generator)
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


def schedule(optimizer):
    def factor(done):
        return 0.99**done * (0.5 if options.halve_after is not None and done >= options.halve_after else 1)

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


class Diary:
    """The loss and the rate of each step, as the script itself sees them."""

    def __init__(self):
        self.losses, self.rates, self._loss = [], [], 0.0

    def backward(self, loss):
        self._loss += loss.item()

    def step(self, rate):
        self.losses.append(self._loss)
        self.rates.append(rate)
        self._loss = 0.0
        if options.dawdle and not Path("hurry").exists():
            time.sleep(0.3)

    def close(self, model):
        rank = os.environ.get("LOCAL_RANK", "0")
        torch.save(model.state_dict(), f"{options.out}-{rank}.pt")
        Path(f"{options.out}-{rank}.json").write_text(
            json.dumps({"train/loss": self.losses, "lr": self.rates})
        )
