import re
import signal
import tempfile
import wave
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from tests.cli.parts import own
from tests.engine import delays
from tests.support.process import wait_for
from tests.support.training import part, small_job, train, write_config
from tui_trainer.run import text


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    """Every check must leave this empty, and make no run."""
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    assert not list(folder.glob("tui-trainer-*"))
    assert not Path("runs").exists()


@pytest.fixture
def check(command):
    def run(*words, data=None, code=0, **keys):
        config = small_job(**keys)
        config["data"] |= data or {}
        return command("check", write_config(config), *words, code=code)

    return run


def squeezed(report):
    return re.sub(" +", " ", report.stdout)


def test_the_report_tells_what_the_job_is(check):
    report = squeezed(check("optimizer.lr=${vars.rate}", "vars.rate=0.02"))
    for line in (
        "optimizer.lr 0.02",
        "train 22 samples, 6 batches",
        "val 10 samples, 3 batches",
        "batch[0] float32 [4, 4]",
        "batch[1] int64 [4]",
        "0 Linear [4, 8] 40",
        "83 trainable and 0 frozen parameters",
        "for 18 steps",
        "exact: resumed at step 9",
    ):
        assert f" {line}" in report


def test_the_config_leaves_out_the_defaults_of_optional_sections(check):
    report = squeezed(check("folds=2", "data.val=null", "groups.biases.ndim=1"))
    assert "groups.biases.ndim [1]" in report and "folds.k 2" in report
    assert "groups.biases.lr" not in report and "folds.only" not in report


def test_its_figures_are_those_of_a_real_run(check):
    report = squeezed(check("--steps", 6))
    run = train(small_job(), run_dir="real")
    for step in (1, 6):
        assert f"step {step} train/loss {text.number(run.values('train/loss')[step])} " in report
    assert f"val/loss {text.number(run.values('val/loss')[6])} " in report


@pytest.mark.parametrize(
    ("keys", "verdict"),
    [
        ({"data": {"train": own("OwnGenerator")}}, "NOT EXACT: after a resume at step 10, step 11 got other"),
        ({"data": {"train": own("OwnGenerator")}, "memory": {"split": "auto"}}, "step 11 got other samples"),
        ({"model": own("Counting")}, "step 10 got the same samples, but gave another train/loss"),
        ({"data": {"train": own("SavedGenerator")}}, "  exact: resumed at step 10"),
        ({"data": {"train": own("Stream")}}, "  exact: resumed at step 10"),
        ({"data": {"workers": 1}, "train": {"epochs": 4, "accumulate": 2}}, "  exact: resumed at step 6"),
        ({"callbacks": {"ema": "EMA"}, "scheduler": "CosineAnnealingLR"}, "  exact: resumed at step 9"),
        ({"model": own("OneAtATime")}, "  exact: resumed at step 9"),
        ({"train": {"steps": 1}}, "not tested: the run ended after 1 step"),
        ({"stop": {"target": 100}}, "not tested: the run ended after 6 steps"),
        ({"stop": {"target": 100, "min_epochs": 2}}, "  exact: resumed at step 9"),
    ],
)
def test_whether_a_resume_is_exact(check, keys, verdict):
    assert verdict in check(**keys).stdout


def test_a_slow_loader_is_named_and_sets_the_estimate(check):
    report = check("--steps", 4, "train.epochs=100", data={"train": own("Slow")}).stdout
    assert float(re.search(r"loader alone +([\d.]+) ms", report)[1]) >= 4 * 5
    minutes, seconds = map(int, re.search(r"about (\d+)m (\d+)s for 5,000 steps", report).groups())
    assert 60 * minutes + seconds >= 5000 * 4 * 0.005


@pytest.mark.slow
def test_a_slow_callback_is_named(check):
    slow = {"_target_": f"{delays.__file__}:Dawdling", "seconds": 0.2}
    with mock.patch("tui_trainer.cli.check.speed._MOST_REPEATS", 3):
        report = check("--steps", 4, callbacks={"pictures": slow}).stdout
    assert "The callback pictures takes" in report


def test_the_estimate_knows_of_streams_and_folds(check):
    assert "not known, as data.train has no length" in check(data={"train": own("Stream")}).stdout
    assert "for 12 steps in each of 3 folds" in check(folds=3, data={"val": None}).stdout


