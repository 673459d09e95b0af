import math
import random
from array import array

import numpy as np
import pytest

from tests.dashboard.fakes import FakeRun
from tui_trainer.dashboard.chart.curves import XAxis
from tui_trainer.dashboard.data import series
from tui_trainer.dashboard.data.detail import Detail, nearest_value
from tui_trainer.dashboard.data.history import History
from tui_trainer.dashboard.data.series import CAPACITY, COUNT, FIRST, HIGH, LAST, LOW, TOTAL, Series
from tui_trainer.run.events import Scalars
from tui_trainer.run.names import main_metric
from tui_trainer.run.read.history import history as exported


def read(run):
    history = History(run)
    history.read(math.inf)
    return history


def test_a_summary_is_bounded_and_keeps_a_spike_in_a_million():
    values = np.random.default_rng(0).random(1_000_000)
    values[654_321] = 99.0
    summary = Series()
    for start in range(0, len(values), 30_000):
        part = values[start : start + 30_000]
        summary.extend(array("d", range(start, start + len(part))), array("d", part.tobytes()))
        assert summary.buckets.shape[1] <= CAPACITY
    for bucket in summary.buckets.T:
        part = values[int(bucket[FIRST]) : int(bucket[LAST]) + 1]
        assert (bucket[LOW], bucket[HIGH], bucket[COUNT]) == (part.min(), part.max(), len(part))
    assert summary.buckets[COUNT].sum() == len(values)
    assert summary.buckets[HIGH].max() == 99.0


@pytest.mark.parametrize("seed", range(8))
def test_after_any_rewinds_the_curves_are_those_of_the_export(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(series, "CAPACITY", 16)  # so that buckets span the cuts
    chance = random.Random(seed)
    run = FakeRun(tmp_path / "run").start().save()
    following = History(run)
    for _ in range(25):
        if chance.random() < 0.25:
            run.rewind(chance.choice(run.folder.checkpoint_steps()))  # also to a line that was abandoned
        else:
            run.log({"a": [chance.random() for _ in range(chance.randint(1, 70))]}).save()
            run.evaluate({"val/a": chance.random()})
        following.read(math.inf)
    rows = list(exported(run.folder.journal))
    for history in (following, read(run)):
        for name in ("a", "val/a"):
            values = {row.step: row.value for row in rows if row.name == name}
            assert history.buckets(name)[COUNT].sum() == len(values)
            for bucket in history.buckets(name).T:
                part = [value for step, value in values.items() if bucket[FIRST] <= step <= bucket[LAST]]
                assert (bucket[LOW], bucket[HIGH]) == (min(part), max(part))
                assert bucket[TOTAL] == pytest.approx(sum(part))


def test_a_rewind_keeps_the_abandoned_curve_and_drops_its_epochs(run):
    history = read(run.rewind(100))
    assert [row.epoch for row in history.facts.epochs] == [1]
    assert sorted(history.facts.checkpoints) == [100]
    assert history.abandoned[0]["train/loss"][LAST, -1] == 300
    assert history.marks["rewind"].buckets[FIRST].tolist() == [100]


def test_a_plain_resume_abandons_nothing(run):
    history = read(run.rewind(300, "resume"))
    assert not history.abandoned
    assert history.marks["resume"].buckets[FIRST].tolist() == [300]


def test_zooming_in_reads_exact_values_also_as_they_come(tmp_path):
    run = FakeRun(tmp_path / "run").start()
    for start in range(1, 50_001, 500):
        steps = range(start, start + 500)
        run.log({"a": [1 / step for step in steps], "rare": [None if step % 7 else step for step in steps]})
    history = read(run)
    assert history.series["a"].stride >= 16
    assert nearest_value(history, "a", 31_337) == (31_337, 1 / 31_337)
    assert nearest_value(history, "rare", 31_337) == (31_339, 31_339)

    detail = Detail(history, "a", 49_900, 50_002)
    detail.read(math.inf)
    run.log({"a": [1 / 50_001, 1 / 50_002, 0.5]})
    history.read(math.inf)
    detail.read(math.inf)
    assert detail.series.buckets[LOW].tolist() == [1 / step for step in range(49_900, 50_003)]


def test_values_that_were_logged_now_and_then_keep_their_steps(tmp_path):
    run = FakeRun(tmp_path / "run").start().log({"a": [1.0, 2.0]})
    run.step, rest = 20, {"epoch": 1, "samples": 0, "started": 0.2, "ended": 2.0}
    run.emit(Scalars(first_step=3, steps=[3, 10, 20], columns={"a": [3.0, 10.0, 20.0]}, **rest))
    history = read(run.log({"a": [21.0]}))
    assert history.buckets("a")[[FIRST, LOW]].tolist() == [[1, 2, 3, 10, 20, 21]] * 2
    assert nearest_value(history, "a", 12) == (10, 10.0)


def test_the_cursor_reads_a_nan_as_a_nan(run):
    _, value = nearest_value(read(run.log({"train/loss": [1.0, math.nan, 1.0]})), "train/loss", 302)
    assert math.isnan(value)


def test_steps_become_epochs_and_seconds(run):
    history = read(run.log({"train/loss": [1.0] * 50}))
    assert XAxis(history, "epoch").at(350) == pytest.approx(3.5)
    assert XAxis(history, "time").at(125) == pytest.approx(12.5)
    assert XAxis(history, "time").step_at(12.5) == 125


def test_a_job_without_accuracy_shows_its_own_metric():
    assert main_metric(["train/loss", "val/f1", "val/accuracy"], "val/f1") == "accuracy"
    assert main_metric(["train/loss", "train/kl", "val/mAP"], "val/mAP") == "mAP"
    assert main_metric(["lr", "train/loss", "val/mae"], "val/loss") == "mae"
    assert main_metric(["lr", "train/loss"], "train/loss") is None
