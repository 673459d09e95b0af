import json
from pathlib import Path

import pytest

from tests.dashboard.fakes import CONFIG, FakeRun
from tests.support.event_files import write_scalars
from tests.support.process import wait_for
from tests.support.training import small_job, train
from tui_trainer.launch.groups.group import start_runner
from tui_trainer.launch.resolve.choosing import Request, choose
from tui_trainer.run.commands import parse_command


@pytest.fixture
def listed(command, tmp_path):
    settings = [(0.01, 1, [64, 64], ["a"]), (0.001, 3, [128], ["a", "b"]), (0.1, 2, [128], [])]
    for number, (lr, epochs, hidden, tags) in enumerate(settings, 1):
        config = CONFIG | {"optimizer.lr": lr, "model.hidden": hidden, "tags": tags}
        FakeRun(tmp_path / f"runs/job/00{number}", config).start().train(epochs).turn("finished")
    FakeRun(tmp_path / "runs/job/004", CONFIG | {"optimizer.lr": 1}).turn("failed")
    return lambda *words: [int(run["run"][-3:]) for run in json.loads(command("ls", "--json", *words).stdout)]


@pytest.mark.parametrize(
    ("words", "numbers"),
    [
        ("--sort best", [2, 3, 1, 4]),
        ("--sort -best", [1, 3, 2, 4]),
        ("--sort val/accuracy", [2, 3, 1, 4]),
        ("--sort optimizer.lr", [2, 1, 3, 4]),
        ("--sort step", [4, 1, 3, 2]),
        ("--where optimizer.lr=1e-3", [2]),
        ("--where model.hidden=[64,64]", [1]),
        ("--where model.hidden=null", [4]),
        ("--where model=ConvNet --where state=failed", [4]),
        ("--tag a --sort best", [2, 1]),
        ("--tag a --tag b", [2]),
        ("--tag c", []),
    ],
)
def test_ls_sorts_and_picks(listed, words, numbers):
    assert listed(*words.split()) == numbers


def test_ls_shows_what_it_sorts_by_and_refuses_what_no_run_has(listed, command):
    header, first, *_ = command("ls", "--sort", "val/accuracy").stdout.splitlines()
    assert header.split()[6:8] == ["val/accuracy", "TAGS"] and " a,b " in first
    assert "Did you mean optimizer.lr?" in command("ls", "--where", "optimiser.lr=1", code=2).stderr
    assert "no run has 'score'" in command("ls", "--sort", "score", code=2).stderr
    assert "KEY=VALUE" in command("ls", "--where", "seed", code=2).stderr


def test_tags_outlast_the_live_run_and_a_resume_with_the_original_config(command):
    job = small_job(tags=["old", "kept"])
    live = start_runner(choose(Request([job])))
    live.send(parse_command(["pause"], "ctl"))
    wait_for(lambda: live.status().state == "paused")
    assert command("tag", "runs/small", "new", "[b]é x").stdout == "runs/small/001: old, kept, new, [b]é x\n"
    live.send(parse_command(["quit"], "ctl"))
    live.wait()
    run = live.folder
    command("tag", run.path, "old", "--remove")
    assert train(job).status.state == "finished"
    assert json.loads(command("status", run.path, "--json").stdout)["tags"] == ["kept", "new", "[b]é x"]
    assert "no match" in command("ls", "--tag", "old").stdout
    assert "runs/small/001" in command("ls", "--tag", "new").stdout


def test_tag_refuses_bad_input(listed, command):
    write_scalars("logs", {"loss": {0: 1}})
    for words, cause in [
        (["runs/job/001"], "give a tag"),
        (["runs/job/001", "x", "\x1b[2J"], "is no tag"),
        (["runs/job/001", "runs/job/002", "x"], "one run at a time"),
        (["runs/job/001", "a", "z", "--remove"], "has no tag z"),
        (["logs", "x"], "TensorBoard"),
    ]:
        assert cause in command("tag", *words, code=2).stderr
    assert not list(Path().rglob("tags.json"))
