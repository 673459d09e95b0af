import re

from tests.support.training import small_job, train


def rows(command, run):
    return dict(
        re.split(r"  +", line, maxsplit=1) for line in command("status", run.path).stdout.splitlines()
    )


def test_it_lists_what_was_changed_by_hand(command):
    assert not rows(command, train(small_job())).keys() & {"rate factor", "set live"}
    steered = train(small_job(), run_dir="run", at={2: ["lr 0.5x", "set train.epochs=2"]})
    expected = {"lr": "0.005", "rate factor": "0.5x", "set live": "train.epochs=2"}
    assert expected.items() <= rows(command, steered).items()
