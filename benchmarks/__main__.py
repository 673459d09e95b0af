"""Runs the named benchmarks, or all, each in an empty folder."""

import argparse
import contextlib
import os
import platform
import tempfile

import torch

from benchmarks import (
    accelerated,
    compiling,
    dashboard,
    large_models,
    long_runs,
    many_runs,
    recompute,
    saving,
    starting,
    sweeps,
    tensorboard_folder,
    throughput,
    turns,
    watching,
)
from benchmarks.jobs import DEVICE

BENCHMARKS = {
    "small": throughput.small,
    "compiled": compiling.small,
    "gpt": compiling.transformer,
    "gpt2": compiling.hugging_face,
    "conv": throughput.convolutional,
    "getitem": throughput.item_by_item,
    "dcgan": turns.dcgan,
    "gpu": accelerated.against_a_tuned_loop,
    "dashboard": dashboard.beside_training,
    "attached": dashboard.attached,
    "watch": watching.a_script,
    "start": starting.commands,
    "history": long_runs.attaching,
    "tensorboard": tensorboard_folder.attaching,
    "runs": many_runs.listing,
    "sweep": sweeps.between_trials,
    "pruning": sweeps.pruning,
    "save": saving.pause,
    "recompute": recompute.deep_transformer,
    "shard": large_models.sharding,
    "lora": large_models.lora,
    "flat": long_runs.a_million_steps,  # last, as it leaves torch one thread
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {min(unknown)}")
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else DEVICE.type
    print(f"torch {torch.__version__}, {device}, {os.cpu_count()} {platform.machine()} cores")
    print("Each figure is a median, with the middle half of the rounds in brackets.")
    for name in arguments.names or BENCHMARKS:
        print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            BENCHMARKS[name](arguments.rounds)


main()
