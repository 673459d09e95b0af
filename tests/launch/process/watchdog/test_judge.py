import pytest

from tui_trainer.launch.process.watchdog.judge import Judge, work_of
from tui_trainer.launch.process.watchdog.messages import Pulse

STEP = "/site-packages/tui_trainer/engine/step.py:60 in __call__"


def after_steps(judge, *seconds, work="step"):
    for step, length in enumerate([*seconds, 0]):
        pulse = Pulse(state="running", has_stepped=step > 0, beats=step, work=work)
        judge.hear(pulse, 0.25)
        judge.hear(pulse, length)
    return judge


def test_auto_follows_the_slowest_step_and_not_a_long_evaluation():
    assert after_steps(Judge(None), 1, 2, 1).limit("step") == 300
    assert after_steps(Judge(None), 100, 400, 100).limit("step") == 2000
    evaluated = after_steps(Judge(None), 1, 1000, work="other")
    assert (evaluated.limit("step"), evaluated.limit("other")) == (300, 5000)


def test_a_given_limit_holds_for_steps_after_the_first():
    assert after_steps(Judge(60)).limit("step") == 600
    judge = after_steps(Judge(60), 50)
    assert (judge.limit("step"), judge.limit("other")) == (60, 600)


@pytest.mark.parametrize(
    ("state", "excused", "quiet"),
    [("running", False, 20), ("running", True, 0), ("paused", False, 0), ("starting", False, 0)],
)
def test_only_a_running_run_without_an_excuse_is_quiet(state, excused, quiet):
    judge = Judge(None)
    for _ in range(3):
        judge.hear(Pulse(state=state), 10, excused=excused)
    assert judge.quiet == quiet


def test_the_work_is_told_by_the_frames_of_all_threads():
    callback = "/site-packages/tui_trainer/engine/callbacks/hooks.py:9 in step_end"
    compiling = "/site-packages/torch/_inductor/compile_fx.py:9 in bw_compiler"
    idle = "/site-packages/torch/_inductor/compile_worker/subproc_pool.py:9 in _read_thread"
    assert work_of([STEP], [[STEP], [idle]]) == "step"
    assert work_of([STEP, callback], []) == work_of([], []) == "other"
    assert work_of([STEP], [[STEP], [compiling]]) == "excused"


def test_a_save_excuses_only_an_engine_that_waits_for_it():
    saving = "/site-packages/tui_trainer/engine/checkpoints/checkpointer.py:9 in _write"
    assert work_of([STEP], [[STEP], [saving]]) == "step"
    assert work_of([saving], [[saving]]) == "excused"
