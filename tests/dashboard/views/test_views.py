import math
import re
import shutil
import subprocess
import sys

import pytest
from msgspec.structs import replace
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from tests.dashboard.fakes import CONFIG, FakeRun, dashboard, eventful_run, piloted
from tui_trainer.dashboard.shortcuts import VIEWS
from tui_trainer.dashboard.widgets import Panel
from tui_trainer.run import events
from tui_trainer.run.status import Members

VIEW_KEYS = [str(number) for number in range(1, len(VIEWS) + 1)]


class Screenshot(SingleFileSnapshotExtension):
    """As text, so that a change can be read in a diff. `pytest --snapshot-update` accepts one."""

    _file_extension = "txt"
    _write_mode = WriteMode.TEXT


@pytest.fixture
def other(tmp_path):
    config = CONFIG | {"optimizer.lr": 3e-4}
    return FakeRun(tmp_path / "runs/digits/002", config, seed=1).start().train(10, pace=0.4).turn("finished")


def colours(user):
    return {segment.style.color for strip in user.strips for segment in strip if segment.style} - {None}


@pytest.mark.parametrize("size", [(60, 16), (80, 24), (160, 45)], ids=["60x16", "80x24", "160x45"])
@piloted
async def test_each_view(tmp_path, other, size, snapshot):
    scenes = {name: [key] for name, key in zip(VIEWS, VIEW_KEYS, strict=True)}
    scenes |= {"enlarged": ["2", "enter", "left", "plus"], "confusion": ["4", "v"], "help": ["question_mark"]}
    async with dashboard(eventful_run(tmp_path / "runs/digits/001"), size=size) as user:
        for name, keys in scenes.items():
            if name in ("compare", "model"):  # on for the one, and off again
                user.app.session.toggle_overlay(other.folder)
            await user.press(*keys)
            assert await user.settled() + "\n" == snapshot(name=name, extension_class=Screenshot)


@piloted
async def test_the_chart_keys_change_scale_smoothing_and_axis(run):
    async with dashboard(run) as user:
        await user.sees("loss log")
        await user.press("g")
        await user.no_longer_sees("loss log")
        await user.press("a")
        await user.sees("╰ epoch ")
        await user.press("a")
        await user.sees(" 20s ")
        smooth = await user.settled()
        await user.press("m", "m", "m")
        await user.sees("smoothing: off")
        assert (await user.settled()).split("\n")[6:13] != smooth.split("\n")[6:13]


@piloted
async def test_a_finished_run_shows_the_rate_of_its_last_step(run):
    run.log({"lr": [0.0421]}).snapshot.lr = 0.0
    async with dashboard(run.turn("finished")) as user:
        assert "0.0421" in (await user.settled()).split("\n")[3]


@pytest.mark.parametrize(
    ("key", "detail"),
    [("optimizer.lr", "set live"), ("scheduler.max_lr", "set live"), ("train.clip_norm", "as configured")],
)
@piloted
async def test_the_rate_is_as_configured_only_until_a_key_of_it_is_set(run, key, detail):
    async with dashboard(run.steer(settings={key: 0.5}), size=(120, 40)) as user:
        assert detail in (await user.settled()).split("\n")[4]


@piloted
async def test_an_optimizer_without_a_rate_is_shown_as_such(tmp_path):
    run = FakeRun(tmp_path / "run").start().log({"train/loss": [2.0, 1.0], "grad_norm": [1.0, 0.5]})
    run.emit(events.EpochEnded(epoch=1, values={"train/loss": 1.5}, seconds=1)).snapshot.lr = None
    async with dashboard(run, size=(120, 40)) as user:
        text = await user.settled()
        assert "up to the optimizer" in text and "the optimizer has none" in text
        assert re.search(r"epoch +train/loss +time", text)


