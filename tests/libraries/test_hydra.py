"""Blocks as Hydra projects have them, all the way through training."""

from pathlib import Path

from tests.support.training import assert_identical, train

FILES = {
    "src/__init__.py": "",
    "src/nets.py": """
from torch import nn

def mlp(width, activation):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, width), activation(), nn.Linear(width, 10))
""",
    "conf/model/mlp.yaml": """
# @package _global_
_target_: src.nets.mlp
_convert_: all
width: ${vars.width}
activation:
  _target_: torch.nn.LeakyReLU
  _partial_: true
  negative_slope: 2e-1
""",
    "base.yaml": """
data: {train: {_target_: Digits, split: train}, batch_size: 512}
train: {epochs: 2}
log: {system: false}
""",
    "pasted.yaml": """
extends: base.yaml
vars:
  width: ${oc.env:WIDTH,8}
model: !include conf/model/mlp.yaml
loss:
  _target_: torch.nn.CrossEntropyLoss
  label_smoothing: 0.1
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: ???
  betas: [0.8, 0.99]
scheduler:
  _target_: torch.optim.lr_scheduler.StepLR
  _partial_: true
  step_size: 1
  gamma: 0.5
""",
    "plain.yaml": """
extends: base.yaml
model:
  _target_: Sequential
  _args_:
    - {_target_: Flatten}
    - {_target_: Linear, _args_: [64, 8]}
    - {_target_: LeakyReLU, negative_slope: 0.2}
    - {_target_: Linear, _args_: [8, 10]}
loss: {_target_: CrossEntropyLoss, label_smoothing: 0.1}
optimizer: {_target_: Adam, lr: 0.01, betas: [0.8, 0.99]}
scheduler: {_target_: StepLR, step_size: 1, gamma: 0.5}
""",
}


def test_pasted_and_included_blocks_train_like_our_own_and_resume_without_their_files():
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    train("pasted.yaml", "+optimizer.lr=1e-2", run_dir="pasted", at={2: "quit"}, code=75)
    Path("conf/model/mlp.yaml").unlink()
    assert_identical(train(None, resume="pasted"), train("plain.yaml", run_dir="plain"))
