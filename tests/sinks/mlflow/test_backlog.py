"""What is sent to MLflow, without MLflow."""

import pytest

from tests.support.training import small_job, train
from tui_trainer.sinks.mlflow.backlog import Backlog, read_state


def send(run):
    batches = Backlog(run.folder, read_state(run.folder)).batches()
    return [(point.step, point.name, point.value) for points in batches for point in points]


def numbers(run):
    return sorted((row.step, row.name, row.value) for row in run.history())


def go_back(run, step, *overrides, **options):
    return train(None, *overrides, resume=run.folder.checkpoint(step), **options)


def test_steps_that_were_undone_before_they_were_sent_are_left_out():
    run = train(small_job(), at={8: ["rewind 6", "lr 0.5x"], 9: ["eval", "eval"]})
    assert sorted(send(run)) == numbers(run)
    assert send(run) == []


def test_steps_that_are_trained_again_are_sent_only_where_they_differ():
    run = train(small_job(), at={10: "quit"}, code=75)
    sent = send(run)
    go_back(run, 6, at={8: "lr 0.5x"})
    sent += send(run)
    assert len(sent) == len(set(sent)) and set(numbers(run)) <= set(sent)
    assert [step for step, name, _ in sent if name == "lr"] == [*range(1, 11), *range(9, 19)]


def test_undone_steps_that_were_never_sent_do_not_pass_for_sent():
    run = train(small_job(), at={11: "quit"}, code=75)
    go_back(run, 6, at={8: "quit"}, code=75)
    sent = send(run)
    train(None, resume=run.path)
    assert sorted(sent + send(run)) == numbers(run)


def test_the_steps_of_points_that_were_sent_and_then_undone_are_named():
    def undone():
        return Backlog(run.folder, read_state(run.folder)).undone_steps

    run = train(small_job(), at={8: "rewind 6", 10: "quit"}, code=75)
    send(run)
    assert undone() == ""  # the server never had them
    go_back(run, 6, at={13: "quit"}, code=75)
    assert undone() == "7-10"
    send(run)
    go_back(run, 12)
    send(run)
    assert undone() == "7-10, 13"


def test_a_backlog_that_is_being_followed_notices_a_rewind():
    run = train(small_job(), at={10: "quit"}, code=75)
    backlog = Backlog(run.folder, read_state(run.folder))
    points = [point for points in backlog.batches() for point in points]
    go_back(run, 6)
    points += [point for points in backlog.batches() for point in points]
    assert sorted((point.step, point.name, point.value) for point in points) == numbers(run)
    assert backlog.undone_steps == "7-10"


def test_a_batch_that_failed_comes_again_with_the_same_times():
    run = train(small_job())
    with pytest.raises(ConnectionError):
        for first in Backlog(run.folder, read_state(run.folder)).batches():
            raise ConnectionError(first)
    assert next(Backlog(run.folder, read_state(run.folder)).batches()) == first
