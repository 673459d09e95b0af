"""Other people's code gives on two ranks what it gives on one."""

from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

from tests.launch.distributed.support import assert_alike, plain_job
from tests.support.training import assert_identical, train

ORDINARY = Path(__file__).parents[2] / "engine/ordinary_parts.py"


def named(name, file=ORDINARY, **arguments):
    return {"_target_": f"{file}:{name}", **arguments}


def test_released_parameters_a_frozen_part_and_an_optimizer_with_modes(two):
    def job(batch_size):
        return plain_job(
            batch_size,
            model=named("model", kind="frozen_part", first_frozen=True),
            optimizer=named("TwoPoints", lr=0.1),
            callbacks={"release": named("ReleaseThenFreeze")},
        )

    together = two.train(job(3), run_dir="two")
    assert_alike(together, train(job(6), run_dir="one"))
    for step in (5, 10):
        two.train(job(3), run_dir="broken", at={step: "quit"}, code=75)
    assert_identical(two.train(job(3), run_dir="broken"), together)


def per_pixel(model, batch, context):
    return {"loss": cross_entropy(model(batch[0]), batch[1]), "count": len(batch[1]) * 512 * 512}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_fp16_with_a_large_count_skips_no_more_steps_than_on_one_rank(two, accumulate):
    def job(batch_size):
        config = plain_job(batch_size, precision="fp16", step=named("per_pixel", __file__), metrics=[])
        return config | {"train": {"epochs": 3, "accumulate": accumulate}}

    together, alone = two.train(job(3), run_dir="two"), train(job(6), run_dir="one")
    assert together.status.skipped_steps <= alone.status.skipped_steps + 1 < together.status.step
    two.train(job(3), run_dir="broken", at={2: "quit"}, code=75)
    assert_identical(two.train(job(3), run_dir="broken"), together)


def needing_gradients(model, batch, context):
    loss = cross_entropy(model(batch[0]), batch[1])
    torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    return loss


@pytest.mark.slow
def test_a_step_that_needs_gradients_in_evaluation_loses_nothing(two):
    run = two.train(plain_job(step=named("needing_gradients", __file__), metrics=[]), code=None)
    assert "torch.enable_grad()" in run.ending.reason
    assert run.checkpoint()["step"] == run.status.step > 0
