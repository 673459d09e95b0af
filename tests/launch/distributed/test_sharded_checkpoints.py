"""Checkpoints that all ranks write: whole or not at all, and for any number of ranks."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.launch.distributed.support import assert_alike, part
from tests.launch.distributed.test_sharding import SHARD, own, tied_job
from tests.support.training import Trained, assert_identical, train, write_config
from tui_trainer import Refusal, load
from tui_trainer.cli.main import run_command
from tui_trainer.engine.checkpoints.file import Damaged, read_checkpoint
from tui_trainer.run.events import Checkpoints

pytestmark = pytest.mark.slow
GPT = Path(__file__).parents[3] / "configs" / "gpt.py"


def gpt_job(batch_size, dropout=0.0, **keys):
    """The recipe's model: tied weights, an embedding that is read but never called, and its own optimizer."""
    sizes = {"vocab_size": 11, "block_size": 6, "layers": 2, "heads": 2, "width": 8}
    own_optimizer = {"_target_": {"_ref_": "model.configure_optimizers"}}
    return {
        "name": "gpt",
        "device": "cpu",
        "data": {"train": own("text", count=100), "val": own("text", count=13), "batch_size": batch_size},
        "model": {"_target_": f"{GPT}:GPT", "dropout": dropout, **sizes},
        "step": f"{GPT}:step",
        "optimizer": own_optimizer | {"lr": 1e-3, "weight_decay": 0.1, "betas": [0.9, 0.99]},
        "train": {"steps": 50, "clip_norm": 1.0},
        "checkpoint": {"every_steps": 10},
        "log": {"system": False},
    } | keys


def assert_tidy(run):
    """Each checkpoint has the shards that it names, and there are no others."""
    steps = run.folder.checkpoint_steps()
    named = {
        f"step-{step:08d}.shards/{name}" for step in steps for name in run.checkpoint(step).get("shards", ())
    }
    there = run.folder.checkpoints.glob("*.shards/*")
    assert {str(file.relative_to(run.folder.checkpoints)) for file in there} == named


def test_a_gpt_matches_one_process_and_resumes_on_any_number_of_ranks(two, three):
    alone = train(gpt_job(12), run_dir="alone")
    assert_alike(two.train(gpt_job(6), SHARD, run_dir="two"), alone)

    train(gpt_job(12), run_dir="run", at={3: "quit"}, code=75)
    two.train(gpt_job(6), SHARD, run_dir="run", at={12: "quit"}, code=75)
    three.train(gpt_job(4), SHARD, run_dir="run", at={22: "quit"}, code=75)
    train(gpt_job(12), SHARD, run_dir="run", at={32: "quit"}, code=75)
    two.train(gpt_job(6), SHARD, run_dir="run", at={42: "quit"}, code=75)
    run = two.train(gpt_job(6), run_dir="run")
    assert_alike(run, alone)
    assert "not exact" not in run.log
    assert run.checkpoint()["format"] == 1
    assert_tidy(run)


def test_kills_in_the_middle_of_saves_change_no_bit(two, cli, tmp_path):
    plan = [[10, 1, "shard", "kill"], [30, 0, "checkpoint", "kill"]]
    trouble = own("Trouble", plan=plan, directory=str(tmp_path / "marks"))
    config = gpt_job(6, dropout=0.1, callbacks={"trouble": trouble}, distributed={"shard": True})
    whole = two.train(config, run_dir="whole")
    (tmp_path / "marks").mkdir()
    for step, code in ((10, 1), (30, -9)):
        cli.run(write_config(config), "devices=2", "--run-dir", "run", code=code)
        assert Path(f"run/checkpoints/step-{step:08d}.shards").exists()
        assert max(Trained("run").folder.checkpoint_steps()) < step
    run = two.train(config, run_dir="run")
    assert_identical(run, whole)
    assert_tidy(run)


def test_one_ranks_full_disk_fails_the_save_for_all_and_training_goes_on(two, tmp_path):
    trouble = own("Trouble", plan=[[4, 1, "shard", "full"]], directory=str(tmp_path))
    run = two.train(tied_job(4, callbacks={"trouble": trouble}), SHARD, "checkpoint.keep=null")
    assert "checkpoints cannot be saved (No space left on device)" in run.log
    assert "saving works again" in run.log
    assert 4 not in run.folder.checkpoint_steps()
    assert_tidy(run)


@pytest.fixture(scope="module")
def finished(two, tmp_path_factory):
    """Its steps 4, 8 and 12 are saved, and the first is the best."""
    config = tied_job(4, monitor={"name": "train/loss", "mode": "max"}, distributed={"shard": True})
    return two.train(config, "checkpoint.keep=2", run_dir=tmp_path_factory.mktemp("sharded") / "run")


