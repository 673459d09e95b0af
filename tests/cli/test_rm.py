import io
import json
from pathlib import Path

import pytest

from tests.dashboard.fakes import FakeRun
from tests.support.event_files import write_scalars
from tests.support.training import assert_identical, scripted, small_job, train, write_config
from tui_trainer.errors import LiveElsewhere
from tui_trainer.run.events import Checkpoints
from tui_trainer.run.files import FileLock
from tui_trainer.run.removal import Removal


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def run(tmp_path):
    return FakeRun(tmp_path / "runs/job/001").start().train(2).turn("finished")


def files(directory="."):
    return sorted(
        str(path.relative_to(directory)) for path in Path(directory).rglob("*") if not path.is_dir()
    )


def test_all_of_a_run_goes_its_forks_are_named_and_its_number_is_not_used_again(command):
    job = small_job(log={"tensorboard": True, "system": False})
    train(job, "train.epochs=1")
    second = train(job, at={8: "save", 10: "rewind 8"})
    train(None, resume=second.folder.checkpoint(8), run_dir="runs/fork")
    command("tag", second.path, "a")
    assert "forked from runs/small/002: runs/fork" in command("rm", second.path, "--yes").stdout
    command("rm", "runs/small/001", "runs/small/001/", "--yes")
    assert [path.name for path in Path("runs/small").iterdir()] == [".deleted-002"]
    assert train(job).path.name == "003"
    assert train(None, "train.epochs=4", resume="runs/fork").status.step == 24


@pytest.mark.parametrize(("typed", "code"), [("y\n", 0), ("\n", 1), ("", 1), ("yesterday\n", 1)])
def test_it_asks_first(run, command, monkeypatch, typed, code):
    monkeypatch.setattr("sys.stdin", Keyboard(typed))
    assert "Delete 1 run for good?" in command("rm", run.folder.path, code=code).stderr
    assert run.folder.path.exists() == bool(code)


def test_what_is_not_exactly_an_ended_run_is_refused_and_then_nothing_goes(
    run, command, tmp_path, monkeypatch
):
    lock = FakeRun(tmp_path / "runs/job/002").start().go_live()
    write_scalars("logs", {"loss": {0: 1}})
    Path("latest").symlink_to(run.folder.path)
    Path("theirs").mkdir()
    Path("theirs/run.json").write_text("{}")
    before = files()
    for path, cause, code in [
        ("runs/job/002", "is live", 4),
        ("runs/job", "holds 2 runs", 2),
        ("runs", "not a tui-trainer run", 2),
        ("logs", "not a tui-trainer run", 2),
        ("runs/job/001/run.json", "not a tui-trainer run", 2),
        ("theirs", "damaged", 2),
        ("latest/", "is a link", 2),
        ("nowhere", "does not exist", 2),
    ]:
        assert cause in command("rm", run.folder.path, path, "--yes", code=code).stderr
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert "no terminal to ask on" in command("rm", run.folder.path, code=2).stderr
    lock.release()
    assert files() == before


@pytest.mark.parametrize("has_ended_again", [False, True])
def test_a_run_that_was_started_while_we_asked_stays(run, has_ended_again):
    removal, lock = Removal(run.folder.path), FileLock(run.folder.lock_file)
    lock.acquire(0)
    if has_ended_again:
        run.snapshot.launch = "another"
        run.turn("finished")
        lock.release()
    before = files()
    with pytest.raises(LiveElsewhere, match="started meanwhile"):
        removal.carry_out()
    lock.release()
    assert files() == before


def test_the_users_files_stay_and_no_link_is_followed(run, command, tmp_path):
    own = ["checkpoints/for-the-paper.pt", "images/cat.png", "notes.txt"]
    for file in [*(run.folder.path / name for name in own), tmp_path / "outside/batch-00000001.pt"]:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    (run.folder.path / "nan").symlink_to(tmp_path / "outside")
    inner = FakeRun(run.folder.path / "inner").turn("finished")
    assert (
        "kept what else its folder holds: checkpoints/for" in command("rm", run.folder.path, "--yes").stdout
    )
    assert [name for name in files(run.folder.path) if not name.startswith("inner")] == own
    assert files("outside") == ["batch-00000001.pt"] and inner.folder.holds_run()


def test_files_with_a_sweeps_names_stay_in_a_run_that_is_none(run, command, tmp_path):
    for name in (names := ["sweep.json", "trials.csv"]):
        (tmp_path / "runs/job/001" / name).write_text("{}")
    command("rm", "runs/job/001", "--yes")
    assert files("runs/job/001") == names


def test_a_watched_script_keeps_what_it_wrote_itself(run, command):
    identity = run.folder.read_identity()
    identity.watched = True
    run.folder.write_identity(identity)
    run.folder.model.touch()
    command("rm", run.folder.path, "--yes")
    assert files(run.folder.path) == ["model.pt"]


def test_a_group_goes_as_a_whole(command):
    job = small_job(folds={"k": 2})
    del job["data"]["val"]
    group = train(job)
    assert "is a part of runs/small/001" in command("rm", group.path / "fold-1", "--yes", code=2).stderr
    (lock := FileLock(group.path / "fold-2/.lock")).acquire(0)
    assert "fold-2 is live" in command("rm", group.path, "--yes", code=4).stderr
    lock.release()
    command("rm", group.path, "--checkpoints", "--yes")
    assert [len(fold.checkpoint_steps()) <= 2 for fold in group.folder.members()] == [True, True]
    command("rm", group.path, "--yes")
    assert not group.path.exists()


def test_without_its_spare_checkpoints_a_run_is_scored_and_continued_as_before(command):
    job = scripted([1, 5, 2, 3, 4, 4], checkpoint={"keep": None, "every_epochs": 1})
    run = train(job, "train.epochs=5")
    scores = json.loads(command("eval", run.path, "--json").stdout)
    command("rm", run.path, "--checkpoints", "--yes")
    assert run.folder.checkpoint_steps() == [2, 5] and run.folder.best.exists()
    assert run.events(Checkpoints)[-1].removed == [0, 1, 3, 4]
    assert json.loads(command("eval", run.path, "--json").stdout) == scores
    assert_identical(train(job, run_dir=run.path), train(job, run_dir="unbroken"))


@pytest.mark.slow
def test_a_sweep_is_listed_and_goes_as_a_whole(cli):
    words = ["sweep", write_config(small_job()), "optimizer.lr=0.01,0.1", "monitor=val/accuracy"]
    cli.run(*words)
    assert "small-sweep/001" in cli.run("ls", "--where", "optimizer.lr=0.01,0.1", "--sort", "best").stdout
    assert "is a link" in cli.run("rm", "runs/small-sweep/001/best", "--yes", code=2).stderr
    cli.run("rm", "runs/small-sweep/001", "--yes")
    assert not Path("runs/small-sweep/001").exists()
    assert "runs/small-sweep/002" in cli.run(*words).stdout
