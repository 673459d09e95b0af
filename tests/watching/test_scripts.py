"""Unedited scripts of the three kinds, in real processes, alone and on two ranks."""

import json
import os
import re
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from tests.support.process import wait_for_status
from tests.watching.tools import PYTHON, SCRIPTS, WATCH, by_step, curves, status
from tui_trainer.run.events import Checkpoints
from tui_trainer.run.journal import read_events

pytestmark = pytest.mark.slow
KINDS = ["plain", "with_lightning", "with_hugging_face"]
each_script = pytest.mark.parametrize(("kind", "ranks"), [(kind, n) for kind in KINDS for n in (1, 2)])


def command(kind, ranks, *words):
    by_torchrun = ranks > 1 and kind != "with_lightning"  # which has a launcher of its own
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    )
    return [PYTHON, *(torchrun if by_torchrun else ()), SCRIPTS / f"{kind}.py", "--ranks", ranks, *words]


def used(out, rank=0):
    return {name: by_step(row) for name, row in json.loads(Path(f"{out}-{rank}.json").read_text()).items()}


def assert_same_weights(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def saved_weights(kind, step):
    if kind == "with_hugging_face":
        from safetensors.torch import load_file

        return load_file(f"output/checkpoint-{step}/model.safetensors")
    if kind == "with_lightning":
        return torch.load(f"run/checkpoints/step-{step:08d}.ckpt")["state_dict"]
    return torch.load(f"run/checkpoints/step-{step:08d}.pt")["model"]


@each_script
def test_a_steered_script_equals_one_with_the_change_written_in(cli, kind, ranks):
    watched = cli.start(*WATCH, *command(kind, ranks, "--dawdle"))
    wait_for_status("run", lambda status: status.step >= 2)
    step = int(re.search(r"paused after step (\d+)", cli.run("ctl", "run", "pause").stdout)[1])
    assert f"from step {step + 1} " in cli.run("ctl", "run", "lr", "0.5x").stdout
    assert f"saved step {step} " in cli.run("ctl", "run", "save").stdout
    assert (status().state, status().step) == ("paused", step)
    Path("hurry").touch()
    cli.run("ctl", "run", "continue")
    output = watched.communicate()
    assert watched.returncode == 0, output

    cli.run(*command(kind, ranks, "--halve-after", step, "--out", "by-hand"), program=())
    for rank in range(ranks):
        assert_same_weights(torch.load(f"used-{rank}.pt"), torch.load(f"by-hand-{rank}.pt"))
    recorded, ended = curves(), status()
    assert {name: recorded[name] for name in ("train/loss", "lr")} == used("by-hand")
    assert (ended.state, ended.step, ended.lr_factor, ended.checkpoint_step) == ("finished", 200, 0.5, step)
    assert ended.total_steps == (None if kind == "plain" else 200)
    assert saved_weights(kind, step).keys() == torch.load("used-0.pt").keys()

    if kind == "with_lightning":
        assert recorded["count"] == by_step(range(1, 201))
        assert len(recorded["val_score"]) > 30
        assert all(value == at + 0.5 for at, value in recorded["val_score"].items())
    if kind == "with_hugging_face":
        rows = json.loads(Path("state.json").read_text())["log_history"]
        for theirs, ours in {
            "loss": "loss",
            "eval_loss": "eval_loss",
            "grad_norm": "script/grad_norm",
        }.items():
            assert recorded[ours] == {row["step"]: row[theirs] for row in rows if theirs in row}
        assert "script/train/loss" not in recorded  # its TensorBoard callback has the same values


@each_script
def test_stop_saves_and_ends_all_ranks_at_one_step(cli, kind, ranks):
    watched = cli.start(*WATCH, *command(kind, ranks, "--dawdle"))
    wait_for_status("run", lambda status: status.step >= 2)
    action = "stop" if ranks == 1 else "quit"
    step = int(re.search(r"stopping at step (\d+)", cli.run("ctl", "run", action).stdout)[1])
    watched.communicate()
    by_itself = action == "stop" and kind != "plain"
    ended = status()
    assert (watched.returncode, ended.state) == ((0, "finished") if by_itself else (75, "interrupted"))
    assert (ended.ended_by, ended.step) == (action, step)
    assert_same_weights(saved_weights(kind, step), torch.load("used-0.pt"))
    assert [len(used("used", rank)["lr"]) for rank in range(ranks)] == [step] * ranks


@pytest.mark.parametrize(
    ("kind", "ranks", "words"),
    [("plain", 1, ()), ("with_lightning", 2, ("--strategy", "ddp_spawn")), ("with_hugging_face", 1, ())],
)
def test_unsteered_it_is_bit_for_bit_what_it_is_without_us(cli, kind, ranks, words):
    cli.run(*WATCH, *command(kind, ranks, "--steps", 30, *words))
    cli.run(*command(kind, ranks, "--steps", 30, "--out", "alone", *words), program=())
    assert_same_weights(torch.load("used-0.pt"), torch.load("alone-0.pt"))
    assert {name: curves()[name] for name in ("train/loss", "lr")} == used("alone")


def test_after_quit_no_further_training_runs_and_saving_by_the_clock_keeps_its_pace(cli):
    twice = "import runpy; [runpy.run_module('with_lightning', run_name='__main__') for _ in range(2)]"
    environment = os.environ | {"PYTHONPATH": str(SCRIPTS)}
    watched = cli.start(*WATCH, "--save-every", 1 / 60, PYTHON, "-c", twice, "--dawdle", env=environment)
    wait_for_status("run", lambda status: status.step >= 12)
    cli.run("ctl", "run", "quit")
    watched.communicate()
    assert (watched.returncode, status().step < 100) == (75, True)
    *times, _ = (event.time for event in read_events(Path("run/events.jsonl"), Checkpoints))
    assert len(times) > 1 and all(later - earlier >= 1 for earlier, later in pairwise(times))


COMPILED = """
import json, sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.125))
compiled = torch.compile(model, backend="aot_eager", fullgraph=True)

def step(inputs):
    optimizer.zero_grad()
    loss = (compiled if sys.argv[1] == "model" else model)(inputs).square().mean()
    loss.backward()
    update()
    return loss

update = torch.compile(optimizer.step, backend="aot_eager") if sys.argv[1] == "update" else optimizer.step
step = torch.compile(step, backend="aot_eager") if sys.argv[1] == "step" else step
print(json.dumps([step(torch.randn(8, 4)).item() for _ in range(12)]))
"""


@pytest.mark.parametrize("part", ["model", "update", "step"])
def test_compiled(cli, part):
    watched, alone = (
        cli.run(*WATCH, PYTHON, "-c", COMPILED, part),
        cli.run(PYTHON, "-c", COMPILED, part, program=()),
    )
    assert watched.stdout == alone.stdout
    its_own = [line for line in watched.stderr.splitlines() if not line.startswith("tui-trainer:")]
    assert len(its_own) == len(alone.stderr.splitlines())  # the compiler has nothing to say about us
    assert curves()["train/loss"] == by_step(json.loads(alone.stdout))
    assert curves()["lr"] == by_step([0.125] * 12)


LOGGING = """
import sys, numpy, tensorboardX, torch, wandb
from torch.utils.tensorboard import SummaryWriter
import tui_trainer
wandb.init(mode="disabled")
writer, other = SummaryWriter("a"), tensorboardX.SummaryWriter("b")
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.5)
for epoch in range(3):
    for _ in range(2):
        weight.sum().backward()
        optimizer.step()
    writer.add_scalar("Loss/val", torch.tensor(3.0 - epoch), epoch)
    writer.add_scalars("pair", {"left": numpy.float32(epoch)}, epoch)
    other.add_scalar(tag="lr", scalar_value=7, global_step=epoch)
    wandb.log({"deep": {"name": epoch}, "words": "no number", "row": torch.ones(3)})
    tui_trainer.log({"mine": epoch})
"""


def test_what_the_script_logs_itself(cli):
    cli.run(*WATCH, PYTHON, "-c", LOGGING)
    epochs = {2: 0, 4: 1, 6: 2}
    assert {name: row for name, row in curves().items() if name not in ("train/loss", "lr", "grad_norm")} == {
        "Loss/val": {2: 3, 4: 2, 6: 1},
        "pair/left": epochs,
        "script/lr": {2: 7, 4: 7, 6: 7},
        "deep/name": epochs,
        "mine": epochs,
    }
    assert (status().best.name, status().best.step) == ("Loss/val", 6)
