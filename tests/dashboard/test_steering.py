import pytest
from textual.actions import parse

from tests.dashboard.fakes import FakeHost, FakeRun, dashboard, piloted
from tui_trainer.dashboard import app as app_module
from tui_trainer.dashboard.actions import ACTIONS, VIEWS, actions_in
from tui_trainer.errors import Refusal
from tui_trainer.run import events, mailbox
from tui_trainer.run.read.link import FolderLink
from tui_trainer.run.status import encode_status, write_status


@piloted
async def test_a_key_shows_that_it_was_asked_for_and_then_what_happened(run):
    async with dashboard(run) as user:
        for key, command in [("s", "save"), ("l", "lr 0.5x"), ("e", "eval"), ("p", "pause")]:
            await user.press(key)
            await user.sees(f"asked: {command} …")
            run.answer(f"did {command}")
            await user.sees(f"✓ did {command}")
        run.turn("paused")
        await user.sees("p continue")
        await user.press("p")
        run.answer("the disk is [full]", ok=False)
        await user.sees("✗ continue: the disk is [full]")
    assert run.asked == ["save", "lr 0.5x", "eval", "pause", "continue"]


@piloted
async def test_a_second_p_takes_back_the_first_and_an_ended_run_answers_no_more(run):
    async with dashboard(run) as user:
        await user.press("p", "p")
        assert run.asked == ["pause", "continue"]
        run.turn("finished")
        await user.sees("not carried out, as the run is finished")
        await user.press("s")
        await user.sees("the run is not training: its state is finished")
        assert len(run.asked) == 2 and user.app.is_running


@piloted
async def test_x_stops_only_after_y(run):
    async with dashboard(run) as user:
        await user.press("x", "s", "escape", "x", "n", "y")
        assert run.asked == []
        await user.press("x", "y")
        await user.until(lambda: run.asked == ["stop"])


@piloted
async def test_capital_l_sets_a_rate_or_undoes_and_refuses_nonsense(run):
    async with dashboard(run) as user:
        await user.press("L", "0", "enter")
        await user.sees("must be finite")
        await user.press("backspace", *"2x", "enter", "L", *"undo", "enter")
        await user.until(lambda: run.asked == ["lr 2x", "lr undo"])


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
async def test_r_rewinds_to_the_picked_checkpoint(run):
    async with dashboard(run) as user:
        await user.sees("★ 3")
        await user.press("r")
        await user.sees("★ best")
        await user.press("down", "enter")
        await user.until(lambda: run.asked == ["rewind 200"])
        run.rewind(200)
        await user.sees("◀")


@piloted
async def test_checkpoints_are_pinned_and_settings_changed_from_their_views(run):
    async with dashboard(run) as user:
        await user.press("6")
        await user.sees("3 checkpoints")
        await user.press("space")
        run.save(pinned=True)
        await user.sees("pinned")
        await user.press("space", "end", "enter", "y", "7", "slash", *"clip", "enter", "enter", "2", "enter")
        await user.until(lambda: run.asked == ["pin 300", "unpin 300", "rewind 100", "set train.clip_norm=2"])
        run.steer(settings={"train.clip_norm": 2})
        await user.sees("2  set live, was null")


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


@piloted
async def test_keys_reach_the_folder_unless_read_only(run):
    write_status(run.folder, encode_status(run.snapshot))
    async with dashboard(FolderLink(run.folder, read_only=True)) as user:
        await user.press(*"slpexLr")
        await user.sees("this dashboard is read-only")
        assert mailbox.collect(run.folder, "a") == []
        await user.app.show(FolderLink(run.folder))
        await user.sees("s save")
        await user.press("s")
        assert [str(command) for command in mailbox.collect(run.folder, "a")] == ["save"]


@piloted
async def test_a_command_that_cannot_be_delivered_says_why(run):
    def refuse(command):
        raise Refusal("we cannot write to it")

    run.send = refuse
    async with dashboard(run) as user:
        await user.press("s")
        await user.sees("✗ we cannot write to it")


@piloted
async def test_the_footer_dialogs_and_palette_take_the_mouse(run):
    async with dashboard(run) as user:
        await user.click("halve lr")
        await user.click("x stop")
        await user.click("y  stop")
        await user.until(lambda: len(run.asked) == 2)
        await user.press("ctrl+p", *"now")
        await user.no_longer_sees("Save a checkpoint")
        await user.click("Evaluate now")
        await user.until(lambda: run.asked == ["lr 0.5x", "stop", "eval"])


@piloted
async def test_a_click_beside_a_dialog_cancels_it_and_beside_a_filter_keeps_it(run):
    async with dashboard(run) as user:
        await user.press("x")
        await user.click("Stop the run early?")
        assert "Stop the run early?" in await user.settled()
        await user.click("running")
        await user.press("y", "7", "slash", *"clip")
        await user.click("train.clip_norm")
        await user.press("s")
        await user.sees("config, matching clip ")
    assert run.asked == ["save"]


@piloted
async def test_only_what_the_run_offers_is_offered(run):
    run.snapshot.actions = ("save", "quit")
    async with dashboard(run) as user:
        assert "s save  o open" in await user.settled()
        await user.press("L")
        await user.sees("✗ this run does not offer lr")
        await user.press("l", "p", "x", "y", "6", "space", "enter", "y", "question_mark")
        assert "Save a checkpoint" in (text := await user.settled())
        assert "learning rate" not in text and "Pin against" not in text
    assert run.asked == []


@piloted
async def test_every_action_in_the_table_has_its_method(run):
    def check(page):
        for scope, target in page.scopes().items():
            for action in actions_in(scope):
                owner, name, _ = parse(action.call)
                assert hasattr({"app": page.app, "screen": page}.get(owner, target), f"action_{name}"), action
                checked.add(action)
        keys = [key for action in actions_in(*page.scopes()) for key in action.keys.split(",")]
        assert len(keys) == len(set(keys)), "one key has two actions"

    checked = set()
    async with dashboard(run) as user:
        for _ in VIEWS:
            await user.press("tab")
            check(user.app.page)
    async with dashboard(None) as user:
        check(user.app.page)
    assert checked == set(ACTIONS)


@piloted
async def test_the_bell_rings_once_when_a_run_diverges_and_the_cause_stands_on_every_view(run):
    async with dashboard(run) as user:
        rings = []
        user.app.bell = lambda: rings.append(True)
        run.turn("diverged", "5 non-finite steps in a row")
        await user.press("7")
        await user.sees("!  5 non-finite steps in a row")
        assert rings == [True]


@piloted
async def test_a_correction_that_arrives_in_one_burst_is_made_where_it_was_typed(run):
    async with dashboard(run) as user:
        await user.press("L")
        await user.sees("Set the learning rate")
        user.burst(*"13", "backspace", *"4x", "home", "delete", "2", "enter")
        await user.until(lambda: run.asked)
    assert run.asked == ["lr 24x"]
