import pytest

from tests.dashboard.fakes import FakeHost, FakeRun, dashboard, piloted
from tui_trainer.dashboard import app as app_module


@pytest.mark.parametrize("keys", [("q", "y"), ("ctrl+c",), ("question_mark", "ctrl+q")])
@piloted
async def test_quitting_waits_for_the_save(run, keys):
    async with dashboard(run) as user:
        await user.press("q", "escape", "escape", *keys, "ctrl+c")
        assert run.asked == ["quit"] and user.app.return_value is None
        run.turn("interrupted")
        await user.until(lambda: user.app.return_value == "quit")


@piloted
async def test_a_later_ctrl_c_leaves_a_step_that_hangs(run, monkeypatch):
    monkeypatch.setattr(app_module, "PATIENCE_SECONDS", 0)
    async with dashboard(run) as user:
        await user.press("ctrl+c")
        assert user.app.return_value is None
        await user.press("ctrl+c")
        assert user.app.return_value == "quit"


@piloted
async def test_q_leaves_at_once_while_starting(tmp_path):
    run = FakeRun(tmp_path / "run")
    async with dashboard(run) as user:
        await user.press("q")
    assert (run.asked, user.app.return_value) == (["quit"], "quit")


@pytest.mark.parametrize("key", ["q", "ctrl+c", "ctrl+q", "d"])
@piloted
async def test_an_attached_dashboard_just_closes(run, key):
    run.attached = True
    async with dashboard(run) as user:
        await user.press(key)
    assert (run.asked, user.app.return_value) == ([], "quit")


@piloted
async def test_d_detaches_unless_the_host_cannot(run):
    async with dashboard(run, host=FakeHost(no_detach="not from a notebook")) as user:
        await user.press("d")
        await user.sees("✗ not from a notebook")
        user.app.host = FakeHost()
        await user.press("d")
    assert (run.asked, user.app.return_value) == ([], "detach")
