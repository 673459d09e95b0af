"""Makes tests/fixtures/format-N: a run folder of today's format, which every later version must continue.

Run it once, when the format number rises. A fixture is never made again. With the argument `partial` it
makes the one for checkpoints that are sharded and leave out frozen parameters.
"""

import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

from tui_trainer.cli.main import run_command
from tui_trainer.engine.checkpoints.file import PARTIAL_FORMAT
from tui_trainer.run.folder import FORMAT, RunFolder
from tui_trainer.run.status import read_snapshot

FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "fixtures"
PARTIAL = ["devices=2", "data.batch_size=2", "distributed.shard=true", "checkpoint.trainable_only=true"]
CONFIG = """\
name: fixture
device: cpu
data:
  train: {_target_: "parts.py:points", count: 16}
  val: {_target_: "parts.py:points", count: 6}
  batch_size: 4
  shuffle: false
model: parts.py:net
loss: CrossEntropyLoss
metrics: [accuracy]
optimizer: {_target_: AdamW, lr: 0.01}
scheduler: {_target_: StepLR, step_size: 1, gamma: 0.5}
train: {epochs: 3}
checkpoint: {keep: 2}
log: {system: false}
callbacks: {script: "parts.py:Script"}
"""
PARTS = '''\
import torch
from torch import nn


def points(count):
    inputs = torch.arange(4.0 * count).sin().reshape(count, 4)
    return torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))


def net():
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    nn.utils.vector_to_parameters(torch.arange(43.0).cos(), model.parameters())
    return model


def partly_frozen():
    """What is frozen has the same bits on any processor."""
    model = net()
    model[0].weight = nn.Parameter((torch.arange(20.0) % 7 - 3).reshape(5, 4) / 4, requires_grad=False)
    return model


class Script:
    """Leaves twice in the middle of an epoch, and waits for `ctl` in between."""

    def __init__(self):
        self.steps = 0

    def step_end(self, run, applied):
        self.steps += 1
        if action := {2: "quit", 3: "pause", 6: "quit"}.get(self.steps):
            run.send(action)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]
'''


def halve_the_rate_in_the_pause(run: RunFolder) -> None:
    while (status := read_snapshot(run)) is None or status.state != "paused":
        time.sleep(0.1)
    for words in (["lr", "0.5x"], ["continue"]):
        run_command(["ctl", str(run.path), *words])


def main() -> None:
    is_partial = sys.argv[1:] == ["partial"]
    fixture = FIXTURES / f"format-{PARTIAL_FORMAT if is_partial else FORMAT}"
    if fixture.exists():
        sys.exit(f"{fixture} exists, and must stay as it is")
    socket.gethostname = lambda: "fixture"
    sys.argv = ["tui-trainer", "job.yaml", "--headless"]
    sys.argv += [*PARTIAL, "model=parts.py:partly_frozen"] if is_partial else []
    with tempfile.TemporaryDirectory(prefix="fixture-") as scratch:
        os.chdir(scratch)
        Path("job.yaml").write_text(CONFIG, encoding="utf-8")
        Path("parts.py").write_text(PARTS, encoding="utf-8")
        run = RunFolder(Path("runs/fixture/001").absolute())
        threading.Thread(target=halve_the_rate_in_the_pause, args=[run], daemon=True).start()
        for _ in range(2):
            if (code := run_command(sys.argv[1:])) != 75:
                sys.exit(f"the run ended with exit code {code}")
        shutil.copytree(run.path, fixture, symlinks=True)


if __name__ == "__main__":
    main()
