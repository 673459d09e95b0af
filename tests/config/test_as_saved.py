"""Many of the ways in which people save a config, at once and through the installed command."""

import os
from pathlib import Path

from tests.support.training import Trained, assert_identical, train

CLEAN = """
name: café
precision: bf16
data:
  train: {_target_: Digits, split: train}
  val: {_target_: Digits, split: test}
  batch_size: 1000
  shuffle: false
model: {_target_: "my nets é.py:net", width: 10, bias: true}
loss: CrossEntropyLoss
optimizer: {_target_: SGD, lr: 0.05}
train: {steps: 2}
"""
AS_SAVED = """
name: café\t
precision: BF16
data:
  train: &digits {_target_: Digits, split: train}
  val: {<<: *digits, split: test}
  batch_size: 1_000\t
  shuffle: off
model: {_target_: "~/my nets é.py:net", width: "10", bias: yes}
loss: CrossEntropyLoss
optimizer: {_target_: SGD, lr: "5e-2"}
train: {steps: "2"}
checkpoint:
log: {tensorboard: yes}
"""
NETS = """
from torch import nn

def net(width: int, bias: bool):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width, bias=bias))
"""


def test_it_trains_like_the_clean_file_in_an_ascii_locale(cli, tmp_path):
    Path("my nets é.py").write_text(NETS)
    Path("clean.yaml").write_text(CLEAN, encoding="utf-8")
    Path("Größe 2").mkdir()
    Path("Größe 2/my job.yaml").write_text(AS_SAVED, encoding="utf-16", newline="\r\n")
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "HOME": str(tmp_path)}
    cli.run("~/Größe 2/my job.yaml", env=os.environ | locale)
    saved = Trained("runs/café/001")
    assert_identical(saved, train("clean.yaml", run_dir="clean"))
    assert "WARNING" not in saved.log
    assert train(None, "train.steps=3", resume=saved.path).status.step == 3
