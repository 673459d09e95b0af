"""`distributed.shard` gives the numbers of one process, and all that a run can do still works."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from tests.launch.distributed.support import assert_alike, part, plain_job
from tests.launch.distributed.test_callbacks import job as job_with
from tests.support import parts as common
from tests.support.training import small_job, train
from tui_trainer.config import load_config
from tui_trainer.config.errors import ConfigError
from tui_trainer.engine.parallel import shardable
from tui_trainer.run.events import Diagnosed, Sample, Segment

pytestmark = pytest.mark.slow
SHARD = "distributed.shard=true"


def own(name, **arguments):
    return {"_target_": f"{Path(__file__).with_name('sharded_parts.py')}:{name}", **arguments}


def tied_job(batch_size, **keys):
    """On two ranks, the last batch of training and of evaluation leaves rank 1 without a sample."""
    return plain_job(batch_size, part("numbered", count=25), **{"model": own("Tied")} | keys)


@pytest.mark.parametrize(
    ("keys", "overrides"),
    [
        ({}, ["train.clip_norm=0.3", "train.clip_value=0.05", "train.accumulate=2"]),
        ({"step": part("by_tokens", _partial_=True), "metrics": []}, ["distributed.shard={types: Linear}"]),
        ({"loss": own("Tempered")}, ["final_weights=best", "monitor={name: train/loss, mode: max}"]),
        ({"model": own("in_place")}, ["precision=fp64"]),
        ({"model": own("on_meta")}, []),
        ({"groups": {"late": {"match": "blocks.0.*", "frozen_until_epoch": 2}}}, []),
        ({"model": own("partly_frozen"), "callbacks": {"release": own("Release", step=3)}}, []),
        ({"model": part("with_own_norm")}, ["distributed.sync_batchnorm=true", "data.drop_last=true"]),
        ({"memory": {"recompute": {"types": "Block"}}}, []),
        ({"memory": {"split": 3}}, ["train.accumulate=2"]),
        ({}, ["compile={backend: aot_eager}"]),
    ],
    ids=[
        "clipping",
        "counts",
        "loss",
        "in place",
        "meta",
        "frozen",
        "released",
        "batchnorm",
        "recompute",
        "split",
        "compiled",
    ],
)
def test_it_matches_one_process(two, keys, overrides):
    sharded = two.train(tied_job(4, **keys), SHARD, *overrides, run_dir="two")
    assert "shards" in sharded.checkpoint()
    assert_alike(sharded, train(tied_job(8, **keys), SHARD, *overrides, run_dir="one"))


def test_each_rank_holds_its_share_and_tied_weights_stay_tied(two):
    weights = two.train(small_job(model=own("Tied"), callbacks={"it": own("CheckShare")}), SHARD).weights()
    assert weights["first.weight"].data_ptr() == weights["last.weight"].data_ptr()


def test_bf16_is_close_to_ddp(two):
    config = tied_job(8, precision="bf16") | {"train": {"epochs": 1}}
    sharded, whole = two.train(config, SHARD, run_dir="sharded"), two.train(config, run_dir="whole")
    torch.testing.assert_close(sharded.weights(), whole.weights(), rtol=0, atol=1e-3)
    assert sharded.values("train/loss")[1] == whole.values("train/loss")[1]


def test_buffers_are_the_leaders_as_under_ddp(two):
    whole = two.train(tied_job(4, model=own("Centred")), run_dir="whole")
    for stride in (4, 0):  # NumPy's `a[None]` has the second, though it is not expanded
        config = tied_job(4, model=own("Centred", row_stride=stride))
        assert_alike(two.train(config, SHARD, run_dir=f"sharded-{stride}"), whole)


def test_a_figure_of_one_ranks_part_is_not_logged_as_the_whole(two):
    run = two.train(tied_job(4, callbacks={"it": own("LoggingAPart")}), SHARD, code=None)
    assert "norm is only this rank's part" in run.ending.reason


def test_nor_is_one_that_a_step_returns(two):
    run = two.train(tied_job(4, step=own("with_norm", _partial_=True), metrics=[]), SHARD, code=None)
    assert "the step's `norm` is made from this rank's part" in run.ending.reason


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("swaps", "must call the same layers in the same order"),
        ("generates", "to the end of the pass"),
        ("routes", "must use the same parameters in a pass"),
        ("clamps", "the forward pass changes blocks.1.up.weight"),
        ("decays", "the forward pass changes head.weight"),
    ],
)
def test_a_pass_that_would_hang_or_be_wrong_ends_the_run_with_the_reason(two, how, words):
    """It begins in a step's second pass, when all parameters have gradients already."""
    job = tied_job(4, model=own("Wayward", how=how, start=2))
    assert words in two.train(job, SHARD, "train.accumulate=2", code=None).ending.reason


