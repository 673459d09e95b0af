import copy
import gc
import os
import random
import signal
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import tui_trainer
from tests.cli.parts import own
from tests.support.parts import net, points
from tests.support.training import Trained, assert_identical, small_job, train, write_config
from tui_trainer import Callback, Refusal, TrainingFailed, fit


def live_job(model, **keys):
    data = {"train": points(), "val": points(10, 1), "batch_size": 4}
    return small_job(data=data, model=model, loss=nn.CrossEntropyLoss()) | keys


class AtStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def step_end(self, run, applied):
        if run.step == self.step:
            self.action(run)


def test_the_public_names():
    names = [
        "BatchResult",
        "Callback",
        "Context",
        "FitResult",
        "Refusal",
        "Run",
        "TrainingFailed",
        "fit",
        "load",
        "log",
        "watch",
    ]
    assert tui_trainer.__all__ == names
    assert [getattr(tui_trainer, name).__name__ for name in names] == names
    assert not hasattr(tui_trainer, "Launch")


def test_a_path_and_a_mapping_train_as_the_command_does(capsys):
    expected = train(small_job(), "optimizer.lr=0.02", run_dir="command")
    from_file = fit(str(write_config(small_job())), "optimizer.lr=0.02")
    from_layers = fit([small_job(), {"optimizer": {"lr": 0.02}}], fresh=True)
    assert (from_file.state, from_file.step, from_file.epoch) == ("finished", 18, 3)
    assert from_file.metrics == expected.status.metrics
    assert [from_file.run_dir, from_layers.run_dir] == sorted(Path("runs/small").absolute().glob("0*"))
    for result in (from_file, from_layers):
        assert_identical(Trained(result.run_dir), expected)
    assert "epoch 3  step 18" in capsys.readouterr().out


def test_live_objects_and_a_data_loader_train_as_a_plain_loop_does():
    model = net()
    plain, loader = copy.deepcopy(model), DataLoader(points(), batch_size=5)
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.1, momentum=0.9) for one in (model, plain)]
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) for optimizer in optimizers]
    data = {"train": loader, "val": DataLoader(points(10, 1), batch_size=3)}
    result = fit(live_job(model, data=data, optimizer=optimizers[0], scheduler=schedulers[0]))
    for _ in range(3):
        for inputs, labels in loader:
            optimizers[1].zero_grad()
            nn.functional.cross_entropy(plain(inputs), labels).backward()
            optimizers[1].step()
        schedulers[1].step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    inputs, labels = points(10, 1).tensors
    assert result.metrics["val/loss"] == pytest.approx(
        nn.functional.cross_entropy(plain(inputs), labels).item()
    )


def test_live_objects_continue_exactly_in_a_run_dir():
    start = net(dropout=0.2, batch_norm=True)

    def call(run_dir, action):
        model = copy.deepcopy(start)
        return model, fit(live_job(model, callbacks={"at": AtStep(8, action)}), run_dir=run_dir)

    unbroken, _ = call("unbroken", lambda run: None)
    assert call("broken", lambda run: run.send("quit"))[1].state == "interrupted"
    for _ in ("continues", "has nothing left to train"):
        model, result = call("broken", lambda run: None)
        assert (result.state, result.step) == ("finished", 18)
        torch.testing.assert_close(model.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_live_objects_never_match_an_earlier_run():
    assert [fit(live_job(net())).run_dir.name for _ in range(2)] == ["001", "002"]


def test_what_must_rebuild_live_objects_says_that_it_cannot(command):
    run = fit(live_job(net())).run_dir
    for words in (["replay", run, "--run-dir", "again"], ["eval", run], ["check", run / "config.yaml"]):
        assert "was a live object" in command(*words, code=2).stderr
    with pytest.raises(Refusal, match="live objects cannot be handed"):
        fit(live_job(net(), devices=2))
    command("export", run, "w.safetensors")


def test_a_fault_raises_with_its_cause():
    with pytest.raises(TrainingFailed, match="failed at step 0: KeyError") as caught:
        fit(small_job(model=own("Faulty", when="training")))
    assert isinstance(caught.value.__cause__, KeyError)
    assert Trained(caught.value.result.run_dir).status.state == "failed"


def test_divergence_raises_also_when_asked_again():
    for _ in range(2):
        with pytest.raises(TrainingFailed, match="diverged at step 5"):
            fit(small_job(model=own("Faulty", when="nan")))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([small_job(trian={})], Refusal, "did you mean `train`"),
        ([small_job(model="Lineer")], Refusal, "did you mean `Linear`"),
        (["missing.yaml"], Refusal, "missing.yaml"),
        ([net()], TypeError, "a path or a mapping, not Sequential"),
        ([small_job(), {"seed": 1}], TypeError, "go in one list"),
    ],
)
def test_a_wrong_call_leaves_no_run(arguments, error, message):
    with pytest.raises(error, match=message):
        fit(*arguments)
    assert not Path("runs").exists()