@piloted
async def test_a_mouse_leaves_an_enlarged_chart_and_reaches_actions_that_have_no_hint(run):
    async with dashboard(run, size=(60, 16)) as user:
        await user.press("2", "enter")
        await user.click("grid")
        await user.sees("6 charts")
        await user.click("help")
        await user.click("pick one")
        await user.sees("Halve the learning rate")
        await user.until(lambda: user.app.screen.table.action_move(1) or "Switch the theme" in user.text)
        while user.app.theme_name == "dark" and "Switch the theme" in await user.settled():
            await user.click("Switch the theme")  # the first click may only select it
        await user.sees("theme: light")


@piloted
async def test_the_monitored_loss_is_charted_and_named_however_many_others_there_are(run):
    run.log({f"train/{part}/loss": [9.0] for part in "abcd"}).evaluate({"val/loss": 0.4321})
    async with dashboard(run) as user:
        assert "val 0.4321" in await user.settled()


@piloted
async def test_every_scalar_has_a_chart_among_500(run):
    run.log({f"probe/{number:03d}": [number, number + 1.0] for number in range(500)})
    async with dashboard(run) as user:
        await user.press("2")
        await user.sees("1–4 of 506 charts")
        await user.press("pagedown", "down", "right", "up")
        await user.sees("5–8 of 506 charts")
        await user.press("end")
        await user.sees("probe/499")
        await user.press("slash", *"123", "enter")
        await user.sees("1 chart matching 123")
        await user.press("enter", "left")
        await user.sees("value 124.0")
        await user.press("escape", "escape")
        await user.sees("of 506 charts")
        await user.press("escape")
        await user.sees("best val/loss")
    assert run.asked == []


@piloted
async def test_a_spike_of_one_step_can_be_seen_and_zoomed_to_its_exact_value(tmp_path):
    run = FakeRun(tmp_path / "run").start()
    for start in range(0, 60_000, 5000):
        run.log({"train/loss": [1e4 / 3 if start + n == 41_234 else 1 + n % 7 / 10 for n in range(1, 5001)]})
    async with dashboard(run.turn("finished")) as user:
        await user.settled()
        await user.click("▲")  # in the overview, which enlarges the chart
        await user.sees("reads exact values")
        for _ in range(4):
            await user.settled()
            await user.click("▲")
            await user.press("plus", "plus")
        await user.settled()
        await user.click("▲")
        await user.sees("step 41,2")
        for _ in range(12):
            await user.press("plus")
            if (step := user.app.screen.view.closeup.cursor) == 41_234:
                break
            await user.press("left" if step > 41_234 else "right")
        await user.sees(f"step 41,234   value {1e4 / 3!r}")
        closeup = user.app.screen.view.closeup
        first, last = closeup.window
        await user.press("right_square_bracket")
        assert closeup.window[0] > first
        await user.press("left_square_bracket", "minus")
        assert closeup.window[1] - closeup.window[0] == 2 * (last - first)
        await user.press("0")
        await user.sees(" 60k ")


@piloted
async def test_the_log_follows_scrolls_and_is_searched(run):
    run.print(*(f"line {number} " + "." * 70 + f"end{number}" for number in range(100)))
    async with dashboard(run) as user:
        await user.press("8")
        await user.sees("line 99 ")
        await user.press("home")
        await user.sees("end0")  # on a second row
        run.print("a late [bold]Word")
        await user.press("pagedown", "pageup", "j", "k")
        await user.sees("1–9 of 101")
        await user.press("slash", *"word")
        await user.sees("1 line with word")
        assert "a late [bold]Word" in user.text
        await user.press("escape")
        await user.sees("92–101 of 101")


@piloted
async def test_c_overlays_a_run_and_takes_it_away(run, other):
    async with dashboard(run) as user:
        await user.press("c")
        await user.sees("runs/digits/002")
        await user.press("enter")
        await user.until(lambda: re.search(r"optimizer\.lr +0\.001 +0\.0003", user.text))
        await user.press("right", "right", "left")
        await user.sees("╭─ train/accuracy")
        await user.press("c", "enter")
        await user.no_longer_sees("digits/002")