@pytest.mark.parametrize("when", ["training", "evaluation"])
def test_a_fault_in_the_users_code_shows_its_place(check, when):
    report = check(model=own("Faulty", when=when), train={"steps": 4}, code=1)
    assert f"error: KeyError: 'a fault in {when}'" in report.stderr
    assert 'parts.py", line' in report.stderr
    assert "batch[0]" in report.stdout


def test_a_fault_in_the_test_set_shows_now_and_not_at_the_end(check):
    report = check(data={"test": own("ramps", shape=[5], low=0, high=1)}, code=1)
    assert "shapes cannot be multiplied" in report.stderr


def test_divergence_is_explained(check):
    report = check(model=own("Faulty", when="nan"), code=3)
    assert "a non-finite value first appears" in report.stderr
    assert "saved as" not in report.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.dropuot=1"], "did you mean `dropout`"),
        (["monitor={name: val/nothing, mode: max}"], "nothing logs val/nothing"),
        (["--steps", "1"], "at least 2"),
        (["--sample-rate", "0"], "in Hz"),
    ],
)
def test_mistakes_are_refused(check, words, message):
    report = check(*words, code=2)
    assert message in report.stderr
    assert "Traceback" not in report.stderr


def test_a_secret_is_not_printed(check, monkeypatch):
    monkeypatch.setenv("TOKEN", "open-sesame")
    report = check(vars={"token": "${env:TOKEN}"})
    assert "vars.token ${env:TOKEN}\n" in squeezed(report)
    assert "open-sesame" not in report.stdout + report.stderr


def check_samples(check, shape, low, high, *words, code=0):
    model = {"_target_": "MLP", "inputs": int(np.prod(shape)), "outputs": 3}
    data = {"train": own("ramps", shape=shape, low=low, high=high), "val": None}
    return check("--samples", "seen", "--steps", 2, *words, data=data, model=model, code=code)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-2, 2)])
@pytest.mark.parametrize("shape", [[1, 6, 7], [3, 6, 7], [6, 7, 3], [6, 7]])
def test_pictures_are_written_as_png(check, shape, low, high):
    check_samples(check, shape, low, high)
    assert len(list(Path("seen").iterdir())) == 4
    pixels = np.asarray(Image.open("seen/batch-0-sample-3-label-2.png"), dtype=float)
    expected = np.linspace(0, 255, np.prod(shape)).reshape(shape)
    expected = expected if shape[-1] == 3 else expected.reshape(-1, 6, 7).transpose(1, 2, 0)
    assert np.abs(pixels - expected).max() <= 0.51


def test_sounds_are_written_as_wav(check):
    check_samples(check, [2, 1200], -1, 1, "--sample-rate", 8000)
    with wave.open("seen/batch-0-sample-0-label-2.wav") as file:
        assert (file.getnchannels(), file.getframerate()) == (2, 8000)
        frames = np.frombuffer(file.readframes(1200), "<i2").reshape(1200, 2)
    assert np.abs(frames.T.flatten() - np.linspace(-32767, 32767, 2400)).max() <= 0.51


def test_samples_that_cannot_be_written(check):
    assert "no tensor of the batch is shaped like" in check_samples(check, [9], 0, 1).stdout
    Path("seen").write_text("mine")
    assert "cannot write seen" in check_samples(check, [6, 7], 0, 1, code=2).stderr
    assert Path("seen").read_text() == "mine"


@pytest.mark.slow
def test_a_signal_that_meets_a_finalizer_is_not_lost(cli):
    Path("mine.py").write_text(
        "import signal, time\n"
        "class Doomed:\n"
        "    def __del__(self):\n"
        "        signal.raise_signal(signal.SIGTERM)\n"
        "def step(model, batch, context):\n"
        "    Doomed()\n"
        "    time.sleep(600)\n"
    )
    cli.run("check", write_config(small_job(step="mine.py:step")), code=128 + signal.SIGTERM)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing_either(cli, temporary, number):
    config = small_job(train={"epochs": 10**6})
    config["data"] |= {"train": part("Augmented"), "workers": 1}
    process = cli.start(
        *("check", write_config(config), "--steps", 10**6),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    )
    wait_for(lambda: list(temporary.glob("*/checkpoints/*.pt")))
    process.send_signal(number)
    _, stderr = process.communicate(timeout=120)
    assert (process.returncode, stderr) == (128 + number, "")
