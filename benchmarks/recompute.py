"""What recomputing saves in memory, and costs in time."""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import TensorDataset

import tui_trainer
from benchmarks.figures import report
from benchmarks.memory import STATUS, own_peak

_LAYERS, _WIDTH, _TOKENS, _BATCH_SIZE, _STEPS = 24, 128, 128, 16, 4


def deep_transformer(rounds: int) -> None:
    """Peak resident memory of a 24-layer transformer on the CPU, above that of an idle process."""
    if not STATUS.exists():
        return print("  left out: it reads Linux's /proc")
    idle = _in_a_process("idle")["peak"]
    plain, recomputed = zip(
        *((_in_a_process("plain"), _in_a_process("recomputed")) for _ in range(max(1, rounds // 3))),
        strict=True,
    )
    for label, runs in (("without recomputing", plain), ("with recomputing", recomputed)):
        report(label, [(run["peak"] - idle) / 1e6 for run in runs], "MB", digits=0)
    pairs = list(zip(plain, recomputed, strict=True))
    report("memory, as a share", [(new["peak"] - idle) / (old["peak"] - idle) for old, new in pairs])
    return report("a step's time, as a multiple", [new["seconds"] / old["seconds"] for old, new in pairs])


def _in_a_process(kind: str) -> Any:
    """A process never gives back its peak."""
    command = [sys.executable, "-m", "benchmarks.recompute", kind]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


class _Clock:
    def __init__(self) -> None:
        self.stamps: list[float] = []

    def step_end(self, run: Any, applied: bool) -> None:
        self.stamps.append(time.monotonic())


def _train(kind: str) -> dict[str, float]:
    """The idle process has loaded all that the others have, and trains one layer on one token."""
    layers, tokens = (1, 1) if kind == "idle" else (_LAYERS, _TOKENS)
    blocks = (nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, batch_first=True) for _ in range(layers))
    inputs, clock = torch.randn(_BATCH_SIZE, tokens, _WIDTH), _Clock()
    config = {
        "device": "cpu",
        "model": nn.Sequential(*blocks),
        "data": {"train": TensorDataset(inputs, inputs), "batch_size": _BATCH_SIZE},
        "loss": "MSELoss",
        "train": {"steps": _STEPS},
        "checkpoint": {"every_epochs": None},
        "callbacks": {"clock": clock},
        "memory": {"recompute": {"types": "TransformerEncoderLayer"} if kind == "recomputed" else None},
    }
    with tempfile.TemporaryDirectory() as folder:
        tui_trainer.fit(config, run_dir=Path(folder, "run"), headless=True)
    seconds = statistics.median(later - earlier for earlier, later in itertools.pairwise(clock.stamps))
    return {"peak": own_peak(), "seconds": seconds}


if __name__ == "__main__":
    print(json.dumps(_train(sys.argv[1])))
