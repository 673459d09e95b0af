"""Several ranks give the numbers of one process with the whole batch."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from tests.launch.distributed import parts
from tests.launch.distributed.support import assert_alike, notes, part, plain_job
from tests.support import parts as common
from tests.support import training
from tests.support.training import train
from tui_trainer.engine.parallel.distributed import DistributedRanks
from tui_trainer.run.events import Diagnosed, Skipped

FROZEN = {"first": {"match": "0.*", "frozen_until_epoch": 2}}
CASES = {
    "plain": {"train": part("numbered", count=70)},
    "a last batch of one sample": {"train": part("numbered", count=33)},
    "tokens": {"step": part("by_tokens"), "metrics": []},
    "a stream": {"train": part("NumberedStream", count=37), "val": part("NumberedStream", count=5)},
    "a group that thaws": {"groups": FROZEN},
    "sparse gradients": {"model": part("Lookup"), "optimizer": {"_target_": "SGD", "lr": 0.1}},
    "synchronised BatchNorm": {
        "model": training.part("net", batch_norm=True),
        "distributed": {"sync_batchnorm": True},
    },
    "a synchronised subclass of BatchNorm, in a group by its type": {
        "model": part("with_own_norm"),
        "groups": {"norms": {"types": ["BatchNorm1d"], "lr_scale": 0.5}},
        "distributed": {"sync_batchnorm": True},
    },
    "LBFGS": {"optimizer": {"_target_": "LBFGS", "max_iter": 2, "lr": 0.1}, "precision": "fp64"},
}


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_at_batch_8_match_one_at_batch_16(two, case):
    assert_alike(two.train(plain_job(8, **CASES[case])), train(plain_job(16, **CASES[case])))


@pytest.mark.slow
def test_synchronised_batchnorm_can_be_compiled(two):
    keys = CASES["synchronised BatchNorm"]
    assert_alike(two.train(plain_job(8, compile=True, **keys)), train(plain_job(16, **keys)))


def test_accumulation_and_clipping_match_one_whole_batch(two):
    keys = {"train": part("numbered", count=41), "step": part("by_tokens"), "metrics": []}
    together = two.train(plain_job(3, **keys), "train.accumulate=3", "train.clip_norm=0.3")
    assert_alike(together, train(plain_job(18, **keys), "train.clip_norm=0.3"))


def test_a_step_takes_one_collective_for_gradients_and_one_for_all_else(two, tmp_path):
    witness = {"witness": part("Witness", directory=str(tmp_path))}
    config = plain_job(2, part("numbered", count=96), callbacks=witness)
    run = two.train(config, "train.accumulate=3", "train.epochs=1", at={3: ["lr 0.5x", "save"]})
    assert [ok for _, ok, _ in run.answers()] == [True, True]
    for rank in (0, 1):
        counts = [state["collectives"] for state in notes(tmp_path, rank)]
        assert len(counts) == 8
        assert {(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(counts)} == {(1, 1)}


@pytest.mark.parametrize("count", [5, 1])
def test_each_sample_counts_once(two, tmp_path, count):
    metrics = ["accuracy", part("Correct")]
    samples = part("numbered", count=count)
    config = plain_job(
        2, samples, samples, step=part("noting_samples", directory=str(tmp_path)), metrics=metrics
    )
    run = two.train(config, "train.epochs=1")

    model, (inputs, labels, *_) = common.net(), parts.numbered(count).tensors
    model.load_state_dict(run.weights())
    correct, figures = int((model(inputs).argmax(1) == labels).sum()), run.status.metrics
    assert figures["val/first"] == pytest.approx(1 / count)
    assert figures["val/loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(model(inputs), labels).item()
    )
    assert figures["val/accuracy"] == pytest.approx(correct / count)
    assert figures["val/correct"] == correct


@pytest.mark.slow
@pytest.mark.parametrize("count", [9, 1])
def test_torchmetrics_objects_count_each_sample_once(two, count):
    names = ("MulticlassStatScores", "MulticlassAveragePrecision")  # the one keeps sums, the other lists
    metrics = [{"_target_": f"torchmetrics.classification.{name}", "num_classes": 3} for name in names]
    keys = {"val": part("numbered", count=count), "metrics": metrics}
    assert_alike(two.train(plain_job(2, **keys)), train(plain_job(4, **keys)))


@pytest.mark.slow
def test_fewer_samples_than_ranks(three):
    samples = part("numbered", count=2)
    assert_alike(three.train(plain_job(1, samples, samples)), train(plain_job(3, samples, samples)))


@pytest.mark.parametrize("synchronised", [False, True])
def test_a_nan_on_one_rank_is_skipped_by_all_and_traced_to_it(two, tmp_path, synchronised):
    config = plain_job(
        4,
        part("numbered", poisoned=11),
        model=training.part("net", batch_norm=True),
        callbacks={"witness": part("Witness", directory=str(tmp_path))},
        distributed={"sync_batchnorm": synchronised},
    )
    run = two.train(config, "data.shuffle=false", "train.epochs=1")
    first, second = (
        [(state["applied"], state["weights"]) for state in notes(tmp_path, rank)] for rank in (0, 1)
    )
    assert first == second
    assert [applied for applied, _ in first] == [True, False, True]
    assert first[0][1] == first[1][1]
    assert [event.step for event in run.events(Skipped)] == [2]
    (diagnosed,) = run.events(Diagnosed)
    assert "rank 1" in diagnosed.text and diagnosed.samples == [11]
    assert (run.path / diagnosed.file).exists()
    assert all(tensor.isfinite().all() for tensor in run.weights().values())


def test_a_nan_in_one_ranks_backward_is_traced_to_it_although_all_get_its_gradient(two):
    config = plain_job(4, step=part("failing_backward"), metrics=[])
    found = two.train(config, "data.shuffle=false").status.diagnosis
    assert (found.place, found.samples) == ("gradient", [11])
    assert "rank 1" in found.text and "SqrtBackward" in found.text


def test_a_step_that_talks_to_the_other_ranks_is_not_left_waiting_by_a_diagnosis(two):
    config = plain_job(4, part("numbered", poisoned=11), step=part("pooling"), metrics=[])
    run = two.train(config, "data.shuffle=false", "distributed.timeout_minutes=0.2")
    assert run.status.skipped_steps == 3
    assert "talks to the other ranks" in run.status.diagnosis.text
    training.assert_identical(run, two.train(config, "data.shuffle=false", "nan.diagnose=false"))


def test_one_large_value_does_not_enlarge_the_collective_of_all_later_steps(monkeypatch):
    sizes = []

    def gather_bytes(_, data, size):
        sizes.append(size)
        return [memoryview(data[:size])]

    monkeypatch.setattr(DistributedRanks, "_gather_bytes", gather_bytes)
    ranks = DistributedRanks(None, SimpleNamespace(rank=lambda: 0, size=lambda: 1), 0, None, None, None)
    for value in [0, bytes(100_000), *range(1000)]:
        assert ranks.gather(value) == [value]
    assert len(sizes) == 1003 and sizes[-1] == sizes[0] < sizes[3]


def test_unused_parameters_are_a_setting(two, tmp_path):
    witness = {"witness": part("Witness", directory=str(tmp_path))}
    config = plain_job(2, part("numbered", poisoned=11), model=part("Branches"), callbacks=witness)
    config["optimizer"] = {"_target_": "AdamW", "lr": 0.1}
    run = two.train(config, "distributed.find_unused_parameters=true", "checkpoint.keep=null")
    first, second = ([state["weights"] for state in notes(tmp_path, rank)] for rank in (0, 1))
    assert first == second and run.status.skipped_steps == 3
    before = run.checkpoint(0)["model"]
    changed = [not torch.equal(before[name], tensor) for name, tensor in run.weights().items()]
    assert changed == [True] * 4 + [False] * 2


def test_rank_0_builds_the_data_first(two, tmp_path):
    two.train(plain_job(train=part("downloaded", directory=str(tmp_path))), "train.epochs=1")
    assert (notes(tmp_path, 0), notes(tmp_path, 1)) == ([True], [False])


@pytest.mark.slow
def test_a_download_may_take_longer_than_the_time_out(two, tmp_path):
    two.train(plain_job())  # so that loading torch's optimizers does not count
    config = plain_job(train=part("downloaded", directory=str(tmp_path), seconds=7))
    assert two.train(config, "distributed.timeout_minutes=0.1").status.state == "finished"


@pytest.mark.gpu
def test_two_gpus_match_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    keys = CASES["synchronised BatchNorm"] | {"device": "cuda"}
    assert_alike(train(plain_job(8, devices=2, **keys)), train(plain_job(16, **keys)))
