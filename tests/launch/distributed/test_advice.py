import re

from tests.launch.distributed.support import assert_alike, plain_job
from tests.support.training import train


def test_the_batch_size_that_is_said_to_fit_continues_the_run(two):
    two.train(plain_job(4), run_dir="run", at={1: "quit"}, code=75)
    override = re.search(r"data\.batch_size=\d+", train(None, resume="run", code=2).ending.reason)[0]
    assert_alike(train(None, override, resume="run"), train(plain_job(8)))
