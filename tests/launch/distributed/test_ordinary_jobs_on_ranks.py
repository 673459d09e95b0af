"""On two ranks too, a job made of ordinary parts does what the plain loop does, and resumes exactly."""

import pytest

from tests.engine.ordinary import MODELS, assert_equals_plain_loop, config_of, draw_jobs
from tests.support.training import assert_identical

# Each rank has statistics of its own, for which one plain loop has no equivalent.
WITHOUT_STATISTICS = [model for model in MODELS if model not in ("batch_norm", "observer")]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("job", list(draw_jobs(20, seed=2, models=WITHOUT_STATISTICS)), ids=str)
def test_it_equals_a_plain_loop_and_itself_after_a_resume(two, job):
    config = config_of(job, ranks=2)
    unbroken = two.train(config, run_dir="unbroken")
    assert_equals_plain_loop(unbroken, job, ranks=2)
    two.train(config, run_dir="left", at={max(1, job.stop_step - 1): "quit"}, code=75)  # it takes a step
    assert_identical(two.train(config, run_dir="left"), unbroken)
