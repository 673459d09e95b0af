import re
from concurrent.futures import Future
from pathlib import Path

import pytest

from tests.dashboard.data.test_summary import summarize
from tests.dashboard.fakes import FakeHost, FakeRun, dashboard, piloted
from tests.support.terminal import Terminal
from tests.support.training import small_job, write_config
from tui_trainer.dashboard.trials import Trials
from tui_trainer.run import events
from tui_trainer.run.commands import collect
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.ledger import Axis, Entry, Goal, Ledger, editing, write_ledger
from tui_trainer.run.read.reader import read_status
from tui_trainer.run.status import Members


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr("tui_trainer.dashboard.screens.sweep._CHART_SECONDS", 0)


@pytest.fixture
def sweep(tmp_path):
    """Trial 1 has the best score, and 3 and 4 the best mean. Trial 5 runs, 6 has failed, and 7 waits."""
    sweep = FakeRun(tmp_path / "runs/job-sweep/001")
    lrs, paces = ["0.1", "0.1", "0.01", "0.01", "1e-3", "1e-3", "[b]x"], [4, 0.1, 2, 3, 0.2, 0]
    axes = {"seed": Axis(("0", "1")), "optimizer.lr": Axis(tuple(dict.fromkeys(lrs)))}
    trials = [Entry({"seed": str(index % 2), "optimizer.lr": lr}) for index, lr in enumerate(lrs)]
    write_ledger(
        sweep.folder, Ledger(axes=axes, total=7, prune=False, goal=Goal("val/loss", "min"), trials=trials)
    )
    sweep.trials = [FakeRun(sweep.folder.path / f"trial-00{number}").start(2) for number in range(1, 7)]
    for trial, pace in zip(sweep.trials[:4], paces, strict=False):
        trial.train(2, pace).turn("finished")
    lock = sweep.trials[4].train(1, 0.2).go_live()
    sweep.trials[5].turn("failed", "out of [b]memory")
    sweep.snapshot.members = Members("trial", list(range(1, 8)), None)
    sweep.snapshot.actions = ("save", "pause", "continue", "drop", "stop", "quit")
    yield sweep.turn("running")
    lock.release()


def order(user):
    return "".join(re.findall(r"^│ [★* ] +(\d) +[a-z]", user.text.replace("|", "│"), re.MULTILINE))


@piloted
async def test_at_80x24_it_has_the_ranking_the_curves_and_the_score_against_each_key(sweep):
    async with dashboard(sweep) as user:
        await user.sees("★ trial 4")
        assert order(user) == "4312576"
        assert re.search(r"★ +4 +finished +100% +0.2980 +0.3416 ±0.062 +0\.01 +1", user.text)
        assert "5/7 trials" in user.text and "[b]x" in user.text and "optimizer.lr: score log" in user.text
        await user.press("right", "g", "end")
        assert "seed: score ─" in user.text and "trial 6  out of [b]memory" in user.text


def test_an_ended_trials_curve_is_put_right_when_its_summary_proves_wrong(sweep, monkeypatch):
    def curves(trials):
        while trials.read(None, 60):
            pass
        return [curve.buckets.tolist() for curve in trials.curves(None).curves]

    plain, misled, verdict = Trials(sweep.folder), Trials(sweep.folder), Future()
    plain.poll()
    misled.poll()
    right = curves(plain)
    summarize((other := FakeRun(Path("other")).start().train(1)).folder)
    other.folder.summary.rename(sweep.trials[0].folder.summary)
    monkeypatch.setattr("tui_trainer.dashboard.data.history.compare_with_journal", lambda *_: verdict)
    assert curves(misled) != right
    verdict.set_result(False)
    assert curves(misled) == right


@pytest.mark.parametrize(("size", "ascii_only"), [((60, 16), True), ((160, 45), False)])
@piloted
async def test_other_sizes(sweep, size, ascii_only):
    async with dashboard(sweep, size=size, ascii_only=ascii_only) as user:
        await user.sees(" lr: score" if ascii_only else "optimizer.lr: score")
        assert order(user).startswith("431") and user.text.isascii() == ascii_only
        assert ("seed: score" in user.text) == (size[0] > 100)


