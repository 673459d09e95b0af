"""Whatever the terminal's size, everything draws, and fills it exactly."""

import random

import pytest

from tests.dashboard.fakes import CONFIG, FakeRun, dashboard, eventful_run, piloted
from tui_trainer.dashboard.widgets import Panel

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # NumPy's would land in the user's log

# Each scene's keys lead on from the scene before.
RUN_SCENES = [
    *([key] for key in "12"),
    ["enter", "left", "plus"],
    *([key] for key in "34vv5678"),
    ["slash", "e"],
    *(["escape", key] for key in ("question_mark", "ctrl+p", "x", "L", "r", "c", "o")),
]


def any_size(chance):
    """Mostly small, as that is where room runs out."""
    return tuple(round(most ** chance.random()) for most in (250, 70))


async def draws_at_any_size(user, chance):
    """A panel is cheap to try at many sizes, and a whole screen at few."""
    for panel in user.app.screen.query(Panel):
        for _ in range(40 if panel.size else 0):
            panel.draw(*any_size(chance))
    size = any_size(chance)
    await user.pilot.resize_terminal(*size)
    await user.settled()
    assert [strip.cell_length for strip in user.strips] == [size[0]] * size[1]


@piloted
async def test_every_view_and_dialog_of_a_live_run(tmp_path):
    chance = random.Random(0)
    run = eventful_run(tmp_path / "runs/digits/001").turn("running", "")
    other = FakeRun(tmp_path / "runs/digits/002", CONFIG | {"seed": 1}).start().train(2).turn("finished")
    async with dashboard(run, [other.folder]) as user:
        for keys in RUN_SCENES:
            await user.pilot.resize_terminal(160, 45)
            await user.press(*keys)
            await user.settled()
            await draws_at_any_size(user, chance)


@piloted
async def test_the_start_screen(run):
    chance = random.Random(0)
    run.turn("finished")
    async with dashboard(None) as user:
        await user.sees("finished")
        for _ in range(3):
            await draws_at_any_size(user, chance)