def test_a_function_may_build_the_model_of_each_fold():
    config = small_job(folds=2, data={"train": points()}, train={"epochs": 1})
    by_function = fit(config | {"model": lambda: net(dropout=0.2, batch_norm=True)})
    assert by_function.metrics["mean/val/loss"] == fit(config).metrics["mean/val/loss"]


def test_another_models_optimizer_is_refused():
    with pytest.raises(Refusal, match="holds none of this model's parameters"):
        fit(live_job(net(), optimizer=torch.optim.SGD(net().parameters())))


def test_the_callers_generators_and_handlers_are_left_alone():
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        between()
        return random.random(), np.random.rand(), torch.rand(()).item(), signal.getsignal(signal.SIGTERM)

    assert draws(lambda: fit(small_job())) == draws(lambda: None)


def test_another_optimizers_scheduler_is_refused():
    model = net()
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model.parameters()), 1)
    with pytest.raises(Refusal, match="was built for another optimizer"):
        fit(live_job(model, scheduler=scheduler))


def test_prints_reach_both_the_caller_and_the_log(capsys):
    result = fit(live_job(net(), callbacks={"at": AtStep(2, lambda run: print("hello [there]"))}))
    assert "hello [there]\n" in capsys.readouterr().out
    assert "hello [there]\n" in Trained(result.run_dir).log


@pytest.fixture
def keyboard():
    """Tests that a shell runs in the background would otherwise ignore Ctrl+C."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_saves_and_then_interrupts_the_caller(keyboard, capsys):
    press = AtStep(8, lambda run: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit(live_job(net(), callbacks={"at": press}, train={"epochs": 10**6}), run_dir="run")
    run = Trained("run")
    assert run.status.state == "interrupted"
    assert run.checkpoint()["step"] == run.status.step >= 8
    assert "Continue with: fit(config, resume='run')" in capsys.readouterr().out


def test_ctrl_c_while_building_leaves_nothing_and_spoils_no_later_call(keyboard):
    interrupted, expected = threading.Event(), train(small_job(), run_dir="expected")

    def slow_model():
        os.kill(os.getpid(), signal.SIGINT)
        interrupted.wait(60)
        return net()

    with pytest.raises(KeyboardInterrupt):
        fit(small_job(model={"_target_": slow_model}), run_dir="run")
    interrupted.set()
    assert_identical(Trained(fit(small_job()).run_dir), expected)
    assert not Path("run").exists()


def test_two_calls_at_once_are_refused():
    with pytest.raises(Refusal, match=r"another fit\(\) is under way"):
        fit(live_job(net(), callbacks={"at": AtStep(1, lambda run: fit(small_job()))}))


def _fail(run):
    raise KeyError("a fault")


@pytest.mark.parametrize("printing", ["to the descriptors", "to a cell"])
@pytest.mark.parametrize(
    ("action", "keys", "error"),
    [
        (lambda run: run.example_batch(), {}, None),
        (_fail, {}, TrainingFailed),
        (lambda run: None, {"monitor": "val/nothing/loss"}, Refusal),
        (lambda run: os.kill(os.getpid(), signal.SIGINT), {"train": {"epochs": 10**6}}, KeyboardInterrupt),
    ],
    ids=["finished", "failed", "refused", "interrupted"],
)
def test_the_model_is_freed_without_the_collector(monkeypatch, keyboard, printing, action, keys, error):
    if printing == "to the descriptors":
        monkeypatch.setattr(sys, "stdout", sys.__stdout__)
    model, caught = net(), None
    alive = weakref.ref(model), weakref.ref(model[0].weight)
    gc.disable()
    try:
        try:
            fit(live_job(model, callbacks={"at": AtStep(2, action)}, log={}, **keys), headless=True)
        except BaseException as raised:
            caught = raised  # as a notebook keeps the last one
        del model
        assert [one() for one in alive] == [None, None]
    finally:
        gc.enable()
    assert type(caught) is (error or type(None))