@piloted
async def test_a_key_drops_the_selected_trial_wherever_it_has_moved_and_another_stops_the_sweep(sweep):
    async with dashboard(sweep) as user:
        await user.press("D")
        await user.sees("trial 4 is over")
        await user.press(*["down"] * 4)
        sweep.trials[4].train(1, 100).turn("running")
        await user.until(lambda: order(user) == "5431276")
        await user.press("D", "escape", "x", "n")
        assert sweep.asked == []
        await user.press("D", "y", "p", "s", "x", "y")
        assert sweep.asked == ["drop 5", "pause", "save", "stop"]


@piloted
async def test_a_trials_dashboard_steers_that_trial_and_leaving_acts_on_the_sweep(sweep):
    host = FakeHost()
    async with dashboard(sweep, host=host) as user:
        await user.press("end", "up", "enter")
        await user.sees("trial 7 has not begun")
        await user.press("up", "enter", "l")
        await user.sees("running  trial-005")
        assert [str(command) for command in collect(sweep.trials[4].folder, "a")] == ["lr 0.5x"]
        await user.press("o")
        await user.paste("runs/job-sweep/001/trial-006")
        await user.press("enter")
        await user.sees("the sweep trains here")
        await user.press("q")
        await user.sees("trial 5  seed=0")
        await user.press("escape", "enter", "escape", "enter")
        assert (sweep.asked, host.launched) == ([], [])
        await user.press("ctrl+c")
        assert sweep.asked == ["quit"]


@piloted
async def test_read_only_reaches_neither_the_sweep_nor_a_trial(sweep):
    sweep.attached = sweep.read_only = True
    async with dashboard(sweep) as user:
        await user.press(*["down"] * 4, "D", "y", "x", "y", "enter", "l")
        await user.sees("this dashboard is read-only")
    assert sweep.asked == list(collect(sweep.trials[4].folder, "a")) == []


@piloted
async def test_the_start_screen_opens_it_and_compares_its_best_trial(sweep, run):
    run.turn("finished")
    sweep.emit(events.NewBest(epoch=0, name="val/loss", value=0.25)).turn("finished")
    async with dashboard(None, size=(100, 24)) as user:
        await user.until(
            lambda: re.search(r"sweep +runs/job-sweep/001 +finished +78% .* 0\.2500 .* ▇", user.text)
        )
        await user.press("end", "enter")
        await user.sees("Ranking")
        await user.press("escape", "space", "up", "space", "enter")
        await user.sees("settings that differ")
        assert user.app.session.folder == sweep.trials[3].folder


def test_a_range_is_drawn_on_its_own_scale(sweep):
    with editing(sweep.folder) as ledger:
        ledger.axes["optimizer.lr"], ledger.trials = Axis(range=(1e-4, 1), log=True), ledger.trials[:6]
    (trials := Trials(sweep.folder)).poll()
    chart = trials.scores_against("optimizer.lr", None, 40, log=False)
    assert chart.x_labels == [(-4, "0.0001"), (-2, "0.01"), (0, "1")]
    assert {curve.mark: curve.buckets[0].tolist() for curve in chart.curves} == {
        "·": [-3],
        "•": [-1, -1, -2],
        "★": [-2],
    }


@pytest.mark.slow
def test_a_real_sweep_is_steered_detached_attached_and_stopped_by_keys(cli):
    terminal = Terminal(cli, 80, 24)
    terminal.run("sweep", write_config(small_job()), "optimizer.lr=0.01,0.02,0.03", "train.epochs=100000")
    terminal.wait_for(r"★ +1 +running")
    terminal.press("\r")
    terminal.wait_for("trial-001")
    terminal.press("l")
    terminal.wait_for("✓ .*0.005")
    terminal.press("qDy")
    terminal.wait_for(r"(?s)★ +2 +running.* 1 +dropped")
    cli.adopt(read_status(RunFolder.existing(Path("runs/small-sweep"))).pid)
    terminal.press("d")
    assert terminal.exit_code() == 0
    terminal.run("attach", "runs/small-sweep")
    terminal.wait_for("x stop sweep")
    terminal.press("xy")
    terminal.wait_for(r"(?s)finished  small-sweep/001.*★ +2 +interrupted")
    terminal.press("q")
    assert terminal.exit_code() == 0
