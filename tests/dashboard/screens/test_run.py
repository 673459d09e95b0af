from tests.dashboard.fakes import dashboard, piloted
from tui_trainer.errors import Refusal
from tui_trainer.run.commands import collect
from tui_trainer.run.events import Alert, Stacks
from tui_trainer.run.read.reader import FolderLink
from tui_trainer.run.status import write_status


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


@piloted
async def test_keys_reach_the_folder_unless_read_only(run):
    write_status(run.folder, run.snapshot)
    async with dashboard(FolderLink(run.folder, read_only=True)) as user:
        await user.press(*"slpexLr")
        await user.sees("this dashboard is read-only")
        assert collect(run.folder, "a") == []
        await user.app.show(FolderLink(run.folder))
        await user.sees("s save")
        await user.press("s")
        assert [str(command) for command in collect(run.folder, "a")] == ["save"]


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
async def test_the_bell_rings_once_when_a_run_diverges_and_the_cause_stands_on_every_view(run):
    async with dashboard(run) as user:
        rings = []
        user.app.bell = lambda: rings.append(True)
        run.turn("diverged", "5 non-finite steps in a row")
        await user.press("7")
        await user.sees("!  5 non-finite steps in a row")
        assert rings == [True]


@piloted
async def test_a_stall_rings_the_bell_and_stands_in_the_header_until_it_is_over(run):
    async with dashboard(run) as user:
        rings = []
        user.app.bell = lambda: rings.append(True)
        run.emit(Alert(key="stall", text="at net.py:7 in forward"), Stacks(stacks=[], stalled=True))
        await user.sees("!  at net.py:7 in forward")
        assert (await user.settled()).startswith(" stalled ")
        run.emit(Alert(key="stall", text=None), Stacks(stacks=[]))
        await user.sees(" running ")
        assert rings == [True]
