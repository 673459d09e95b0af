"""A step that goes wrong is skipped, counted, and changes nothing."""

import math
from pathlib import Path

import pytest
import torch

from tests.engine.jobs import EVERY_STEP, fault, fragile, planted, scaled
from tests.support.training import assert_identical, small_job, train
from tui_trainer.run.events import Diagnosed, Skipped

NAN_AT_STEP_3 = {
    "sample": (planted(fault("points", nan=[9])), "loss"),
    "infinite sample": (planted(fault("points", inf=[9])), "loss"),
    "backward only": (planted(fault("points", marked=[9]), fault("Net", fault="backward")), "gradient"),
    "replaced buffers": (planted(fault("points", nan=[9]), fault("Averaging")), "loss"),
    "large gradient": (scaled({3: 1e6}, nan={"max_grad_norm": 1000}), "norm"),
}


def assert_same_training_state(one, other):
    torch.testing.assert_close(one["model"], other["model"], rtol=0, atol=0)
    states = (checkpoint["state"]["optimizer"]["state"] for checkpoint in (one, other))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def skips(run):
    return [(skip.step, skip.cause, skip.in_a_row) for skip in run.events(Skipped)]


@pytest.mark.parametrize("case", NAN_AT_STEP_3)
def test_a_skipped_step_leaves_weights_buffers_and_optimizer_as_they_were(case):
    config, cause = NAN_AT_STEP_3[case]
    run = train(config | {"checkpoint": EVERY_STEP}, "train.clip_norm=1", "train.steps=5")
    assert_same_training_state(run.checkpoint(2), run.checkpoint(3))
    with pytest.raises(AssertionError):
        assert_same_training_state(run.checkpoint(3), run.checkpoint(4))
    assert skips(run) == [(3, cause, 1)]
    assert (run.status.skipped_steps, getattr(run.status.skips, cause), run.status.skips.in_a_row) == (
        1,
        1,
        0,
    )


def test_a_nan_in_one_batch_skips_its_whole_window():
    run = train(planted(fault("points", nan=[13]), checkpoint=EVERY_STEP), "train.accumulate=2")
    assert_same_training_state(run.checkpoint(1), run.checkpoint(2))
    assert [found.samples for found in run.events(Diagnosed)] == [[13]]


def test_the_schedule_moves_on_and_the_epochs_figures_stay_finite():
    config = small_job(scheduler={"_target_": "OneCycleLR", "max_lr": 0.01})
    clean = train(config, "name=clean")
    config["data"] |= {"train": fault("points", nan=[9])}
    run = train(config)
    assert run.values("lr") == clean.values("lr")
    assert run.status.skipped_steps == sum(map(math.isnan, run.values("train/loss").values())) == 3
    assert all(map(math.isfinite, run.values("val/loss").values()))
    assert "nan" not in run.folder.epochs.read_text()


def test_only_an_unbroken_streak_ends_the_run():
    run = train(scaled(dict.fromkeys([2, 3, 5, 6, 8, 9, 10], "nan"), nan={"max_in_a_row": 3}), code=3)
    assert [count for _, _, count in skips(run)] == [1, 2, 1, 2, 1, 2, 3]
    assert (run.status.state, run.status.step, run.status.skipped_steps) == ("diverged", 10, 7)
    assert "3 steps in a row" in run.status.reason
    assert not run.folder.model.exists()


def test_a_streak_goes_on_across_a_resume():
    config = scaled(dict.fromkeys([2, 3, 4], "nan"), nan={"max_in_a_row": 3})
    train(config, at={3: "quit"}, code=75)
    run = train(config, code=3)
    assert (run.status.step, run.status.skipped_steps, len(run.events(Diagnosed))) == (4, 3, 1)


def test_nan_checkpoints_never_rotate_out_the_last_good_one():
    config = fragile([8], 0, checkpoint={"every_steps": 1, "keep": 1}, nan={"max_in_a_row": 7})
    run = train(config, code=3)
    good = run.checkpoint(7)
    assert good["info"]["healthy"] and all(weights.isfinite().all() for weights in good["model"].values())
    assert not run.checkpoint()["info"]["healthy"]
    assert math.isnan(run.values("val/loss")[12])
    assert torch.load(run.folder.best, weights_only=True)["step"] == 6


def test_a_last_update_that_ruins_the_weights_is_no_finish():
    run = train(fragile([18], 0), code=3)
    assert "not finite" in run.status.reason and not run.folder.model.exists()


def test_a_diverged_run_goes_on_from_its_healthy_checkpoint_at_a_lower_rate():
    config = fragile([8], 0.005, checkpoint=EVERY_STEP)
    train(config, run_dir="run", code=3)
    assert train(config, run_dir="run").ending is None
    run = train(config, "optimizer.lr=0.005", run_dir="run")
    assert_identical(run, train(config, "name=twin", at={7: "lr 0.5x"}))


def test_fp16_overflows_are_skipped_but_are_no_streak():
    run = train(scaled(dict.fromkeys(range(1, 19), 300), precision="fp16", checkpoint=EVERY_STEP))
    found = skips(run)
    assert found[:6] == [(step, "overflow", 0) for step in range(1, 7)]
    assert_same_training_state(run.checkpoint(0), run.checkpoint(6))
    assert run.checkpoint()["state"]["scale"]["value"] == 2**16 / 2 ** len(found)
    assert len(found) < 14 and not run.events(Diagnosed)


def test_fp16_skips_join_the_streak_once_the_scale_is_down_to_one():
    config = planted(
        fault("points", marked=list(range(22))), fault("Net", fault="backward"), precision="fp16"
    )
    run = train(config, "train.epochs=5", code=3)
    assert [cause for _, cause, _ in skips(run)] == ["overflow"] * 16 + ["gradient"] * 5
    assert [(found.step, found.name) for found in run.events(Diagnosed)] == [(17, "gate.gain")]


def test_anomaly_detection_fails_at_the_first_nan_and_names_the_line():
    config = planted(
        fault("points", marked=[9]), fault("Net", fault="backward"), nan={"detect_anomaly": True}
    )
    with pytest.warns(UserWarning, match=r"(?s)faults\.py.*\.sqrt\(\)"):
        run = train(config, code=1)
    assert run.status.step == 2 and "returned nan" in run.status.reason
    assert not torch.is_anomaly_enabled()


@pytest.mark.filterwarnings("ignore:Error detected")
def test_anomaly_detection_can_be_turned_on_in_a_running_job():
    config = planted(fault("points", marked=[9]), fault("Net", fault="backward"))
    run = train(config, at={1: "set nan.detect_anomaly=true"}, code=1)
    assert "returned nan" in run.status.reason and not torch.is_anomaly_enabled()


def test_the_unstable_example_diverges_and_with_rollbacks_rescues_itself():
    example = Path(__file__).parents[3] / "configs" / "unstable.yaml"
    assert train(example, "log.system=false", code=3).status.diagnosis.place != "unknown"
    rescued = train(example, "log.system=false", "nan.rollbacks=3").status
    assert rescued.rollbacks >= 1 and rescued.metrics["val/accuracy"] >= 0.95
