"""`memory.split`, and what becomes of a run that runs out of memory."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.callbacks.tools import assert_equal, near, refusal
from tests.engine.jobs import replay
from tests.engine.plain import assert_same_weights, batches, plain_job, sgd
from tests.engine.scarce import scarce
from tests.engine.scarce import step as scarce_step
from tests.support.training import assert_identical, part, small_job, train


def job(split="auto", **keys):
    """Three epochs of three steps, the last of which has 6 samples."""
    config = small_job(memory={"split": split}, **keys)
    return config | {"data": config["data"] | {"batch_size": 8}}


def test_pieces_equal_the_hand_written_loop_also_through_batchnorm():
    config, twin = plain_job(batch_norm=True, data={"batch_size": 7, "drop_last": True}, memory={"split": 3})
    run, optimizer = train(config, "precision=fp64"), sgd(twin.double())
    for inputs, labels in [*batches(size=7)][:3] * 3:
        optimizer.zero_grad()
        for some, theirs in zip(inputs.tensor_split(3), labels.tensor_split(3), strict=True):
            (cross_entropy(twin(some.double()), theirs) * len(some) / 7).backward()
        optimizer.step()
    assert_same_weights(run, twin, 1e-12)
    assert run.log.count("BatchNorm now sees 3 samples at a time, not the batch's 7") == 1


def test_pieces_weigh_by_their_counts_in_training_and_evaluation():
    def of_some(model, batch, context):
        output, labels = model(batch[0]), batch[1].masked_fill(batch[1] == 0, -100)
        count = (labels >= 0).sum()
        return {"loss": cross_entropy(output, labels, reduction="sum") / count.clamp(min=1), "count": count}

    config = job(1, model=part("net"), step=of_some, metrics=[], precision="fp64")
    whole, cut = train(config, run_dir="whole"), train(config, "memory.split=5", run_dir="cut")
    torch.testing.assert_close(cut.weights(), whole.weights(), rtol=0, atol=1e-9)
    for name in ("train/loss", "val/loss", "grad_norm"):
        assert cut.values(name) == near(whole.values(name))
    assert "BatchNorm" not in cut.log


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_running_out_ends_as_a_run_that_was_split_from_that_step_on(where, accumulate):
    keys = {"callbacks": {"counter": scarce("Counter")}, "train": {"epochs": 3, "accumulate": accumulate}}
    run = train(job(step=scarce(fits=2, since=6, where=where), **keys), run_dir="auto")
    roomy = job(1, step=scarce(fits=8), **keys)
    train(roomy, at={5: "quit"}, code=75)
    by_hand = train(roomy, "memory.split=4")
    assert_identical(run, by_hand)
    assert run.log.count("out of memory at step 6") == 2 and "cut into 4 pieces from here on" in run.log
    assert_identical(by_hand, replay(by_hand))


def test_a_resume_and_a_rewind_from_before_it_and_a_replay_stay_exact():
    config = job(step=scarce(fits=4, since=5), checkpoint={"keep": None})
    whole = train(config, run_dir="whole")
    train(config, at={7: "quit"}, code=75)
    resumed = train(None, resume=train(config, at={8: "quit"}, code=75).folder.checkpoint(3))
    rewound = train(config, run_dir="rewound", at={7: "rewind 3"})
    for run in (resumed, rewound, replay(whole)):
        assert_identical(whole, run)
    assert resumed.log.count("out of memory") == rewound.log.count("out of memory") == 1
    assert "out of memory" not in replay(whole, "again").log


def test_an_evaluation_splits_for_itself_and_leaves_training_as_it_was():
    run = train(job(step=scarce(fits=1, since=6, where="evaluation")), run_dir="auto")
    roomy = train(job(1, step=scarce(fits=8)))
    assert_equal(run.weights(), roomy.weights())
    for name in ("val/loss", "val/accuracy"):
        assert run.values(name) == near(roomy.values(name))
    assert "out of memory at step 6: evaluation batches are cut into 8 pieces" in run.log
    assert_identical(run, replay(run))


@pytest.mark.parametrize(
    ("split", "where", "said", "unsaid"),
    [
        (1, "forward", "What would help: memory.split=auto, memory.recompute", "smallest"),
        (2, "backward", "memory.split=auto", "smallest"),
        (
            "auto",
            "forward",
            "the smallest piece of a batch does not fit. What would help: memory.recompute",
            "=auto",
        ),
    ],
)
def test_where_splitting_cannot_help_the_run_saves_and_names_the_keys(split, where, said, unsaid):
    fits = 0

    def step(model, batch, context):
        return scarce_step(model, batch, context, fits, since=5, where=where)

    config = job(split, step=step, train={"epochs": 3, "accumulate": 1})
    run = train(config, code=1)
    assert run.status.reason.startswith("out of memory") and said in run.status.reason
    assert unsaid not in run.status.reason
    assert run.checkpoint()["step"] == 4
    fits = 8
    resumed = train(config, "memory.split=2" if split == 2 else "memory.split=1")
    assert_identical(resumed, train(job(2 if split == 2 else 1, step=step), run_dir="unbroken"))


def test_a_number_in_the_batch_is_warned_of():
    config = job(2)
    config["data"] |= {"collate": lambda samples: [*torch.utils.data.default_collate(samples), len(samples)]}
    assert train(config).log.count("gets batch[2] as it is") == 1


def test_a_batch_that_cannot_be_cut_is_refused_at_the_first_step():
    def collate(samples):
        return [*torch.utils.data.default_collate(samples), torch.ones(3, 3)]

    config = job()
    config["data"] |= {"collate": collate}
    assert "batch[2] has the shape [3, 3], with no row for each" in refusal(config)


@pytest.mark.parametrize("value", ["0", "1.5", "half", "true"])
def test_a_bad_number_of_pieces_is_refused(value):
    assert "memory.split: must be" in refusal(job(), f"memory.split={value}")
