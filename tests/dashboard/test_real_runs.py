"""The keys against the real engine, which trains in a thread as it does under the installed command."""

import math
import time
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.dashboard.fakes import dashboard, piloted
from tests.engine.turns.gans import gan_job
from tests.support.training import Trained, assert_identical, small_job, train, write_config
from tui_trainer.cli.interactive import LocalHost
from tui_trainer.run.commands import Command
from tui_trainer.run.events import Segment
from tui_trainer.run.read.reader import FolderLink
from tui_trainer.run.text import number
from tui_trainer.run.write.reporter import Recorder

ENDLESS = small_job(train={"epochs": 100_000}, checkpoint={"every_epochs": None})


@pytest.fixture
def host(monkeypatch):
    """Its runs take their time, and leave the processor to the dashboard."""
    log_step = Recorder.log_step
    monkeypatch.setattr(Recorder, "log_step", lambda *arguments: (log_step(*arguments), time.sleep(0.03)))
    host = LocalHost(SimpleNamespace(), SimpleNamespace(leave=None), None)
    host.drawn.set()
    yield host
    if host.current.ending is None:
        host.current.send(Command("quit"))
    assert host.current.wait(60)


@asynccontextmanager
async def training(host, config=ENDLESS):
    launch = host.launch(write_config(config))
    async with dashboard(launch, host=host) as user:
        await user.until(lambda: launch.status().step > 0)
        yield user, launch, Trained(launch.folder.path)


async def answered(user, launch, *keys):
    before = len(launch.status().answers)
    await user.press(*keys)
    await user.until(lambda: len(launch.status().answers) > before, f"an answer to {keys}")
    answer = launch.status().answers[-1]
    assert answer.ok, answer.text
    return answer


@piloted
async def test_pause_save_halve_evaluate_and_stop_take_effect(host):
    async with training(host) as (user, launch, run):
        step = (await answered(user, launch, "p")).step
        await user.sees(" paused ")
        await answered(user, launch, "s")
        assert run.checkpoint(step)["step"] == step
        await answered(user, launch, "l")
        await user.sees("0.005 ×0.5")
        await answered(user, launch, "e")
        assert launch.status().step == step
        await answered(user, launch, "p")
        await user.until(lambda: launch.status().step > step)
        await user.press("x", "y")
        await user.sees(" finished ")
        assert launch.wait(60) and user.app.is_running
    rates = run.values("lr")
    assert (rates[step], rates[step + 1]) == (0.01, 0.005)
    assert step in run.values("val/loss") and run.folder.model.exists()


@piloted
async def test_a_run_of_less_than_an_epoch_is_counted_in_steps(host):
    async with training(host, small_job(train={"steps": 4})) as (user, _, _):
        await user.sees(" finished ")
        header = (await user.settled()).split("\n")[0]
        assert "step 4/4" in header and "epoch" not in header


@piloted
async def test_a_rate_is_set_and_a_rewind_leaves_a_dimmed_curve(host):
    async with training(host) as (user, launch, run):
        saved = (await answered(user, launch, "s")).step
        await answered(user, launch, "L", *"2e-3", "enter")
        await user.until(lambda: launch.status().step > saved + 8)
        await answered(user, launch, "p")
        await user.until(lambda: saved in user.app.session.history.facts.checkpoints)
        await answered(user, launch, "r", *"pinned", "enter")
        await user.sees("◀")
        assert (launch.status().step, launch.status().lr) == (saved, pytest.approx(2e-3))
        assert user.app.session.history.abandoned and max(run.values("lr")) == saved


@piloted
async def test_q_saves_and_o_continues_from_the_checkpoint(host):
    async with training(host) as (user, launch, run):
        await user.press("q", "y")
        await user.until(lambda: user.app.return_value == "quit")
    assert launch.wait(60) and launch.ending.exit_code == 75
    left_at = run.status.step
    assert run.checkpoint()["step"] == left_at
    async with dashboard(FolderLink(run.folder), host=host) as user:
        await user.sees(" interrupted ")
        await user.press("o", *"last", "enter")
        await user.until(
            lambda: user.app.session.link is host.current and host.current.status().step > left_at
        )
    assert [(segment.cause, segment.step) for segment in run.events(Segment)][-1] == ("resume", left_at)


