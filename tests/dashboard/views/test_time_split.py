import re

import pytest

from tests.dashboard.fakes import dashboard, piloted
from tui_trainer.run import events

SPLIT = {"data": 3.5, "compute": 6.5, "evaluation": 0.0, "saving": 0.0, "steps": 100, "forward": 0.5}
SPLIT |= {"backward": 1.0, "update": 0.3, "callbacks": {"ema": 0.1, "pictures": 4.5}}


@pytest.mark.parametrize("size", [(60, 16), (160, 45)], ids=["60x16", "160x45"])
@piloted
async def test_a_slow_callback_is_named_in_place_of_the_loader(run, size):
    async with dashboard(run.emit(events.Timing(**SPLIT)), size=size) as user:
        await user.sees("45% in pictures" if size[0] > 60 else "samples/s")
        await user.press("5")
        await user.sees("The callback pictures takes 45% of the time.")
        text = await user.settled()
        assert re.search(r"pictures .* 45% +45 ms", text) and re.search(r"backward .* 10% +10 ms", text)
        assert "loader" not in text


@piloted
async def test_a_key_profiles_and_shows_the_operations(run):
    operations = [events.Operation("aten::mm", 40, 0.3), events.Operation("aten::add_", 10, 0.1)]
    async with dashboard(run) as user:
        await user.press("5", "v")
        await user.sees("has not been profiled")
        await user.press("P")
        await user.until(lambda: run.asked == ["profile"])
        user.app.session.notices.pending.clear()
        run.emit(events.Profiled(id="", steps=10, on="CPU", seconds=0.5, operations=operations))
        await user.sees("aten::mm")
        assert re.search(r"60.0% +30 ms +4 +aten::mm", user.text)
        await user.press("escape")
        await user.sees("time goes")
        await user.press("v")
        await user.sees("aten::add_")
