import contextlib
import functools
import re
from pathlib import Path

import pytest
import torch

from tests.callbacks.tools import assert_equal, assert_resumes_exactly, near, ours, own, refusal
from tests.engine.plain import plain_job
from tests.support.parts import points
from tests.support.training import assert_identical, small_job, train
from tui_trainer.engine.callbacks.protocol import Callback, Run
from tui_trainer.launch.builders import SHORT_NAMES

DOCS = Path(__file__).parents[3] / "docs"


class Diary:
    def __init__(self):
        self.calls = []
        for name in ("setup", "start", "epoch_start", "before_update", "step_end", "epoch_end", "finish"):
            setattr(self, name, lambda run, *more, name=name: self.note(run, name, *more))

    def note(self, run, *words):
        self.calls.append(" ".join(map(str, [f"{run.epoch}.{run.step}", *words])))

    @contextlib.contextmanager
    def around_step(self, run):
        self.note(run, "enter")
        yield
        self.note(run, "exit")

    def after_batch(self, run, batch, result, context):
        self.note(run, context.split)


def test_the_order_of_the_calls():
    diary, data = Diary(), {"train": points(12), "val": points(4), "test": points(4)}
    config, _ = plain_job(data=data, step=own("poisoned", step=2), callbacks={"diary": diary})
    train(config, "train={epochs: 1, accumulate: 2}")
    assert ", ".join(diary.calls) == (
        "0.0 setup, 0.0 start, 1.1 epoch_start, "
        "1.1 enter, 1.1 train, 1.1 train, 1.1 exit, 1.1 before_update, 1.1 step_end True, "
        "1.2 enter, 1.2 train, 1.2 exit, 1.2 step_end False, "
        "1.2 epoch_end, 1.2 val, 1.2 finish, 1.2 test"
    )


def test_what_a_callback_draws_changes_no_other_draw():
    class Drawing:
        def draw(self, run, *_):
            torch.rand(3)

        setup = start = epoch_start = after_batch = before_update = step_end = epoch_end = draw

    assert_equal(train(small_job(callbacks={"it": Drawing()})).weights(), train(small_job()).weights())


def test_before_update_sees_unscaled_gradients_of_the_whole_step():
    class Norm:
        def before_update(self, run):
            run.log("norm", torch.nn.utils.get_total_norm([each.grad for each in run.model.parameters()]))

    run = train(
        small_job(callbacks={"it": Norm()}), "precision=fp16", "train={accumulate: 4, clip_norm: 0.01}"
    )
    norms = run.values("norm")
    assert norms and norms == near({step: run.values("grad_norm")[step] for step in norms})


@pytest.mark.parametrize("when", ["every_steps", "every_epochs"])
def test_a_sent_rate_is_the_next_steps_whatever_the_schedule_does(when):
    call = ours(
        "Periodic", function=own("send", words="lr 0.005"), **{when: 12 if when == "every_steps" else 2}
    )
    run = assert_resumes_exactly(
        small_job(scheduler=ours("ExponentialLR", gamma=0.5), callbacks={"it": call}), stops=[12, 13]
    )
    assert [run.values("lr")[step] for step in (12, 13, 18)] == near([0.005, 0.005, 0.005])


def test_a_callback_can_stop_the_run():
    run = train(
        small_job(callbacks={"it": ours("Periodic", function=own("send", words="stop"), every_steps=4)})
    )
    assert (run.status.state, run.status.step) == ("finished", 4)


def test_what_is_no_callback_is_refused():
    class Half:
        def state_dict(self):
            return {}

    assert "has none of a callback's methods" in refusal(small_job(callbacks={"it": object()}))
    assert "needs both state_dict and load_state_dict" in refusal(small_job(callbacks={"it": Half()}))


def test_a_method_that_could_never_run_is_refused():
    class Misspelt(Callback):
        def on_epoch_end(self, run): ...

    class Short:
        def step_end(self, run): ...

    class Early:
        def setup(self, run):
            self.optimizer = run.optimizer

    for callback, reason in [
        (Misspelt, "has none of a callback's methods"),
        (Short, "its step_end must be step_end(self, run, applied)"),
        (Early, "the optimizer is built after `setup`"),
    ]:
        assert reason in refusal(small_job(callbacks={"it": callback()}))


def test_the_protocol_and_each_short_name_are_documented():
    protocol = (DOCS / "callbacks.md").read_text()
    for name in [*vars(Callback), *vars(Run)]:
        assert name.startswith("_") or re.search(rf"`{name}[`(]", protocol), name
    manual = (DOCS / "techniques.md").read_text() + (DOCS / "builtins.md").read_text()
    assert [name for name in SHORT_NAMES if f"`{name}`" not in manual] == []


def test_the_manuals_callback_works():
    Path("clamp.py").write_text(
        re.findall(r"```python\n(.*?)```", (DOCS / "callbacks.md").read_text(), re.S)[0]
    )
    run = assert_resumes_exactly(small_job(callbacks={"clamp": ours("clamp.py:Clamp", limit=0.1)}), stops=[4])
    assert run.weights()["0.weight"].abs().max().item() == near(0.1)
    assert run.values("clamp/moved")[18] > run.values("clamp/moved")[1] > 0


@pytest.mark.slow
def test_the_techniques_give_the_same_figures_with_a_compiled_model(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    callbacks = {
        "probe": ours("Probe", layer="2", outputs=3),
        "ema": ours("EMA", decay=0.5),
        "noise": ours("WeightNoise", std=0.1),
    }
    config = small_job(callbacks=callbacks, train={"epochs": 1})
    assert_identical(train(config), train(config, "compile=true"))
