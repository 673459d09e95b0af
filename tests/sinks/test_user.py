import threading

import pytest
import torch

from tests.support.training import small_job, train


class Keeps:
    def __init__(self):
        self.starts, self.values, self.images, self.states = [], {}, [], []

    def start(self, run):
        self.starts.append(run)
        self.values = {key: value for key, value in self.values.items() if key[0] <= run["step"]}

    def log(self, step, values):
        self.values |= {(step, name): value for name, value in values.items()}

    def log_image(self, step, name, path):
        self.images.append((step, name, path.read_bytes()[:4]))

    def finish(self, state):
        self.states.append(state)


def job(sink, **keys):
    return small_job(log={"system": False, "sinks": {"mine": sink}}, **keys)


def test_it_can_follow_the_history_through_a_rewind_and_a_resume():
    sink = Keeps()
    train(job(sink), run_dir="run", at={9: "rewind 6", 10: "quit"}, code=75)
    run = train(job(sink), run_dir="run")
    assert sink.values == {(row.step, row.name): row.value for row in run.history()}
    assert [(one["cause"], one["step"]) for one in sink.starts] == [
        ("start", 0),
        ("rewind", 6),
        ("resume", 10),
    ]
    assert sink.states == ["interrupted", "finished"]
    assert {(one["id"], one["name"], one["run_dir"]) for one in sink.starts} == {
        (run.folder.read_identity().id, "small", run.path)
    }
    assert sink.starts[0]["config"]["optimizer.lr"] == 0.01


def test_images():
    class Draws:
        def finish(self, run):
            run.log_image("sample", torch.zeros(2, 2))

    train(job(sink := Keeps(), callbacks={"draws": Draws}))
    assert sink.images == [(18, "sample", b"\x89PNG")]


def test_one_that_raises_is_switched_off_and_training_goes_on():
    class Raises:
        def log(self, step, values):
            raise OSError("no route")

    run = train(job(Raises))
    assert run.log.count("the sink log.sinks.mine failed, and is now off: OSError: no route") == 1


def test_one_that_hangs_holds_up_neither_training_nor_the_others(monkeypatch):
    class Hangs:
        def log(self, step, values):
            released.wait()

    released = threading.Event()
    monkeypatch.setattr("tui_trainer.sinks.user.UserSink.closing_seconds", 0.01)
    run = train(job(Hangs))
    released.set()
    assert len(run.folder.epochs.read_text().splitlines()) == 4
    assert "the sink log.sinks.mine is too slow" in run.log


class WrongArguments:
    def log(self, values):
        pass


@pytest.mark.parametrize(
    ("sink", "words"), [(dict, "has none of a sink's methods"), (WrongArguments, "log(step, values)")]
)
def test_an_unfit_sink_is_refused_before_training(sink, words):
    run = train(job(sink), code=2)
    assert words in run.ending.reason and not run.path.exists()