@piloted
async def test_o_applies_an_edit_live_or_saves_and_starts_a_new_run(host):
    async with training(host) as (user, launch, run):
        write_config(ENDLESS | {"optimizer": {"_target_": "AdamW", "lr": 0.02}, "seed": 5})
        await user.press("o", *"job", "enter")
        await user.sees("apply 1 live")
        await answered(user, launch, "a")
        assert launch.status().lr == pytest.approx(0.02)
        await user.press("o", *"job", "enter")
        await user.sees("save, then new run")
        assert "optimizer.lr" not in user.text
        await user.press("n")
        await user.sees("running  small/002")
    assert (run.status.state, run.checkpoint()["step"]) == ("interrupted", run.status.step)


@piloted
async def test_o_compares_with_the_run_as_it_is_though_the_screen_has_not_looked_yet(host, monkeypatch):
    monkeypatch.setattr("tui_trainer.dashboard.screens.run.RunScreen._look", lambda *_: None)
    async with training(host) as (user, launch, _):
        write_config(ENDLESS | {"optimizer": {"_target_": "AdamW", "lr": 0.02}, "seed": 5})
        await user.press("o", *"job", "enter")
        await user.sees("differs from this run")
        assert "apply 1 live" in user.text
        await answered(user, launch, "a")
        await user.press("o", *"job", "enter")
        await user.sees("differs from this run")
        assert "seed" in user.text and "optimizer.lr" not in user.text


@piloted
async def test_an_attached_dashboard_steers_through_the_folder(host):
    launch = host.launch(write_config(ENDLESS))
    async with dashboard(FolderLink(launch.folder)) as user:
        await user.sees(" running ")
        await answered(user, launch, "l")
        await user.sees("0.005 ×0.5")
        await user.press("q")
    assert user.app.return_value == "quit" and launch.status().state == "running"


@piloted
async def test_a_dashboard_run_is_bit_identical_to_a_headless_one(host):
    config = small_job(train={"epochs": 8})
    headless = train(config, run_dir="headless")
    async with training(host, config) as (user, launch, run):
        await user.press(*"24815")
        await user.sees(" finished ")
        assert launch.wait(60)
    assert_identical(run, headless)


@piloted
async def test_a_diverged_run_shows_its_diagnosis():
    unstable = Path(__file__).parents[2] / "configs/unstable.yaml"
    run = train(unstable, "log.system=false", code=3)
    assert not math.isfinite(run.status.metrics["grad_norm"])
    async with dashboard(FolderLink(run.folder), size=(200, 40)) as user:
        await user.sees(run.status.reason)
        await user.sees("✗")
        await user.press("4")
        await user.sees(f"NaN diagnosis, step {run.status.diagnosis.step:,}")
        await user.sees("exploding")
        assert run.status.diagnosis.text.partition(": ")[2][:100] in user.text


@piloted
async def test_a_gan_is_steered_turn_by_turn_and_rewound_to_one_of_its_pictures(host):
    samples = {"_target_": "NoiseSamples", "generator": "picture", "shape": 2, "every_steps": 3}
    keys = {
        "train": {"epochs": 100_000},
        "checkpoint": {"every_steps": 4, "every_epochs": None, "keep": None},
    }
    async with training(host, gan_job(callbacks={"samples": samples}, **keys)) as (user, launch, run):
        await user.until(lambda: launch.status().step > 12)
        step = (await answered(user, launch, "p")).step
        await user.until(lambda: step in run.values("train/loss"), "the journal to have the last step")
        for turn in "dg":
            loss, norm = (
                number(run.values(name)[step]) for name in (f"train/{turn}/loss", f"grad_norm/{turn}")
            )
            await user.sees(f"loss {loss}")
            await user.sees(f"gradient norm {norm}")
        assert (await answered(user, launch, "n", "n", "l")).command == "lr g 0.5x"
        for words in ("▸ g", "0.005 ×0.5", "halve lr g"):
            await user.sees(words)
        assert (await answered(user, launch, "n", "l")).command == "lr 0.5x"
        assert launch.status().turns == {"d": 0.5, "g": 0.25}

        await user.press("4", "v", *["[" for _ in range(step // 30 + 1)], *["right"] * 3)
        await user.sees("step 9, 4 of")
        await user.press("enter")
        await user.sees("Rewind to step 8?")
        await answered(user, launch, "y")
        await user.sees("step 6, 3 of 3")
