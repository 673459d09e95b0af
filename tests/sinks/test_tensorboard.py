import html
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as ServerReader
from tensorboard.plugin_util import markdown_to_safe_html

from tests.callbacks.parts import ODD_TEXT
from tests.callbacks.tools import ours, own
from tests.support.process import wait_for_status
from tests.support.training import Trained, assert_identical, small_job, train, write_config
from tui_trainer.run.text import printable


def job(tensorboard=True, **keys):
    keys = {"checkpoint": {"every_steps": 4, "keep": None}} | keys
    return small_job(log={"system": False, "tensorboard": tensorboard}, **keys)


def board(run):
    return EventAccumulator(
        str(run.path / "tensorboard"), dict.fromkeys(["scalars", "images", "histograms"], 0)
    ).Reload()


def assert_equals_history(run):
    """In order and without doubles, by both of TensorBoard's readers. It keeps 32 bits of a value."""
    expected = {}
    for row in run.history():
        expected.setdefault(row.name, []).append((row.step, repr(float(np.float32(row.value)))))
    reader = board(run)
    shown = {
        tag: [(one.step, repr(one.value)) for one in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]
    }
    assert {tag: points for tag, points in shown.items() if points} == expected
    server = ServerReader(str(run.path / "tensorboard"), tensor_size_guidance={"scalars": 0}).Reload()
    for name, points in expected.items():
        assert [one.step for one in server.Tensors(name)] == [step for step, _ in points]


def test_it_has_the_history_and_the_config():
    run = train(job(vars={"note": "*é*"}))
    assert_equals_history(run)
    (text,) = board(run).Tensors("config")[0].tensor_proto.string_val
    assert text.decode().splitlines() == [
        f"    {line}" for line in run.folder.config.read_text().splitlines()
    ]


@pytest.mark.parametrize(
    "at", [{10: "rewind 4"}, {7: "rewind 6", 13: "rewind 0"}, {6: "eval", 9: ["eval", "eval"]}]
)
def test_no_curve_is_doubled(at):
    assert_equals_history(train(job(), at=at))


def test_what_a_rewind_undid_is_gone():
    run = train(job(), at={14: ["rewind 4", "quit"]}, code=75)
    assert run.status.step == 4
    assert_equals_history(run)


def test_the_last_evaluation_of_a_run_goes_when_its_limit_is_raised():
    train(job(train={"steps": 8}), run_dir="run")
    run = train(job(train={"steps": 12}), run_dir="run")
    assert list(run.values("val/loss")) == [6, 12]
    assert_equals_history(run)


@pytest.mark.parametrize("first", ["off", "removed", "behind", "torn"])
def test_a_launch_adds_what_the_files_lack(first):
    directory = Path("run/tensorboard")
    train(job(first != "off"), run_dir="run", at={5: "quit"}, code=75)
    if first == "removed":
        shutil.rmtree(directory)
    elif first == "behind":
        train(job(False), run_dir="run", at={9: "quit"}, code=75)
    elif first == "torn":
        with next(directory.glob("events.*")).open("ab") as file:
            file.write(b"\x40\0\0")
    assert_equals_history(train(job(), run_dir="run"))


def test_a_fork_has_its_parents_history():
    parent = train(job(), run_dir="parent")
    assert_equals_history(train(None, "optimizer.lr=0.1", resume=parent.folder.checkpoint(8), run_dir="fork"))


def test_after_a_kill_and_a_resume(cli):
    config = write_config(job(train={"steps": 10**6, "steps_per_epoch": 10**6}))
    rare_saves = "checkpoint.every_steps=null"
    train(config, rare_saves, run_dir="run", at={5: "quit"}, code=75)
    process = cli.start(config, rare_saves, "--run-dir", "run")
    run = Trained("run")
    wait_for_status("run", lambda status: status.step > 20 and len(board(run).Scalars("lr")) > 20)
    process.send_signal(signal.SIGKILL)
    process.wait()
    run = train(config, rare_saves, "train.steps=15", "optimizer.lr=0.1", run_dir="run")
    assert list(run.values("lr").values()) == pytest.approx([0.01] * 5 + [0.1] * 10)
    assert_equals_history(run)


class Draws:
    def epoch_end(self, run):
        run.log_image("sample", torch.full([2, 3], run.epoch, dtype=torch.uint8))


def test_images():
    run = train(job(callbacks={"draws": Draws}), at={14: "rewind 8"})
    images = board(run).Images("sample")
    assert [(image.step, image.width, image.height) for image in images] == [
        (6, 3, 2),
        (12, 3, 2),
        (18, 3, 2),
    ]
    assert images[-1].encoded_image_string == max((run.path / "images").iterdir()).read_bytes()


class KeepsGradient:
    def step_end(self, run, applied):
        self.gradient = run.model[0].weight.grad.clone()


def test_histograms_count_the_weights_and_gradients_and_change_nothing():
    kept = KeepsGradient()
    run = train(job({"histograms_every_steps": 9}, callbacks={"kept": kept}), run_dir="with")
    for tag, tensor in (
        ("weights/0.weight", run.weights()["0.weight"]),
        ("gradients/0.weight", kept.gradient),
    ):
        first, last = board(run).Histograms(tag)
        assert (first.step, last.step) == (9, 18)
        found = last.histogram_value
        assert found.bucket == torch.histc(tensor, 30).tolist()
        assert (found.min, found.max) == pytest.approx((tensor.min().item(), tensor.max().item()))
    assert_identical(run, train(job(False), run_dir="without"))


@pytest.mark.parametrize("extra", ["tensorboard", "mlflow"])
def test_a_missing_extra_is_named_before_anything_is_built(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    config = small_job(log={extra: True}, model={"_target_": lambda: pytest.fail("built")})
    assert f"pip install 'tui-trainer[{extra}]'" in train(config, code=2).ending.reason
    assert not Path("runs").exists()


def test_samples_stay_text_and_a_rewind_takes_them_out():
    talk = ours("Periodic", function=own("say_odd_things", _partial_=True), every_steps=4)
    run = train(job(callbacks={"talk": talk}), at={13: "rewind 4", 14: "quit"}, code=75)
    assert_equals_history(run)
    server = ServerReader(str(run.path / "tensorboard"), tensor_size_guidance={"text": 0}).Reload()
    shown = server.Tensors("../odd \\ud800/text_summary")
    assert [one.step for one in shown] == [4, 8, 12]
    page = markdown_to_safe_html(shown[0].tensor_proto.string_val[0])
    inside = page.removeprefix("<pre><code>").removesuffix("\n</code></pre>")
    assert "<" not in inside and html.unescape(inside) == printable(ODD_TEXT)
    (long,) = server.Tensors("train/loss/text_summary")[0].tensor_proto.string_val
    assert long.endswith(b"[and 50,007 more characters]")