@pytest.fixture
def run(finished):
    return Trained(shutil.copytree(finished.path, "moved", symlinks=True))


def test_rotation_takes_the_shards_along_and_sizes_count_them(run):
    assert run.folder.checkpoint_steps() == [4, 8, 12]
    assert_tidy(run)
    files = [run.folder.checkpoint(12), *run.folder.checkpoints.glob("step-00000012.shards/*")]
    newest = [info for event in run.events(Checkpoints) for info in event.saved][-1]
    assert (len(files), newest.size) == (3, sum(file.stat().st_size for file in files))


def test_export_load_and_eval_give_the_whole_model(run, capsys):
    assert run_command(["export", "moved", "last.pt", "--weights", "last"]) == 0
    torch.testing.assert_close(torch.load("last.pt"), run.weights(), rtol=0, atol=0)
    torch.testing.assert_close(load(run.folder.last).state_dict(), run.weights(), rtol=0, atol=0)
    capsys.readouterr()
    assert run_command(["eval", "moved", "--weights", "best", "--json"]) == 0
    scored = json.loads(capsys.readouterr().out)["metrics"]["val/loss"]
    assert scored == pytest.approx(run.values("val/loss")[4], abs=1e-6)


def test_a_fork_brings_its_shards_and_the_best(two, run, finished):
    two.train(None, resume=run.folder.checkpoint(8), run_dir="fork", at={9: "quit"}, code=75)
    shutil.rmtree(run.path)
    fork = two.train(None, resume="fork")
    assert_identical(fork, finished)
    torch.testing.assert_close(*(load(one.folder.best).state_dict() for one in (fork, finished)))


def test_an_abandoned_checkpoint_keeps_its_shards(two, run, finished):
    two.train(None, resume=run.folder.checkpoint(4), at={5: "quit"}, code=75)
    (abandoned,) = run.folder.checkpoints.glob("abandoned/*/step-00000008.pt")
    assert_identical(two.train(None, resume=abandoned), finished)
    assert_tidy(run)


def test_a_signal_to_one_rank_saves_and_the_run_goes_on_exactly(two, finished, tmp_path):
    signalling = {"it": part("Mishap", what="SIGTERM", step=5, once=str(tmp_path / "once"))}
    config = tied_job(4, monitor={"name": "train/loss", "mode": "max"}, callbacks=signalling)
    left = two.train(config, SHARD, run_dir="run", code=143)
    assert left.checkpoint()["step"] == left.status.step >= 5
    assert_identical(two.train(config, SHARD, run_dir="run"), finished)


def test_a_deleted_run_is_rescued_with_its_best_shards(two, finished):
    keys = {"monitor": {"name": "train/loss", "mode": "max"}, "callbacks": {"it": own("Delete", step=7)}}
    run = two.train(tied_job(4, **keys), SHARD, run_dir="run")
    assert run.path.name == "run.rescued"
    assert_identical(run, finished)
    torch.testing.assert_close(*(load(one.folder.best).state_dict() for one in (run, finished)))


class Trojan:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[data.index(torch.load(file)["/model/head.weight"].numpy().tobytes())] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (flip_a_bit, "checksum does not match"),
        (Path.unlink, "is not whole: it needs step-00000012.shards/rank-1"),
        (lambda file: torch.save({"/model/head.weight": Trojan()}, file), "cannot be loaded safely"),
    ],
)
def test_a_damaged_shard_is_noticed_and_the_checkpoint_before_is_taken(run, damage, words):
    damage(*run.folder.checkpoints.glob("step-00000012.shards/rank-1-*"))
    with pytest.raises(Damaged, match=words):
        read_checkpoint(run.folder.last)
    assert "continuing from step 8" in train(None, "data.batch_size=8", "train.epochs=4", resume="moved").log
    assert not Path("executed").exists()


def test_frozen_shards_are_left_out_and_checked_on_any_number_of_ranks(two):
    def job(batch_size):
        keys = {"model": own("partly_frozen"), "callbacks": {"release": own("Release", step=7)}}
        return tied_job(batch_size, checkpoint={"trainable_only": True, "keep": None}, **keys)

    two.train(job(4), SHARD, run_dir="run", at={2: "quit"}, code=75)
    assert "blocks.0.up.weight" not in Trained("run").checkpoint()["model"]
    with pytest.raises(Refusal, match="does not have the values that were trained with"):
        load("run", "seed=1")
    train(job(8), run_dir="run", at={5: "quit"}, code=75)
    run = two.train(job(4), SHARD, run_dir="run", at={9: "rewind 3"})
    assert ("rewind 3", True, "back at step 3") in run.answers()
    assert_alike(run, train(job(8), "checkpoint.trainable_only=false", run_dir="alone"))
