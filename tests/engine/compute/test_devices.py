"""Each test that can runs on the CPU too, so that a first run on a GPU tests the GPU and not the test."""

import contextlib
import os
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode

from tests.device.tools import here
from tests.engine.plain import batches, plain_job, sgd
from tests.support.training import Trained, assert_identical, small_job, train, write_config
from tui_trainer import fit
from tui_trainer.engine.compute.seeding import Seeder
from tui_trainer.launch.process.system import watch_system

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@on_each_device
def test_fp16_skips_the_steps_that_a_grad_scaler_skips(device):
    def steep(scores, labels):
        return 100 * cross_entropy(scores, labels)

    config, model = plain_job(device=device, precision="fp16", loss=steep, nan={"max_in_a_row": 2})
    run = train(config, "optimizer.lr=0.001")
    optimizer, scaler, skipped = sgd(model.to(device), 0.001), torch.amp.GradScaler(device), 0
    for _ in range(3):
        for inputs, labels in batches():
            optimizer.zero_grad()
            with torch.autocast(device, dtype=torch.float16):
                loss = steep(model(inputs.to(device)), labels.to(device))
            scaler.scale(loss).backward()
            scale = scaler.get_scale()
            scaler.step(optimizer)
            scaler.update()
            skipped += scaler.get_scale() < scale
    assert run.status.skips.overflow == skipped > 2
    torch.testing.assert_close(run.weights(), model.cpu().state_dict(), rtol=0, atol=1e-6)


@on_each_device
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resume_is_exact(device, precision):
    config = small_job(device=device, precision=precision, deterministic=True)
    train(config, "data.workers=1", at={8: "quit"}, code=75)
    assert_identical(train(config), train(config, fresh=True))


@on_each_device
def test_a_checkpoint_continues_on_a_machine_without_a_gpu(device, cli):
    left = train(write_config(small_job(device=device)), at={8: "quit"}, code=75)
    assert {tensor.device.type for tensor in left.checkpoint()["model"].values()} == {"cpu"}
    cli.run("--resume", left.path, "device=auto", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert (Trained(left.path).status.step, Trained(left.path).status.device) == (18, "cpu")


@on_each_device
def test_the_speed_settings_change_no_result_beyond_rounding(device):
    data = {"train": {"_target_": "Digits", "split": "test"}}
    model = {"_target_": "ConvNet", "input_shape": [1, 8, 8], "outputs": 10, "channels": [4], "dropout": 0}
    config = small_job(device=device, data=data, model=model, optimizer="SGD", train={"epochs": 1})
    speed = {"channels_last": True, "tf32": True, "cuda_wait": "block"}
    tuned = train(config | {"speed": speed}, "data.on_device=true")
    torch.testing.assert_close(tuned.weights(), train(config).weights(), rtol=0, atol=1e-4)


@pytest.mark.slow
@on_each_device
def test_a_compiled_model_learns_the_same_and_saves_bare_keys(device):
    compiled, eager = (train(plain_job(device=device, compile=flag)[0]) for flag in (True, False))
    torch.testing.assert_close(compiled.weights(), eager.weights(), rtol=0, atol=1e-5)
    assert compiled.checkpoint()["model"].keys() == eager.weights().keys()


@on_each_device
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_bce_loss_is_computed_outside_autocast(device, precision, monkeypatch):
    def as_on_a_gpu(output, *others, _own=functional.binary_cross_entropy, **options):
        assert not torch.is_autocast_enabled(device)
        return _own(output, *others, **options)

    monkeypatch.setattr(functional, "binary_cross_entropy", as_on_a_gpu)
    config = small_job(data={"train": here("masks")}, model=here("probabilities"), loss="BCELoss", metrics=[])
    with pytest.warns(UserWarning, match="use BCEWithLogitsLoss"):
        losses = train(config, f"device={device}", f"precision={precision}").values("train/loss")
    assert losses[1] == pytest.approx(train(config, fresh=True).values("train/loss")[1], rel=0.02)


@on_each_device
def test_running_out_of_memory_ends_the_run_and_it_can_go_on(device):
    class Greedy:
        is_on = True

        def before_update(self, run):
            if run.step == 9 and Greedy.is_on:
                if device == "cpu":
                    raise torch.OutOfMemoryError("out of memory")
                torch.empty(1 << 48, device=device)  # refused at once

    config = small_job(device=device, deterministic=True, callbacks={"greedy": Greedy()})
    assert train(config, run_dir="failed", code=1).ending.reason.startswith("out of memory")
    Greedy.is_on = False
    assert_identical(train(config, run_dir="failed"), train(config, run_dir="whole"))


@pytest.mark.slow
def test_the_gpu_benchmark_can_be_rehearsed_on_the_cpu():
    command = [sys.executable, "-m", "benchmarks", "gpu", "--rounds", "1"]
    env, root = os.environ | {"CUDA_VISIBLE_DEVICES": ""}, Path(__file__).parents[3]
    printed = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, check=True).stdout
    assert "ResNet-18: tui-trainer" in printed and "GPT: tui-trainer" in printed and "rehearsal" in printed