def test_keys_and_a_rewind_act_as_under_ddp(two):
    script = {1: ["lr 0.5x", "save"], 3: ["eval", "pause", "continue", "pin 0"], 5: "rewind 2", 9: "stop"}
    config = tied_job(4) | {"train": {"epochs": 9}}
    sharded = two.train(config, SHARD, at=script, run_dir="sharded")
    whole = two.train(config, at=script, run_dir="whole")
    assert_alike(sharded, whole)
    assert sorted(answer[:2] for answer in sharded.answers()) == sorted(one[:2] for one in whole.answers())
    assert all(ok for _, ok, _ in sharded.answers())
    assert sharded.folder.checkpoint_steps() == whole.folder.checkpoint_steps()


def test_a_nan_on_one_rank_is_skipped_by_all_and_explained(two):
    def job(batch_size):
        return plain_job(batch_size, part("numbered", count=25, poisoned=11), model=own("Tied"))

    sharded = two.train(job(4), SHARD, run_dir="two")
    assert_alike(sharded, train(job(8), run_dir="one"))
    assert {(found.place, *found.samples) for found in sharded.events(Diagnosed)} == {("input", 11)}


def test_a_streak_of_nans_is_rolled_back(two):
    config = plain_job(step=part("failing_backward", _partial_=True), metrics=[], model=own("Tied"))
    run = two.train(config, SHARD, "nan.max_in_a_row=1", "nan.rollbacks=1", code=None)
    assert (run.status.state, run.events(Segment)[-1].cause) == ("diverged", "rollback")
    assert "only the forward pass is searched" in run.events(Diagnosed)[0].text


@pytest.mark.parametrize(
    "name", ["WeightNoise", "GradientNoise", "Probe", "Generate", "Initialise", "WarmStart", "Periodic"]
)
def test_a_callback_gives_what_it_gives_on_one_rank(two, tmp_path, name):
    torch.save(common.net().state_dict(), tmp_path / "start.pt")
    overrides = ["train.epochs=2", *(["callbacks.it.evaluation_batches=0"] if name == "Periodic" else [])]
    sharded = two.train(job_with(name, 7, tmp_path), SHARD, *overrides, run_dir="two")
    alone = train(job_with(name, 14, tmp_path), *overrides, run_dir="one")
    assert_alike(sharded, alone)
    assert [one.text for one in sharded.events(Sample)] == [one.text for one in alone.events(Sample)]


def test_a_model_on_the_meta_device_can_be_warm_started_and_initialised(two):
    start = train(tied_job(8), run_dir="start")
    callbacks = {
        "warm": {"_target_": "WarmStart", "path": str(start.path)},
        "head": {"_target_": "Initialise", "rules": [{"match": "head.weight", "init": "orthogonal_"}]},
    }
    sharded = two.train(tied_job(4, model=own("on_meta"), callbacks=callbacks), SHARD, run_dir="two")
    assert_alike(sharded, train(tied_job(8, callbacks=callbacks), run_dir="one"))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        pytest.param(
            {"groups": {"matrices": {"ndim": 2, "optimizer": {"_target_": "Muon"}}}},
            "Muon cannot work with distributed.shard: it needs whole matrices",
            marks=pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has none"),
        ),
        ({"callbacks": {"ema": "EMA"}}, "a sharded model cannot be copied"),
        ({"callbacks": {"it": own("Holding")}}, "still holds the old first.weight"),
    ],
    ids=["Muon", "EMA", "old parameters"],
)
def test_what_cannot_work_is_refused_before_training(two, keys, words):
    run = two.train(tied_job(4, **keys), SHARD, run_dir="run", code=2)
    assert words in run.ending.reason
    assert not run.path.exists()


def test_the_other_refusals_give_their_reasons():
    """Without ranks, which a refused launch would have to start anew."""
    config, linear = load_config([tied_job(4)]), nn.Linear(2, 2)
    with pytest.raises(ConfigError, match=r"memory\.split: cannot work with distributed\.shard"):
        shardable.check_settings(config.with_values({"memory.split": "auto"}))
    with pytest.raises(ConfigError, match=r"LBFGS cannot work .* as one vector"):
        shardable.check_optimizer(torch.optim.LBFGS(linear.parameters()), linear.weight, config)
    with pytest.raises(ConfigError, match="weight has sparse gradients"):
        shardable.check_parameters(nn.Embedding(2, 2, sparse=True), config)
    with pytest.raises(ConfigError, match="scale has no dimension to cut along"):
        shardable.check_parameters(nn.ParameterDict({"scale": torch.ones(())}), config)
    with pytest.raises(ConfigError, match="weight has a max_norm"):
        shardable.check_parameters(nn.Embedding(2, 2, max_norm=1), config)
    with (
        mock.patch.object(shardable, "is_sharded"),
        pytest.raises(ConfigError, match="has weights under old, which is no parameter's name"),
    ):
        linear.register_state_dict_post_hook(lambda _, state, *__: state.update(old=state.pop("bias")))
        shardable.check_state(linear, config)
    refused = train(tied_job(4, model=own("on_meta", forgetful=True)), code=2)
    assert "scale was built on the meta device, and nothing gave it values" in refused.ending.reason
