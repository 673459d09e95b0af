import re

import pytest

from tests.dashboard.fakes import CONFIG, FakeRun, dashboard, piloted
from tests.support.event_files import write_scalars
from tui_trainer.dashboard import catalog
from tui_trainer.dashboard.data.glance import small_curve
from tui_trainer.run.files import FileLock
from tui_trainer.run.tags import read_tags


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr("tui_trainer.dashboard.screens.start._REFRESH_SECONDS", 0.02)
    monkeypatch.setattr("tui_trainer.dashboard.home._SURVEY_SHARE", 1)


@pytest.fixture
def runs(tmp_path):
    """The newest first, they are 2, 3 and 1."""
    return [
        FakeRun(tmp_path / f"runs/job/00{number}", CONFIG | {"optimizer.lr": lr})
        .start()
        .train(epochs)
        .turn(state)
        for number, lr, epochs, state in [
            (1, 0.1, 1, "failed"),
            (2, 0.3, 3, "finished"),
            (3, 0.2, 2, "finished"),
        ]
    ]


def order(user):
    return "".join(re.findall(r"run +runs/job/00(\d)", user.text))


@piloted
async def test_it_follows_new_and_live_runs_and_the_cursor_stays_on_its_run(runs, tmp_path):
    async with dashboard(None) as user:
        await user.until(lambda: re.search(r"runs/job/002 +finished +15% +0\.4\d+ .* ▇[▁-▇]{8}▁", user.text))
        await user.press("down")
        assert "optimizer.lr=0.3" in user.text
        lock = (live := FakeRun(tmp_path / "runs/job/004").start().train(1)).go_live()
        await user.until(lambda: re.search(r"004 +running +5%", user.text))
        live.train(1).turn("paused")
        await user.until(lambda: re.search(r"004 +paused +10%", user.text))
        assert order(user) == "4231" and "optimizer.lr=0.3" in user.text
        lock.release()
        await user.until(lambda: re.search(r"004 +lost", user.text))


@piloted
async def test_it_sorts_and_filters_and_keeps_both_over_a_look_at_a_run(runs):
    async with dashboard(None) as user:
        for expected in ("132", "231"):
            await user.press("s")
            await user.paste("optimizer.lr")
            await user.press("enter")
            await user.until(lambda expected=expected: order(user) == expected)
        await user.press("slash", *"fini", "enter", "end", "enter")
        await user.sees("Overview")
        assert user.app.session.folder == runs[2].folder
        await user.press("escape")
        await user.sees("2 of 3 runs")
        assert order(user) == "23" and "optimizer.lr=0.2" in user.text
        await user.press("slash")
        await user.paste("optimizer.lr=1e-1")
        await user.press("enter")
        assert order(user) == "1"
        await user.press("escape")
        assert order(user) == "231"


@piloted
async def test_marked_runs_are_tagged_and_compared(runs):
    async with dashboard(None) as user:
        await user.press("down", "space", "down", "space", "number_sign")
        await user.paste("[b]x good")
        await user.press("enter")
        await user.until(lambda: user.text.count("[b]x good") == 3)
        await user.press("enter")
        await user.until(lambda: re.search(r"optimizer.lr +0.3 +0.2", user.text))
        await user.press("escape", "escape", "number_sign")
        await user.paste("-good")
        await user.press("enter")
    assert [read_tags(run.folder) for run in runs] == [[], ["[b]x", "good"], ["[b]x"]]


@piloted
async def test_it_deletes_only_after_a_yes_and_never_a_live_run(runs):
    (lock := FileLock(runs[0].folder.lock_file)).acquire(0)
    async with dashboard(None) as user:
        await user.press("down", "D")
        await user.sees("Delete runs/job/002?")
        await user.press("enter", "escape")
        assert runs[1].folder.checkpoint_steps() == [100, 200, 300]
        await user.press("D", "c")
        assert runs[1].folder.checkpoint_steps() == [300]
        await user.press("D", "y")
        assert order(user) == "31" and not runs[1].folder.path.exists()
        await user.press("space", "down", "space", "D")
        await user.sees("runs/job/001 is live")
        await user.press("y", "escape")
    lock.release()
    assert runs[0].folder.holds_run() and runs[2].folder.holds_run()


@piloted
async def test_a_tensorboard_folder_is_neither_read_nor_changed(tmp_path, monkeypatch):
    write_scalars("logs", {"loss": {0: 1}})
    monkeypatch.delattr("tui_trainer.run.read.tensorboard.curves.Curves.read")
    async with dashboard(None) as user:
        for key in ("number_sign", "D"):
            await user.press("end", key)
            assert "logs holds TensorBoard's files" in user.text
    assert len(list((tmp_path / "logs").iterdir())) == 1


def test_a_large_data_set_hides_no_run(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "_MOST_FOLDERS", 2)
    monkeypatch.setattr(catalog, "_MOST_ENTRIES", 2)
    (tmp_path / "data/cats").mkdir(parents=True)
    assert len(catalog.walk(tmp_path).runs) == 3


def test_the_small_curve_leaves_out_undone_steps_and_shows_what_is_not_finite(tmp_path):
    run = FakeRun(tmp_path / "run").start().log({"train/loss": [100.0, 10.0]}).save()
    run.log({"train/loss": [1e9, 1e9]}).rewind(2).log({"train/loss": [1.0, float("nan")]})
    assert small_curve(run.folder) == "▇▄▁✗"
