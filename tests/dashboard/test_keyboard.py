import zlib

import pytest
from textual.actions import parse

from tests.dashboard.fakes import dashboard, piloted
from tui_trainer.dashboard.dialogs import Field
from tui_trainer.dashboard.shortcuts import SHORTCUTS, VIEWS, shortcuts_in
from tui_trainer.dashboard.theme import LIGHT, style_of
from tui_trainer.run import events
from tui_trainer.run.ledger import Ledger, write_ledger


@piloted
async def test_keys_that_arrive_in_one_burst_keep_their_order(run):
    async with dashboard(run) as user:
        user.burst("s", "L", *"2x", "enter")
        await user.until(lambda: run.asked == ["save", "lr 2x"])
        user.burst("8", "slash", *"lps")
        await user.sees("0 lines with lps")
        user.burst("escape", "x", "y")
        await user.until(lambda: run.asked == ["save", "lr 2x", "stop"])


@pytest.mark.parametrize(
    ("keys", "asked"),
    [
        ("6 down space", ["pin 200"]),
        ("6 end enter y s", ["rewind 100", "save"]),
        ("7 slash c l i p enter enter 2 enter s", ["set train.clip_norm=2", "save"]),
        ("r down enter s", ["rewind 200", "save"]),
        ("x y s", ["stop", "save"]),
        ("x escape s", ["save"]),
        ("question_mark q s", ["save"]),
        ("ctrl+p n o w enter s", ["eval", "save"]),
        ("L 2 x enter L 3 x enter", ["lr 2x", "lr 3x"]),
        ("o 0 1 0 0 enter y s", ["rewind 100", "save"]),
    ],
)
@piloted
async def test_keys_typed_ahead_of_the_first_frame_a_view_or_a_dialog_all_count(run, keys, asked):
    async with dashboard(run, typed_ahead=keys.split()):
        assert run.asked == asked


@pytest.mark.parametrize(
    "keys", ["2 down right enter left left left", "8 home down", "4 v", "tab tab right", "question_mark end"]
)
@piloted
async def test_keys_in_a_burst_leave_the_same_screen_as_one_by_one(run, keys):
    run.print(*range(100)).emit(events.Confusion(name="val", counts=[[3, 1], [0, 4]]))
    async with dashboard(run) as user:
        for key in keys.split():
            await user.press(key)
            one_by_one = await user.settled()
    async with dashboard(run, typed_ahead=keys.split()) as user:
        assert await user.settled() == one_by_one


@piloted
async def test_a_correction_that_arrives_in_one_burst_is_made_where_it_was_typed(run):
    async with dashboard(run) as user:
        await user.press("L")
        await user.sees("Set the learning rate")
        user.burst(*"13", "backspace", *"4x", "home", "delete", "2", "enter")
        await user.until(lambda: run.asked)
    assert run.asked == ["lr 24x"]


@piloted
async def test_a_field_shows_its_cursor_and_selection_and_scrolls_to_them(run):
    def marked():
        row = user.strips[user.app.page.query_one(Field).region.y]
        return "".join(text for text, style, _ in row if style and style.reverse)

    async with dashboard(run) as user:
        await user.press("L")
        await user.paste("start" + "-" * 70 + "日本 end")
        await user.sees("-日本 end")
        await user.until(lambda: marked() == " ")
        await user.press("left", "shift+left", "shift+left")
        await user.until(lambda: marked() == "en")
        await user.press("home")
        await user.sees("start-")
        await user.until(lambda: marked() == "s")


@piloted
async def test_the_palette_has_its_list_at_once_and_the_colours_of_the_theme(run, monkeypatch):
    monkeypatch.delattr("asyncio.to_thread")
    async with dashboard(run, typed_ahead=["t", "ctrl+p"]) as user:
        await user.sees("Save a checkpoint")
        papers = {style.bgcolor for row in user.strips for text, style, _ in row if text}
        assert papers == {style_of(role, LIGHT).bgcolor for role in ("", "selected")}


@piloted
async def test_every_action_in_the_table_has_its_method(run):
    def check(page):
        for scope, target in page.scopes().items():
            for action in shortcuts_in(scope):
                owner, name, _ = parse(action.call)
                assert hasattr(page.app if owner == "app" else target, f"action_{name}"), action
                checked.add(action)
        keys = [key for action in shortcuts_in(*page.scopes()) for key in action.keys.split(",")]
        assert len(keys) == len(set(keys)), "one key has two actions"

    checked = set()
    run.emit(events.Image(name="dot", file="dot.png", width=1, height=1, preview=zlib.compress(bytes(3))))
    async with dashboard(run) as user:
        for _ in VIEWS:
            await user.press("tab")
            check(user.app.page)
        await user.press("4", "v")
        check(user.app.page)
    async with dashboard(None) as user:
        check(user.app.page)
    write_ledger(run.folder, Ledger(axes={}, total=0, prune=False))  # which makes it a sweep
    async with dashboard(run) as user:
        check(user.app.page)
    assert checked == set(SHORTCUTS)
