import inspect

import pyte
import pytest
from textual.screen import Screen

from tests.dashboard.fakes import dashboard, eventful_run, piloted
from tui_trainer.dashboard.terminal import app as terminal
from tui_trainer.dashboard.terminal.app import Encoded


class Output:
    """What the app would send, as a terminal shows it."""

    def __init__(self, monkeypatch):
        self.screen, self.frames = pyte.Screen(80, 24), []
        monkeypatch.setattr("textual.app.App._display", lambda app, _, update: self._take(app, update))

    def _take(self, app, update):
        if isinstance(update, Encoded) and (sent := update.render_segments(app.console)):
            pyte.Stream(self.screen).feed(sent)
            self.frames.append("\n".join(row.rstrip() for row in self.screen.display))


@pytest.fixture
def output(monkeypatch):
    monkeypatch.setattr(terminal, "_LONGEST_HOLD_SECONDS", 600)
    monkeypatch.setattr("tui_trainer.dashboard.views.base._BUDGET_SECONDS", 600)
    return Output(monkeypatch)


@pytest.mark.slow
@piloted
async def test_each_key_draws_one_frame_which_is_the_whole_answer(tmp_path, output):
    async with dashboard(eventful_run(tmp_path / "run").turn("finished")) as user:
        await user.settled()
        for key in ("2", "enter", "question_mark", "down", "question_mark", "1"):
            output.frames.clear()
            await user.press(key)
            shown = await user.settled()
            assert output.frames == [shown], key


@piloted
async def test_a_layout_needs_no_frame_while_frames_are_held(run, output):
    async with dashboard(run) as user:
        await user.settled()
        user.app.page._update_timer.stop()
        user.burst("2")
        await user.until(lambda: "6 charts" in output.frames[-1])


@piloted
async def test_a_key_that_takes_its_time_holds_the_screen_only_briefly(run, output, monkeypatch):
    async with dashboard(run) as user:
        await user.settled()
        monkeypatch.setattr(terminal, "_LONGEST_HOLD_SECONDS", 0.01)
        user.app.hold_frames()
        user.app.notices.tell("still at it")
        await user.until(lambda: "still at it" in output.frames[-1])


@piloted
async def test_a_hold_that_ends_while_a_view_is_mounted_loses_no_frame(run, output):
    async with dashboard(run) as user:
        await user.settled()
        user.app.hold_frames()
        with user.app.batch_update():
            output.frames.clear()
            user.app.notices.tell("still at it")
            user.app.page.redraw()
            user.app.show_frame()
            assert output.frames == []
        user.app.show_frame()
        assert "still at it" in output.frames[-1]


@piloted
async def test_nothing_is_drawn_once_the_app_closes(run):
    async with dashboard(run) as user:
        await user.settled()
        page = user.app.page
    with user.app._context():
        page.redraw()
    assert not page.view.children


@piloted
async def test_the_run_goes_on_around_a_dialog_in_its_own_colours(run, output):
    async with dashboard(run) as user:
        await user.settled()
        header = [*user.strips[0].simplify()]
        await user.press("x")
        await user.sees("Stop the run early?")
        assert [*user.strips[0].simplify()] == header
        run.train(1)
        await user.until(lambda: " 400/2,000" in output.frames[-1].splitlines()[0])
        assert "Stop the run early?" in output.frames[-1]


def test_what_we_override_is_still_called():
    assert "self._screen_resized(" in inspect.getsource(Screen)


@piloted
async def test_a_resize_under_a_dialog_leaves_the_screen_of_that_size(run):
    async with dashboard(run, size=(120, 40), typed_ahead=["x"]) as user:
        await user.until(lambda: "Stop the run" in user.text and "━ val" in user.text)
        await user.pilot.resize_terminal(60, 16)
        await user.until(lambda: "? help" in user.text.splitlines()[-1] and len(user.strips) == 16)
        await user.press("escape")
        await user.until(lambda: user.app.page.has_class("-narrow", "-low") and "Stop the" not in user.text)
