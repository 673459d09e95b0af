"""What sharding saves in memory, and `trainable_only` on the disk."""

import json
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

from benchmarks.figures import report
from benchmarks.memory import STATUS, own_peak
from benchmarks.terminal import COMMAND

_LORA = Path(__file__).resolve().parents[1] / "configs" / "lora.yaml"
_WIDTH, _BLOCKS, _TOKENS = 512, 32, 16


def transformer(width: int, blocks: int) -> nn.Module:
    layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(blocks))
    return nn.Sequential(*layers)


def sequences(width: int) -> torch.utils.data.TensorDataset:
    inputs = torch.randn(8, _TOKENS, width)
    return torch.utils.data.TensorDataset(inputs, inputs.flip(1))


class Peak:
    """Notes the rank's peak resident memory after `model.pt` is written, which the test set follows."""

    def after_batch(self, run: Any, batch: Any, result: Any, context: Any) -> None:
        if context.split == "test":
            Path(f"peak-{run.rank}.json").write_text(json.dumps(own_peak()), encoding="utf-8")


def sharding(rounds: int) -> None:
    """Each of two CPU ranks' peak memory above an idle one's, for 100 million parameters, saving included."""
    if shutil.disk_usage(".").free < 6e9 or not STATUS.exists():
        return print("  left out: it needs Linux's /proc, and 6 GB of free disk")
    idle = _peaks(4, 1, shard=False)  # which has not imported FSDP2, so that counts against sharding
    whole, sharded = (_peaks(_WIDTH, _BLOCKS, shard=shard) for shard in (False, True))
    for rank in range(2):
        under_ddp, with_shards = whole[rank] - idle[rank], sharded[rank] - idle[rank]
        report(f"rank {rank} under DDP", under_ddp / 1e6, "MB", digits=0)
        report(f"rank {rank} with two shards", with_shards / 1e6, "MB", digits=0)
        report("as a share of DDP's", with_shards / under_ddp)
    return None


def _peaks(width: int, blocks: int, *, shard: bool) -> list[int]:
    """Four steps of AdamW, with a save after the second that overlaps the rest."""
    data = {"_target_": f"{__file__}:sequences", "width": width}
    config = {
        "device": "cpu",
        "devices": 2,
        "distributed": {"shard": shard},
        "data": {"train": data, "test": data, "batch_size": 1},
        "model": {"_target_": f"{__file__}:transformer", "width": width, "blocks": blocks},
        "loss": "MSELoss",
        "optimizer": {"_target_": "AdamW", "lr": 1e-4},
        "train": {"steps": 4, "clip_norm": 1.0},
        "evaluation": {"max_batches": 1},
        "checkpoint": {"every_steps": 2, "keep": 1},
        "callbacks": {"peak": f"{__file__}:Peak"},
    }
    Path("job.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    _train("job.yaml")
    shutil.rmtree("run")
    return [json.loads(Path(f"peak-{rank}.json").read_text(encoding="utf-8")) for rank in range(2)]


def lora(rounds: int) -> None:
    """A checkpoint of configs/lora.yaml, a LoRA on distilgpt2, with and without `trainable_only`."""
    if not (find_spec("peft") and find_spec("transformers")):
        return print("  left out: it needs peft and transformers")
    fp32 = ["precision=fp32", "model.model.dtype._value_=torch.float32"]
    brief = ["train.steps=2", "train.warmup_steps=0", "evaluation.max_batches=1", "callbacks.samples=null"]
    for only in ("false", "true"):
        _train(_LORA, *fp32, *brief, f"checkpoint.trainable_only={only}")
        report(
            f"trainable_only: {only}", Path("run/checkpoints/last.pt").stat().st_size / 1e6, "MB", digits=1
        )
        shutil.rmtree("run")
    return None


def _train(*words: object) -> None:
    root = str(Path(__file__).resolve().parents[1])  # the ranks import this file, and it imports `benchmarks`
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))}
    command = [COMMAND, *map(str, words), "--headless", "--run-dir", "run"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=env)
