"""TensorBoard folders on show, and laid over our runs."""

import math
import shutil
from pathlib import Path

import pytest

from tests.dashboard.fakes import dashboard, piloted
from tests.support.event_files import write_scalars
from tui_trainer.dashboard.chart.curves import XAxis, build_chart
from tui_trainer.dashboard.data.detail import nearest_value
from tui_trainer.dashboard.data.history import History
from tui_trainer.dashboard.data.series import COUNT, FIRST, HIGH, TOTAL
from tui_trainer.run.read.sources import link_to, runs_at

CURVES = {
    "[b]odd\x1b": {0: math.inf},
    "Loss/val": {0: 3, 1: 2, 2: 1},
    "Loss/train": {step: 1 / (step + 1) for step in range(0, 1000, 10)},
}


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr("tui_trainer.run.read.tensorboard.curves._LOOK_SECONDS", 0)
    monkeypatch.setattr("tui_trainer.run.read.tensorboard.curves._LOOK_SHARE", math.inf)


def link(path="logs"):
    return link_to(runs_at(Path(path))[0])


def shown(history, name="loss"):
    history.read(math.inf)
    return dict(zip(*history.buckets(name)[[FIRST, HIGH]].tolist(), strict=True))


def test_a_history_follows_restarts_purges_and_a_fresh_start():
    write_scalars("logs", {"loss": {0: 1, 10: 1, 20: 1}})
    assert shown(history := History(link())) == {0: 1, 10: 1, 20: 1}
    write_scalars("logs", {"loss": {10: 2, 30: 2}})
    assert shown(history) == {0: 1, 10: 2, 20: 1, 30: 2}
    assert nearest_value(history, "loss", 12) == (10, 2)
    write_scalars("logs", {}, purge_step=20)
    assert (shown(history), history.last_step) == ({0: 1, 10: 2}, 10)
    shutil.rmtree("logs")
    assert shown(history) == {}
    write_scalars("logs", {"loss": {5: 3}})
    assert shown(history) == {5: 3}


def test_a_long_folder_shows_its_start_first_and_then_all_of_it(monkeypatch):
    monkeypatch.setattr("tui_trainer.dashboard.data.history._CHUNK_BYTES", 4096)
    write_scalars("logs", {"loss": dict.fromkeys(range(3000), 1)})
    write_scalars("logs", {"loss": dict.fromkeys(range(2500, 4000), 2)})
    history = History(link())
    assert history.read(0) and 0 < history.last_step < 200
    assert not history.read(math.inf)
    assert history.buckets("loss")[[COUNT, TOTAL]].sum(axis=1).tolist() == [4000, 2500 + 2 * 1500]
    assert [nearest_value(history, "loss", step) for step in (2499, 2500)] == [(2499, 1), (2500, 2)]
    assert XAxis(history, "time").at(1234) == pytest.approx(1234)


@piloted
async def test_the_views_show_the_tags_and_offer_no_steering():
    write_scalars("logs", CURVES)
    async with dashboard(link(), size=(120, 30)) as user:
        await user.sees("╭─ Loss/train log")
        await user.sees("╭─ Loss/val log")  # by epoch, so in a chart of its own
        assert build_chart(user.app.session, "", "Loss/val").x_range == (0, 2)
        await user.sees(r"[b]odd\x1b")
        write_scalars("logs", {"Loss/train": {1500: 0.25}})
        await user.sees("step 1,500")
        assert "pause" not in user.text and "NaN" not in user.text
        await user.press("2", "enter", "left")
        await user.sees("step 1,500   value 0.25")
        for key in "456789":
            await user.press(key)
            await user.sees("only scalars are read")
        await user.press("s")
        await user.sees("read-only")


@piloted
async def test_it_is_picked_and_laid_over_our_curve_of_the_same_meaning(run):
    write_scalars("logs/theirs", CURVES)
    async with dashboard(run, size=(120, 30)) as user:
        await user.press("c")
        await user.sees("TensorBoard")
        await user.press("enter")
        await user.sees("990")
        session = user.app.session
        assert [curve.label for curve in build_chart(session, "", "train/loss").curves][-1] == "theirs"
        assert "Loss/train" not in session.names and "[b]odd\x1b" in session.names


@piloted
async def test_the_start_screen_opens_it():
    write_scalars("logs/theirs", CURVES)
    async with dashboard(None) as user:
        await user.sees("logs/theirs")
        await user.press("down")
        await user.sees("look at it")
        assert "c continue" not in user.text
        await user.press("enter")
        await user.sees("latest values")