@piloted
async def test_the_next_fold_is_followed_and_the_last_overlaid(tmp_path):
    whole = FakeRun(tmp_path / "whole")
    whole.snapshot = FakeRun(tmp_path / "whole/fold-1").start().train(3).snapshot
    whole.snapshot.members = Members("fold", [1, 2], 1)
    async with dashboard(whole) as user:
        await user.sees("★ 3")
        second = FakeRun(tmp_path / "whole/fold-2").start().train(5).snapshot
        second.members = Members("fold", [1, 2], 2)
        whole.snapshot = second
        await user.sees("★ 5")
        await user.sees("fold 2/2")
        await user.sees("━ whole/fold-1")


@piloted
async def test_a_refused_launch_shows_its_cause_though_its_folder_is_gone(tmp_path):
    run = FakeRun(tmp_path / "run")
    async with dashboard(run) as user:
        run.turn("failed", "device: cuda needs a GPU")
        shutil.rmtree(run.folder.path)
        for key in VIEW_KEYS:
            await user.press(key)
            await user.sees("device: cuda needs a GPU")


@piloted
async def test_odd_text_and_numbers_draw_at_any_size(tmp_path):
    odd = "[/x] \x1b[2J\x07 損失\t\n" + "長" * 200
    run = FakeRun(tmp_path / "[red]run", {odd: odd}).start()
    run.log({f"train/{odd}": [math.nan, math.inf, 1e38], "train/loss": [-1e308, 1e308, 0.0], "lr": [0.0] * 3})
    for epoch in range(0, 10_000, 500):
        run.emit(
            *(events.EpochEnded(epoch=epoch + n, values={odd: math.nan}, seconds=1) for n in range(1, 501))
        )
    run.emit(
        events.Message(text=odd),
        events.Sample(name=odd, text=odd * 400 + "\ud800", given=7),
        events.Alert(key="a", text=odd),
        events.ModelSummary(modules=[events.ModuleInfo(odd, odd, 1, 0)]),
        events.LayerStats(layers=[events.LayerReading(odd, math.nan, math.inf, 1e38, zero_share=math.nan)]),
        events.Confusion(name=odd, counts=[[1] * 300] * 300),
        events.Image(name=odd, file="", width=5, height=5, preview=b"damaged"),
    )
    async with dashboard(run.print(odd)) as user:
        await user.sees("10,000")
        for size in [(200, 50), (60, 16), (12, 5)]:
            await user.pilot.resize_terminal(*size)
            for key in [*"1234vvv56798"]:
                await user.press(key)
                text = await user.settled()
                assert not re.search("[\x1b\x07\t]", text)
                assert {strip.cell_length for strip in user.strips} == {size[0]}
        await user.pilot.resize_terminal(80, 24)
        await user.sees("[/x] \\x1b[2J\\x07 損失")


@piloted
async def test_ascii_mode_is_ascii_throughout(tmp_path):
    async with dashboard(eventful_run(tmp_path / "run"), ascii_only=True) as user:
        for key in [*"1234vv56789", "x", "escape", "r"]:
            await user.press(key)
            text = await user.settled()
            assert text.isascii() and "?" not in text.replace("? help", "").replace("early?", "")


@piloted
async def test_themes_and_tabs(run):
    async with dashboard(run) as user:
        await user.settled()
        dark = colours(user)
        await user.press("t")
        await user.sees("theme: light")
        assert len(colours(user) - dark) > 5
        await user.press("t")
        await user.sees("theme: terminal")
        assert all(colour.is_default or colour.number < 16 for colour in colours(user))
        await user.press("tab", "tab", "shift+tab")
        await user.sees("6 charts")
        await user.click("System")
        await user.sees("time goes")


