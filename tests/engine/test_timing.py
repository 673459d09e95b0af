"""A known delay shows in its own part, and the advice names it."""

import pytest

from tests.engine.delays import HOOKS, Clock, delayed_job
from tests.support.training import small_job, train
from tui_trainer.engine import timing
from tui_trainer.engine.data import workers
from tui_trainer.engine.state import JobState
from tui_trainer.run.events import Timing
from tui_trainer.run.timings import bottleneck, parts_of


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "perf_counter", clock := Clock({}))
    return clock


def a_step(run):
    timings = run.events(Timing)
    steps = sum(one.steps for one in timings)
    return {part.name: part.seconds / steps for part in parts_of(timings) if part.seconds}


@pytest.mark.parametrize("batches", [1, 3])
def test_each_delay_shows_in_its_own_part(clock, batches):
    clock.delays = {"data": 1, "forward": 2, "backward": 4, "update": 8}
    clock.delays |= {hook: 16 << index for index, hook in enumerate(HOOKS)}
    run = train(delayed_job(clock.spend), f"train.accumulate={batches}")
    passes = {"data": batches, "forward": 2 * batches, "backward": 4 * batches}
    assert a_step(run) == passes | {"update": 8, "slow": 16 * batches + 32 + 64 + 128 + 256}
    assert bottleneck(run.events(Timing)).advice.startswith("The callback slow takes 9")


def test_each_turn_counts_towards_the_same_parts(clock):
    def loss(model, batch, context):
        return model(batch[0]).square().mean()

    clock.delays = {"data": 1, "forward": 2, "backward": 4, "before_update": 8}
    job = delayed_job(clock.spend, metrics=[])
    del job["loss"], job["optimizer"]
    job["turns"] = {
        name: {"step": loss, "match": pattern, "optimizer": "SGD"}
        for name, pattern in (("one", "*.weight"), ("two", "*.bias"))
    }
    run = train(job, "train.accumulate=2")
    assert a_step(run) == {"data": 2, "forward": 8, "backward": 16, "slow": 16}


@pytest.mark.parametrize(("place", "word"), [("evaluation",) * 2, ("saving",) * 2, ("data", "loader")])
def test_the_advice_names_the_largest_cause(clock, monkeypatch, place, word):
    """In each case the loader has over a third of the step itself."""
    capture = JobState.capture
    monkeypatch.setattr(JobState, "capture", lambda *its: clock.spend("saving") or capture(*its))
    clock.delays = {"data": 1, "forward": 1, "step_end": 0.75, place: 100}
    timings = train(delayed_job(clock.spend)).events(Timing)
    assert bottleneck(timings).word == word
    assert {getattr(one, place) for one in timings} - {0} == {100}


def test_a_run_that_computes_gets_no_advice_and_nor_does_one_long_evaluation():
    busy = Timing(data=0.1, compute=1.9, evaluation=0, saving=0, steps=9, forward=0.6, backward=1.2)
    assert bottleneck([busy] * 20 + [Timing(data=0, compute=1, evaluation=600, saving=0, steps=1)]) is None
    assert bottleneck([]) is None


def report(segment=0, **extra):
    """Two seconds of healthy steps, and what else it took."""
    callbacks = {"mine": extra.pop("mine", 0.0)}
    times = {"data": 0.0, "evaluation": 0.0, "saving": 0.0} | extra
    compute = 2 + callbacks["mine"]
    return Timing(segment=segment, compute=compute, steps=9, forward=2.0, callbacks=callbacks, **times)


@pytest.mark.parametrize("part", ["mine", "data", "evaluation", "saving"])
def test_a_cause_is_named_with_its_true_share_for_as_long_as_it_keeps_coming(part):
    epoch = [report()] * 29 + [report(**{part: 180.0})]
    assert not any(bottleneck(epoch + [report()] * since) for since in range(30)), "one hiccup"
    assert bottleneck(epoch * 3).share == 0.75
    assert all(0.65 < bottleneck(epoch * 3 + [report()] * since).share <= 0.75 for since in range(30))
    assert bottleneck(epoch * 3 + [report()] * 60) is None, "the user has taken the advice"
    assert bottleneck([*epoch * 3, report(segment=1)]) is None, "and so in the next launch"

    lately = [report()] * 200 + [report(**{part: 6.0})] * 10
    assert bottleneck(lately).share == 0.75
    assert bottleneck(lately + [report()] * 5).share == 0.6, "as in the table"
    assert bottleneck(lately + [report()] * 10) is None


def test_the_slower_rank_is_the_one_that_was_waited_for_longest():
    def waiting(seconds, **late):
        return Timing(
            data=0, compute=2 + seconds, evaluation=0, saving=0, steps=9, forward=2, ranks=seconds, **late
        )

    timings = ([waiting(0.01)] * 4 + [waiting(30, late_rank=3, late_in="data")]) * 2
    assert bottleneck(timings).advice.endswith("Rank 3 is slower, in data.")


class Changing:
    def step_end(self, run, applied):
        run.data_changed()


class AtEpochs:
    def epoch_end(self, run):
        pass


@pytest.mark.parametrize("callback", [Changing, AtEpochs])
def test_workers_that_start_again_for_a_callback_are_not_the_loaders_fault(clock, monkeypatch, callback):
    start = workers._start_workers
    monkeypatch.setattr(workers, "_start_workers", lambda loader: clock.spend("start") or start(loader))
    clock.delays = {"start": 10}
    data = {"train": delayed_job(lambda _: None)["data"]["train"], "batch_size": 24, "workers": 1}
    run = train(small_job(data=data, callbacks={"mine": callback()}), "train.epochs=2")
    assert list(a_step(run)) == ["restarts"]
    assert "start again for the callback mine" in bottleneck(run.events(Timing)).advice


@pytest.mark.parametrize(
    ("own", "theirs", "waited", "late_in"),
    [
        ({"forward": 1, "backward": 7}, {"data": 5, "forward": 1, "backward": 2}, 5, "data"),
        ({"forward": 6, "backward": 2}, {"update": 5, "forward": 1, "backward": 2}, 5, "update"),
        ({"forward": 1, "backward": 7}, {"forward": 6, "backward": 2}, 5, "forward"),
        ({"forward": 6, "backward": 2}, {"forward": 1, "backward": 7}, 0, ""),  # this one is the slower
        ({"forward": 1, "backward": 7}, {"forward": 1, "backward": 2}, 0, ""),
        ({"forward": 1, "backward": 7}, {"forward": 1, "ahead": 5, "backward": 2}, 0, ""),  # beside the GPU
    ],
)
def test_a_pass_waits_only_for_a_rank_that_came_later(clock, own, theirs, waited, late_in):
    timer = timing.Timer()
    for _ in range(2):
        for phase, seconds in own.items():
            timer.enter(phase)
            clock.now += seconds
        timer.enter("ranks")
        timer.compare([timer.since_ranks_met(), theirs], 0)
        report = timer.take()
        assert (report.ranks, report.forward + report.backward) == (waited, 8 - waited)
        assert not waited or (report.late_rank, report.late_in) == (1, late_in)
