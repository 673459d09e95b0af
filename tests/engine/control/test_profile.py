import contextlib
import errno
import json
import os
from pathlib import Path

import pytest
import torch

from tests.support.training import assert_identical, small_job, train
from tui_trainer.engine import profiling
from tui_trainer.errors import Refusal
from tui_trainer.launch.process.watchdog.judge import work_of
from tui_trainer.run.commands import parse_command
from tui_trainer.run.events import Profiled


def calls(profile, name):
    return next(one.calls for one in profile.operations if one.name == name)


def answers(run):
    return [(ok, words.partition(";")[0]) for command, ok, words in run.answers() if "profile" in command]


@pytest.fixture(autouse=True)
def all_operations(monkeypatch):
    """Which are the costliest of so small a model is chance."""
    monkeypatch.setattr(profiling, "_MOST_OPERATIONS", 1000)
    yield
    assert not torch.autograd._profiler_enabled() and not profiling._recordings


def test_it_sees_those_steps_alone_and_changes_no_number():
    run = train(small_job(), at={3: "profile 5", 4: "profile", 5: "eval", 14: "profile"}, run_dir="profiled")
    assert_identical(run, train(small_job(), at={5: "eval"}, run_dir="plain"))
    assert answers(run) == [
        (False, "a profile is under way, at 1 of 5 steps"),
        (True, "profiled 5 steps"),
        (True, "profiled 3 steps of 10, as the launch has ended"),
    ]
    first, last = run.events(Profiled)
    assert (first.step, first.file) == (9, "profiles/step-00000009.json")
    loss = "aten::cross_entropy_loss"  # which the evaluations between them also call
    assert (calls(first, loss), calls(last, loss)) == (5, 3)
    assert first.seconds == pytest.approx(sum(one.seconds for one in first.operations))
    trace = json.loads((run.path / first.file).read_text(encoding="utf-8"))
    assert sum(event.get("name") == loss for event in trace["traceEvents"]) == 5
    assert loss in run.log


def test_a_pause_or_a_quit_cuts_it_short_and_a_rewind_overwrites_no_trace():
    at = {5: "profile", 8: ["pause", "profile", "continue", "save", "profile 1"]}
    run = train(small_job(), at=at | {9: ["rewind 8", "profile 1"], 10: ["profile", "quit"]}, code=75)
    assert answers(run) == [
        (True, "profiled 2 steps of 10, as the run was paused"),
        (False, "the run is paused, so there are no steps to profile"),
        (True, "profiled 1 step"),
        (True, "profiled 1 step"),
        (False, "nothing was profiled: the launch has ended"),
    ]
    names = {path.name for path in (run.path / "profiles").iterdir()}
    assert names == {"step-00000008.json", "step-00000009.json", "step-00000009-2.json"}
    assert [calls(one, "aten::cross_entropy_loss") for one in run.events(Profiled)] == [2, 1, 1]


@pytest.mark.parametrize(("room", "steps"), [(0.5, 1), (3.5, 3)])
def test_it_takes_no_more_steps_than_there_is_room_for(monkeypatch, room, steps):
    job = small_job(train={"steps": 12, "steps_per_epoch": 12})
    [one] = train(job, at={1: "profile 1"}, run_dir="one").events(Profiled)
    monkeypatch.setattr(profiling, "_MOST_EVENTS", int(room * sum(each.calls for each in one.operations)))
    run = train(job, at={1: "profile 200"})
    [(_, ok, words)], [profile] = run.answers(), run.events(Profiled)
    assert ok and "of 200, as more would take too much memory" in words
    assert profile.steps == calls(profile, "aten::cross_entropy_loss") == steps


def test_the_trial_step_is_the_profile_if_the_run_ends_with_it():
    run = train(small_job(), at={17: "profile"})
    assert answers(run) == [(True, "profiled 1 step of 10, as the launch has ended")]
    assert calls(run.events(Profiled)[0], "aten::cross_entropy_loss") == 1


@pytest.mark.parametrize("steps", ["0", "-1", "201", "1.5", "many", "²", "9" * 5000, "1 2"], ids=len)
def test_silly_steps_are_refused(steps):
    with pytest.raises(Refusal, match="from 1 to 200"):
        parse_command(["profile", *steps.split()], "ctl")


class Scheduled:
    """It waits for four steps, and has recorded two more after the seventh."""

    def start(self, run):
        schedule = torch.profiler.schedule(wait=4, warmup=1, active=2, repeat=1)
        self.profiler = torch.profiler.profile(schedule=schedule, acc_events=True).__enter__()

    def step_end(self, run, applied):
        self.profiler.step()

    def finish(self, run):
        self.profiler.__exit__(None, None, None)


class Sudden:
    @contextlib.contextmanager
    def around_step(self, run):
        with torch.profiler.profile(acc_events=True) if run.step == 4 else contextlib.nullcontext() as one:
            yield
        self.profiler = one or getattr(self, "profiler", None)


@pytest.mark.parametrize("kind", [Scheduled, Sudden])
def test_the_users_own_profiler_goes_first(kind):
    run = train(small_job(callbacks={"own": (own := kind())}), at={2: "profile"})
    assert answers(run) == [(False, f"nothing was profiled: {profiling._ONLY_ONE}")]
    assert "aten::addmm" in {row.key for row in own.profiler.key_averages()}


@pytest.mark.parametrize("where", ["run", "scratch"])
def test_a_full_disk_costs_the_trace_alone(monkeypatch, where):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if where == "run":
        monkeypatch.setattr(profiling, "copy_whole", refuse)
    else:
        monkeypatch.setattr(
            profiling.profile, "export_chrome_trace", lambda _, to: Path(to).write_bytes(b"{}")
        )
    run = train(small_job(), at={2: "profile 2"})
    [(_, ok, words)], [profile] = run.answers(), run.events(Profiled)
    assert not ok and "the trace could not be written: no space left" in words.lower()
    assert profile.operations and profile.file is None and not list(run.path.glob("profiles/*"))


def test_a_failing_step_ends_the_profile():
    class Failing:
        def step_end(self, run, applied):
            assert run.step < 4

    run = train(small_job(callbacks={"failing": Failing()}), at={2: "profile"}, code=1)
    assert answers(run) == [(False, "nothing was profiled: the run has failed")]


def test_workers_that_start_meanwhile_do_not_record(monkeypatch):
    class Restarting:
        def epoch_end(self, run):
            pass

    collects, fork = [], os.fork
    toggle = profiling.profile.toggle_collection_dynamic

    def note(profiler, on, activities):
        collects.append(on)
        toggle(profiler, on, activities)

    monkeypatch.setattr(profiling.profile, "toggle_collection_dynamic", note)
    monkeypatch.setattr(os, "fork", lambda: collects.append("fork") or fork())
    job = small_job(callbacks={"restarting": Restarting()})
    run = train(job, "data.workers=1", "train.epochs=2", at={5: "profile 2"})
    assert collects[collects.index(False) - 1 :][:3] == ["fork", False, True]
    assert calls(run.events(Profiled)[0], "aten::cross_entropy_loss") == 2


def test_writing_a_trace_is_no_stall():
    assert work_of([], [[f"{profiling.__file__}:1 in finish"]]) == "excused"


@pytest.mark.slow
def test_it_changes_no_number_of_a_compiled_run():
    job = small_job(compile={"backend": "aot_eager"})
    run = train(job, at={2: "profile 8"}, run_dir="profiled")
    assert any("Compiled" in one.name for one in run.events(Profiled)[0].operations)
    assert_identical(run, train(job, run_dir="plain"))
