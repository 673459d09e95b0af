from pathlib import Path

import pytest

from tests.engine import delays
from tests.launch.distributed.support import plain_job
from tests.support.training import assert_identical, small_job
from tui_trainer.engine import timing
from tui_trainer.run.events import Profiled, Timing
from tui_trainer.run.timings import parts_of

pytestmark = pytest.mark.slow

DELAY = 0.25


def slow(name):
    return {"_target_": f"{Path(delays.__file__)}:{name}", "rank": 1, "seconds": DELAY}


@pytest.mark.parametrize(
    ("keys", "phase"),
    [
        ({"model": slow("SlowOnRank")}, "forward"),
        ({"callbacks": {"slow": slow("SlowCallbackOnRank")}}, "callbacks.slow"),
    ],
    ids=["forward", "callback"],
)
def test_a_slower_rank_is_named_and_the_wait_for_it_is_no_part_of_a_pass(two, monkeypatch, keys, phase):
    monkeypatch.setattr(timing, "_SECONDS_BETWEEN_REPORTS", 0)
    timings = two.train(plain_job(2, **keys) | {"train": {"steps": 8}}).events(Timing)

    def is_clear(one):
        """A busy machine may hold up any part of some steps."""
        seconds = {part.name: part.seconds for part in parts_of([one])}
        own = seconds["forward"] + seconds["backward"] + seconds["update"]
        return own < DELAY / 2 < seconds["ranks"] and (one.late_rank, one.late_in) == (1, phase)

    assert sum(map(is_clear, timings)) >= 2, timings


def test_a_profile_changes_no_number(two):
    run = two.train(small_job(), at={2: "profile 4"}, run_dir="profiled")
    assert [(ok, words.partition(";")[0]) for _, ok, words in run.answers()] == [(True, "profiled 4 steps")]
    assert (run.path / run.events(Profiled)[0].file).is_file()
    assert_identical(run, two.train(small_job(), run_dir="plain"))
