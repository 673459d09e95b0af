"""Saving, going back, NaNs and the commands, on the device."""

import json
import re

import numpy as np
import pytest
import torch

from tests.callbacks.tools import ours, own
from tests.device.tools import here, steady_job
from tests.engine.jobs import fault, replay
from tests.support.parts import points
from tests.support.training import Trained, assert_identical, part, small_job, train, write_config
from tui_trainer import fit, load
from tui_trainer.nested import named_tensors
from tui_trainer.run.events import Diagnosed, Segment

DATA = {
    "items": {"train": part("Augmented")},
    "workers": {"train": part("Augmented"), "workers": 1},
    "tensors": {"train": part("points")},
    "on the device": {"train": part("points"), "val": 0.2, "on_device": True, "workers": 1},
    "with a state": {"train": here("Counting")},
    "stream": {"train": here("Noisy")},
    "stream in workers": {"train": here("Noisy"), "workers": 1},
    "stream with a state": {"train": own("Positioned")},
    "loader": {"train": here("loader")},
}


@pytest.mark.parametrize(
    "limits", [{"epochs": 3}, {"epochs": 3, "steps_per_epoch": 4, "accumulate": 2}], ids=["passes", "cycling"]
)
@pytest.mark.parametrize("name", DATA)
def test_fetching_ahead_changes_no_batch_also_across_a_resume(device, name, limits):
    config = steady_job(data=DATA[name] | {"batch_size": 4}, train=limits)
    device.resumes_exactly(device.as_on_the_cpu(config), config, stops=(2, 5, 6, 8))
    assert "not exact" not in Trained("broken").log


def test_fetching_ahead_leaves_the_optimizer_its_random_numbers(device):
    device.as_on_the_cpu(steady_job(optimizer=here("Jittery", lr=0.1)))


def test_a_fault_in_the_next_batch_ends_the_run_at_that_batchs_step(device):
    run = device.train(
        steady_job(data={"train": here("Unreadable"), "batch_size": 4, "shuffle": False}), code=1
    )
    assert "sample 9 is unreadable" in run.ending.reason
    assert list(run.values("train/loss")) == [1, 2]


def test_a_resume_is_exact_with_dropout(device):
    device.resumes_exactly(device.train(small_job()), small_job())


@pytest.mark.parametrize("to_the_device", [True, False])
def test_a_checkpoint_moves_between_the_device_and_the_cpu(device, to_the_device):
    config = steady_job(optimizer="AdamW", model=part("net"), callbacks={"ema": ours("EMA", decay=0.8)})
    first, second = (train, device.train) if to_the_device else (device.train, train)
    left = first(config, run_dir="moved", at={8: "quit"}, code=75)
    saved = torch.load(left.folder.last, weights_only=True)
    assert {(type(tensor), tensor.device.type) for _, tensor in named_tensors(saved)} == {
        (torch.Tensor, "cpu")
    }
    device.assert_alike(second(config, run_dir="moved"), train(config, run_dir="cpu"))


def remembering_job(**arguments):
    totals = {"_ref_": "vars.totals"}
    callbacks = {
        "own": here("Remembering"),
        "adding": ours("Periodic", function=here("add_up", totals=totals), every_steps=1),
        "saved": ours("Saved", totals=totals),
    }
    step = here("Remembering", **arguments)
    return steady_job(vars={"totals": ours("builtins.dict")}, step=step, metrics=[], callbacks=callbacks)


def test_state_comes_back_to_where_it_was_after_a_resume_a_rewind_and_a_fork(device):
    config = remembering_job() | {"checkpoint": {"keep": None}}
    whole = device.as_on_the_cpu(config)
    device.resumes_exactly(whole, config)
    assert_identical(whole, device.train(config, run_dir="rewound", at={3: "save", 11: "rewind 3"}))
    assert_identical(whole, device.train(None, resume=whole.folder.checkpoint(6), run_dir="fork"))


def test_a_modules_extra_state_comes_back_to_the_device(device):
    config = steady_job(model=here("Centring", in_features=4, out_features=3), checkpoint={"keep": None})
    whole = device.as_on_the_cpu(config)
    device.resumes_exactly(whole, config)
    assert_identical(whole, device.train(config, run_dir="rewound", at={3: "save", 11: "rewind 3"}))


def test_a_stream_may_make_its_samples_on_the_device(device):
    made, plain = (steady_job(data={"train": here("Made", device=name)}) for name in (device.name, "cpu"))
    assert_identical(device.train(made, run_dir="made"), device.train(plain))


@pytest.mark.parametrize("train_set", [part("points"), here("Noisy")], ids=["indexed", "stream"])
def test_a_fetch_and_an_update_may_draw_on_the_device(device, train_set, monkeypatch):
    generator = None
    if device.name == "standin":  # it shares the CPU's, which would hide the fault
        generator = torch.Generator()
        monkeypatch.setattr(torch.standin, "manual_seed", generator.manual_seed, raising=False)

    def noise(like):
        where = device.name if generator is None else "cpu"
        return 0.1 * torch.randn(like.shape, generator=generator, device=where).to(device.name)

    def collate(samples):
        inputs, labels = torch.utils.data.default_collate(samples)
        return inputs.to(device.name) + noise(inputs), labels

    class Langevin(torch.optim.SGD):
        def step(self, closure=None):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad += noise(parameter)
            super().step()

    config = steady_job(data={"train": train_set, "batch_size": 4, "collate": collate}, optimizer=Langevin)
    whole = device.train(config)
    device.resumes_exactly(whole, config)
    assert_identical(whole, device.train(config, "speed.fetch_ahead=false", run_dir="in turn"))


