"""The stand-in is given a queue, so that the host runs ahead of it as it does of a GPU."""

import pytest

from tests.device.tools import steady_job
from tests.engine.delays import Clock, delayed_job
from tests.support.training import assert_identical
from tui_trainer.engine import accumulation, timing
from tui_trainer.run.events import Profiled, Timing
from tui_trainer.run.timings import bottleneck, parts_of


class Queue(Clock):
    """The loader costs the host time, and all else the device. The callback then waits for the device."""

    free_at, events = 0.0, 0

    def spend(self, place):
        if place == "data":
            super().spend(place)
        elif place == "step_end":
            self.wait()
        else:
            self.free_at = max(self.now, self.free_at) + self.delays.get(place, 0.0)

    def wait(self):
        self.now = max(self.now, self.free_at)

    def event(self, enable_timing):
        self.events += 1
        return Event(self)


class Event:
    def __init__(self, queue):
        self.queue = queue

    def record(self):
        self.at = max(self.queue.now, self.queue.free_at)

    def query(self):
        return self.at <= self.queue.now

    def elapsed_time(self, later):
        assert later.query()
        return 1000 * (later.at - self.at)


@pytest.mark.parametrize(("loading", "felt"), [(5, 0), (20, 14)])
@pytest.mark.parametrize("unit", [1, 0.001], ids=["each step", "sampled"])
def test_work_counts_where_it_was_queued_and_hidden_loading_not_at_all(
    standin, device, monkeypatch, loading, felt, unit
):
    costs = {"data": loading, "forward": 2, "backward": 4, "update": 3, "before_update": 1}
    queue, read = Queue({place: unit * cost for place, cost in costs.items()}), accumulation.read_numbers
    monkeypatch.setattr(timing, "perf_counter", queue)
    monkeypatch.setattr(timing, "_SECONDS_BETWEEN_REPORTS", 85 * unit)
    monkeypatch.setattr(standin.Backend, "Event", queue.event, raising=False)
    monkeypatch.setattr(accumulation, "read_numbers", lambda tensors: queue.wait() or read(tensors))
    run = device.train(delayed_job(queue.spend), "train.epochs=1", "speed.fetch_ahead=true")
    first = run.events(Timing)[0]
    parts = {
        part.name: part.seconds / first.steps / unit for part in parts_of([first]) if part.seconds > 1e-9
    }
    assert parts == pytest.approx(
        {"forward": 2, "backward": 4, "update": 3, "slow": 1} | ({"data": felt} if felt else {})
    )
    assert getattr(bottleneck([first]), "word", None) == ("loader" if felt else None)
    assert unit == 1 or queue.events < 150


def test_a_profile_changes_no_number(device):
    profiled = device.train(steady_job(), at={2: "profile 3"}, run_dir="profiled")
    assert [profile.steps for profile in profiled.events(Profiled)] == [3], profiled.answers()
    assert_identical(profiled, device.train(steady_job(), run_dir="plain"))