@on_each_device
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_devices_random_numbers_follow_from_the_seed(device, deterministic):
    def draws(*purpose):
        Seeder(0, torch.device(device, 0)).reseed(*purpose)
        return torch.rand(8, device=device).tolist()

    torch.use_deterministic_algorithms(deterministic)
    try:
        assert draws("step", 1) == draws("step", 1) != draws("step", 2)
    finally:
        torch.use_deterministic_algorithms(False)


def test_autocast_around_fit_is_warned_of():
    with pytest.warns(UserWarning, match="set `precision`") as caught, torch.autocast("cpu"):
        fit(small_job(), headless=True)
    assert caught[0].filename == __file__


class Reads(TorchFunctionMode):
    """Counts the calls that would make the CPU wait for a GPU, and says of each tensor that it is on one."""

    WAITING = ("item", "tolist", "numpy", "cpu", "nonzero", "equal", "__bool__", "__int__", "__float__")
    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function == torch.Tensor.is_cpu.__get__:
            return False
        self.count += getattr(function, "__name__", "") in self.WAITING
        return function(*arguments, **options or {})


class Between:
    """Holds a context from the end of step 2 to the end of step 9."""

    def __init__(self, context):
        self._context, self._stack = context, contextlib.ExitStack()

    def step_end(self, run, applied):
        if run.step == 2:
            self._stack.enter_context(self._context)
        elif run.step == 9:
            self._stack.close()


def watched_job(context, **keys):
    settings = {"steps_per_epoch": 10, "epochs": 1, "accumulate": 2, "clip_norm": 1.0}
    config, _ = plain_job(
        batch_norm=True, train=settings, optimizer="AdamW", metrics=["accuracy", "f1"], **keys
    )
    return config | {"callbacks": {"watch": Between(context)}, "log": {"layers": False, "system": False}}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_reads_from_the_device_once(precision):
    reads = Reads()
    train(watched_job(reads, precision=precision))
    assert reads.count == 7


@pytest.mark.gpu
def test_a_step_waits_for_the_gpu_once():
    waits = []

    @contextlib.contextmanager
    def counting():
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            yield
            torch.cuda.set_sync_debug_mode("default")
        waits.extend(warning for warning in caught if "called a synchronizing" in str(warning.message))

    train(watched_job(counting(), device="cuda"))
    assert len(waits) == 7


@pytest.mark.gpu
def test_nvml_reads_the_gpu_in_use(tmp_path):
    held, readings, over = torch.zeros(1 << 26, device="cuda"), [], threading.Event()
    watch_system(tmp_path, lambda reading: (readings.append(reading), over.set()), over)
    (gpu,) = [gpu for gpu in readings[0].gpus if gpu.in_use]
    assert held.nbytes <= gpu.memory_used <= gpu.memory_total
    assert gpu.name == torch.cuda.get_device_name()