def test_state_stays_where_it_was_through_a_diagnosis(device):
    assert device.as_on_the_cpu(remembering_job(poisoned_at=5)).status.skipped_steps == 1


@pytest.mark.parametrize("place", ["input", "forward", "backward"])
def test_a_nan_is_traced_and_its_batch_can_be_checked(device, command, place):
    data = fault("points", **{"nan" if place == "input" else "marked": [9]})
    config = steady_job(data={"train": data, "batch_size": 4}, model=fault("Net", fault=place))
    run = device.as_on_the_cpu(write_config(config), draws=True)
    found = [(event.place, event.name, event.samples) for event in run.events(Diagnosed)]
    assert found == [(event.place, event.name, event.samples) for event in Trained("cpu").events(Diagnosed)]
    assert found[0][2] == [9]
    report = command(
        "check",
        "job.yaml",
        f"device={device.name}",
        "--batch",
        run.path / run.events(Diagnosed)[-1].file,
        code=1,
    )
    assert "sample 9" in report.stdout + report.stderr


def test_a_saved_batch_brings_the_steps_state_back_to_the_device(device, command):
    run = device.train(write_config(remembering_job(poisoned_at=5)))
    report = command("check", "--batch", run.path / run.events(Diagnosed)[-1].file, code=1)
    assert "the weights of that step" in report.stdout and "Traceback" not in report.stderr
    assert "loss" in report.stderr


def test_a_rollback_and_its_replay(device):
    callbacks = {"fragile": fault("Fragile", steps=[9], limit=0.05)}
    run = device.as_on_the_cpu(
        steady_job(callbacks=callbacks, checkpoint={"every_steps": 2}, nan={"rollbacks": 1})
    )
    assert [segment.step for segment in run.events(Segment) if segment.cause == "rollback"] == [8]
    assert_identical(run, replay(run))


def test_eval_and_export(device, command):
    run = device.train(steady_job(callbacks={"ema": ours("EMA", decay=0.8)}), run_dir="run")
    logged = {name: value for name, value in run.status.metrics.items() if name.startswith("val/")}
    assert json.loads(command("eval", "run", "--json").stdout)["metrics"] == logged
    on_the_cpu = json.loads(command("eval", "run", "device=cpu", "--json").stdout)["metrics"]
    assert on_the_cpu == pytest.approx(logged, rel=0 if device.name == "standin" else 1e-3)
    command("export", "run", "weights.pt")
    torch.testing.assert_close(torch.load("weights.pt", weights_only=True), run.weights(), rtol=0, atol=0)


def test_load_predict_and_the_worst_samples(device, command):
    device.train(steady_job(), run_dir="run")
    inputs, labels = points(10, seed=1).tensors
    model = load("run", f"device={device.name}")
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device.name}
    with torch.no_grad():
        scores = model(inputs.to(device.name)).cpu()
        torch.testing.assert_close(load("run")(inputs), scores, rtol=0.01, atol=0.002)
    command("predict", "run", "out.pt")
    written = torch.load("out.pt", weights_only=True)
    torch.testing.assert_close(written, {"output": scores, "target": labels}, rtol=0.01, atol=0.002)
    command("predict", "run", "out.csv")
    rows = torch.from_numpy(np.loadtxt("out.csv", delimiter=",", skiprows=1))
    assert torch.equal(rows[:, 3:], written["output"].double())
    (worst,) = json.loads(command("eval", "run", "--worst", 1, "--json").stdout)["worst"]["val"]["samples"]
    assert worst["index"] == torch.nn.functional.cross_entropy(scores, labels, reduction="none").argmax()


def test_find_lr(device, command):
    data = {"train": ours("Digits", split="train")}
    config = write_config(steady_job(data=data, model=ours("MLP", inputs=64, outputs=10)))
    rates = [
        float(re.search(r"optimizer\.lr=(\S+)", command("find-lr", config, f"device={name}").stdout)[1])
        for name in (device.name, "cpu")
    ]
    assert rates[0] == pytest.approx(rates[1], rel=0 if device.name == "standin" else 0.5)


def test_check(device, command):
    report = command("check", write_config(small_job()), f"device={device.name}", "deterministic=true").stdout
    assert device.name in report


def test_auto_takes_the_accelerator(device):
    assert train(steady_job(device="auto")).status.device.startswith(device.name)


def test_a_device_that_is_not_there_is_refused(device):
    assert "there is no" in device.train(steady_job(), f"device={device.name}:99", code=2).ending.reason


def test_fit_keeps_the_callers_default_device_for_the_forward_pass(device):
    config = steady_job(device=device.name, step=here("with_a_cpu_tensor"), metrics=[])
    with torch.device(device.name):
        assert fit(config, headless=True).step == 18