@pytest.mark.parametrize(("name", "value", "most"), [("NO_COLOR", "1", -1), ("TERM", "xterm", 15)])
@piloted
async def test_few_colours_or_none(run, monkeypatch, name, value, most):
    monkeypatch.setenv(name, value)
    async with dashboard(run) as user:
        await user.settled()
        assert max(-1 if colour.is_default else colour.number for colour in colours(user)) <= most


@piloted
async def test_only_the_rows_that_changed_are_rendered(run, monkeypatch):
    async with dashboard(run.turn("paused"), size=(120, 40)) as user:
        await user.settled()
        drawn = []
        strip = Panel._strip
        monkeypatch.setattr(
            Panel, "_strip", lambda panel, y, *rest: drawn.append((panel.id, y)) or strip(panel, y, *rest)
        )
        await user.settled()
        assert drawn == []
        run.snapshot.seconds_left = 5
        await user.sees("5s left")
        assert drawn == [("header", 0)]
        updates = []
        monkeypatch.setattr(user.app, "_display", lambda _, update: updates.append(type(update).__name__))
        await user.press("ctrl+l")
        await user.until(lambda: "LayoutUpdate" in updates, "the whole screen")


def test_the_first_frame_needs_no_heavy_import():
    heavy = "{'numpy', 'torch', 'pydantic'} & sys.modules.keys()"
    code = f"import sys, tui_trainer.dashboard.app; print({heavy})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@piloted
async def test_samples_are_stepped_through_and_undone_by_a_rewind(run):
    async with dashboard(run) as user:
        await user.press("9")
        await user.sees("no generated text yet")
        for number in range(12):
            run.train(1).emit(*(events.Sample(name=name, text=f"{name}: try {number}.") for name in "ab"))
        await user.sees("b: try 11.")
        await user.press("left", "left", "right")
        await user.sees("samples at step 1,400")
        run.train(1).emit(events.Sample(name="a", text="replaced"), events.Sample(name="a", text="newest"))
        await user.sees("11 of 13")
        await user.press("left_square_bracket", "left", "slash", "b", "enter")
        await user.sees("b: try 0.")
        assert "a: try" not in user.text
        await user.press("escape", "0")
        await user.sees("newest")
        assert "replaced" not in user.text
        run.rewind(700)  # saved before that step's samples
        await user.sees("a: try 2.")
        run.train(1).emit(events.Sample(name="a", text="anew"))
        await user.sees("anew")
        assert "4 of 4" in user.text and "try" not in user.text


@piloted
async def test_among_hundreds_of_names_the_monitored_one_leads_and_the_rest_are_a_key_away(tmp_path):
    run = FakeRun(tmp_path / "run").start()
    run.emit(replace(run.events([events.Plan]).read()[0], monitor="val/zeta"))
    rates = {"lr": 1e-5} | {f"lr/{number}": 1e-5 * (number + 1) for number in range(20)}
    scores = {f"val/{number}/loss": number / 8 for number in range(300)} | {"val/zeta": 0.4321}
    run.log({name: [value] * 50 for name, value in (rates | {"train/loss": 2.0}).items()}).evaluate(scores)
    run.emit(events.NewBest(epoch=1, name="val/zeta", value=0.4321))
    speeds = {"samples_per_second": 1, "tokens_per_second": 2}
    run.emit(
        events.Scored(epoch=1, values=rates | scores | {"train/loss": 2.0}, seconds=5, best=True, **speeds)
    )
    run.snapshot.samples_per_second, run.snapshot.tokens_per_second = 10, 1280
    async with dashboard(run) as user:
        text = await user.settled()
        assert re.search(r"★ 50 +2\.000 +0\.4321", text) and "1e-5–0.0002" in text
        assert "tokens/s" in text and "1,280" in text
        await user.click("all 323")
        await user.press(*"val/299")
        await user.sees("37.38")
        await user.press("enter")
        await user.sees("╭─ val/299/loss")
        await user.press("enter", "home")
        await user.sees("╭─ val/zeta")
