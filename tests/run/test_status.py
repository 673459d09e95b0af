import json

import pytest

from tests.support.training import small_job, train
from tui_trainer.cli.main import run_command
from tui_trainer.run.events import CheckpointInfo, Checkpoints, StateChanged
from tui_trainer.run.outcome import THE_REPLAY, diverged, failed, finished, left_by, stopped_by
from tui_trainer.run.status import Status, read_snapshot


def test_exit_codes():
    codes = [left_by(source).exit_code for source in ("SIGINT", "SIGTERM", "key", "quit_after_minutes")]
    assert codes == [130, 143, 75, 75]


def test_pinning_an_older_checkpoint_does_not_make_it_the_newest():
    status = Status(step=14)
    for step in (6, 12, 6):
        info = CheckpointInfo(step, epoch=0, time=0, size=0, healthy=True, pinned=True, best_step=None)
        status.apply(Checkpoints(step=step, saved=[info], removed=[], best_step=None))
    assert status.checkpoint_step == 12


ENDINGS = [
    finished("limit", "reached the limit of 3 epochs"),
    finished("target", "val/loss reached its target of 0.1"),
    finished("patience", "stopped early: no better val/loss in 2 evaluations (stop.patience)"),
    finished("min_lr", "the scheduler's rate fell to 1e-6 (stop.min_lr)"),
    stopped_by("key"),
    *map(left_by, ("ctl", "SIGTERM", "quit_after_minutes", THE_REPLAY)),
    diverged("10 steps in a row were skipped"),
    failed("ValueError: stopped by nothing"),
]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_run_of_the_first_release_tells_why_it_ended_too(folder, ending):
    folder.status_file.write_text(json.dumps({"format": 1, "state": ending.state, "reason": ending.reason}))
    (from_journal := Status()).apply(StateChanged(state=ending.state, reason=ending.reason))
    for status in (read_snapshot(folder), from_journal):
        assert (status.ended_by, status.actions) == (ending.ended_by, ())


@pytest.mark.parametrize(
    ("overrides", "at", "ended_by"),
    [
        ([], {}, "limit"),
        (["stop.target=100"], {}, "target"),
        ([], {2: "stop"}, "stop"),
        ([], {2: "quit"}, "quit"),
        (["quit_after_minutes=1e-9"], {}, "quit_after_minutes"),
        (["model.dropout=7"], {}, "error"),
    ],
)
def test_status_tells_why_a_run_ended(overrides, at, ended_by, capsys):
    train(small_job(), *overrides, run_dir="run", at=at, code=None)
    run_command(["status", "run", "--json"])
    status = json.loads(capsys.readouterr().out)
    assert (status["ended_by"], status["actions"]) == (ended_by, [])
