"""Run folders with damaged files, and files of a newer format."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.process import wait_for_status
from tests.support.training import assert_identical, small_job, train, write_config
from tui_trainer.cli.main import run_command
from tui_trainer.errors import Refusal
from tui_trainer.launch.resolve.replaying import claim_replay
from tui_trainer.run.read.history import missing_steps

RUN = "runs/small/001"


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["model"]["0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


def with_format_3(path):
    if path.suffix == ".pt":
        torch.save(torch.load(path) | {"format": 3}, path)
    else:
        path.write_text(re.sub(r'"format": ?1', '"format":3', path.read_text()))


def contents(run):
    """`train.log` tells of refusals too."""
    files = (path for path in run.path.rglob("*") if path.is_file() and path.name != "train.log")
    return {path: path.read_bytes() for path in files if path.name != "status.json"}


def refusal_of(config):
    try:
        return train(config, code=2).ending.reason
    except Refusal as refusal:
        return str(refusal)


@pytest.fixture
def run():
    return train(write_config(small_job()), at={14: "quit"}, code=75)


@pytest.mark.parametrize(("damage", "cause"), [(truncate, "cut short"), (flip_a_weight, "checksum")])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, damage, cause):
    damage(run.folder.checkpoint(14))
    train("job.yaml")
    assert re.search(f"WARNING .*step-00000014.pt is damaged.*{cause}.*trying the one before", run.log)
    assert "continuing from step 12" in run.log
    assert list(run.folder.checkpoints.glob("abandoned/*/step-00000014.pt"))
    assert_identical(run, train("job.yaml", fresh=True))


@pytest.mark.slow
def test_the_command_warns_of_damage_and_refuses_when_nothing_is_left(run, cli):
    flip_a_weight(run.folder.checkpoint(14))
    warned = cli.run("job.yaml", "--detach", "--headless")
    assert "step-00000014.pt is damaged" in warned.stderr
    wait_for_status(RUN, lambda status: status.state == "finished")
    for step in run.folder.checkpoint_steps():
        truncate(run.folder.checkpoint(step))
    refused = cli.run("--resume", RUN, "train.epochs=4", code=2)
    assert "no usable checkpoint" in refused.stderr
    assert "Traceback" not in refused.stderr


@pytest.mark.parametrize("damage", [truncate, Path.unlink])
def test_with_no_usable_checkpoint_it_refuses_and_changes_nothing(run, damage):
    for step in run.folder.checkpoint_steps():
        damage(run.folder.checkpoint(step))
    before = contents(run)
    assert "has no usable checkpoint" in refusal_of("job.yaml")
    assert contents(run) == before
    assert (run.status.state, run.status.step) == ("interrupted", 14)
    assert [path.name for path in Path("runs/small").iterdir()] == ["001"]


def test_a_run_that_lost_its_checkpoints_and_its_journal_does_not_start_over(run):
    shutil.rmtree(run.folder.checkpoints)
    run.folder.journal.unlink()
    assert "has no usable checkpoint" in refusal_of("job.yaml")


@pytest.mark.parametrize("name", ["checkpoints/step-00000014.pt", "events.jsonl", "run.json", "status.json"])
def test_a_newer_format_is_refused_by_name(run, name):
    with_format_3(run.path / name)
    before = contents(run)
    assert re.search(f"{name} has format 3.*newer version", refusal_of("job.yaml"))
    assert contents(run) == before


@pytest.mark.parametrize(
    ("damage", "cause"),
    [(with_format_3, "newer version"), (lambda path: path.write_text("a,b\n"), "not a tui-trainer journal")],
)
def test_readers_refuse_a_journal_that_they_cannot_know(run, damage, cause, capsys):
    damage(run.folder.journal)
    assert cause in refusal_of("job.yaml")
    for words in (["export", RUN, "history.csv"], ["attach", RUN], ["status", RUN]):
        assert run_command(words) == 2
        assert cause in capsys.readouterr().err


class Trojan:
    def __reduce__(self):
        return Path.touch, (Path("it-ran"),)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_text("hello"), "not a checkpoint"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "not a tui-trainer checkpoint"),
        (lambda path: torch.save({"format": 1, "step": Trojan()}, path), "cannot be loaded safely"),
    ],
)
def test_resuming_from_a_file_that_is_no_checkpoint_is_refused(write, cause, capsys):
    write(Path("other.pt"))
    with pytest.raises(Refusal, match=cause):
        train(None, resume="other.pt")
    assert cause in train(small_job(), resume="other.pt", code=2).ending.reason
    assert [path.name for path in Path().iterdir()] == ["other.pt"]


def test_a_torn_journal_and_a_lost_status_are_mended(run):
    with run.folder.journal.open("ab") as journal:
        journal.write(b'{"type":"scalars","seq":99')
    run.folder.status_file.write_bytes(b"\0" * 100)
    run.folder.last.unlink()
    run.folder.epochs.unlink()
    assert (run.status.state, run.status.step) == ("interrupted", 14)
    train("job.yaml")
    unbroken = train("job.yaml", fresh=True)
    assert_identical(run, unbroken)
    assert run.folder.epochs.read_text() == unbroken.folder.epochs.read_text()
    assert run.checkpoint()["step"] == 18


def cut_after(step):
    def cut(journal):
        lines = journal.read_bytes().splitlines(keepends=True)
        first_lost = next(n for n, line in enumerate(lines) if json.loads(line)["step"] > step)
        journal.write_bytes(b"".join(lines[:first_lost]) + lines[first_lost][:30])

    return cut


@pytest.mark.parametrize(
    ("damage", "first"), [(cut_after(6), 7), (lambda path: path.write_bytes(b""), 1), (Path.unlink, 1)]
)
def test_a_journal_that_was_cut_short_is_reported_for_good(damage, first, capsys):
    config, steering = write_config(small_job()), {9: "lr 0.5x"}
    run = train(config, at=steering | {14: "quit"}, code=75)
    damage(run.folder.journal)
    words = f"{RUN}/events.jsonl was cut short: its history is missing steps {first} to 14\n"

    def assert_reported():
        assert (run_command(["status", RUN]), run_command(["export", RUN, "history.csv"])) == (0, 0)
        assert all(words in stream for stream in capsys.readouterr())
        run_command(["status", RUN, "--json"])
        assert json.loads(capsys.readouterr().out)["missing_steps"] == [[first, 14]]

    assert_reported()
    train(config)
    assert words in run.log
    assert_reported()
    with pytest.raises(Refusal, match="cannot be replayed"):
        claim_replay(run.folder, Path("again"))
    unbroken = train(config, fresh=True, at=steering)
    torch.testing.assert_close(run.weights(), unbroken.weights(), rtol=0, atol=0)
    assert (run.status.best.step, run.status.best.value) == (
        unbroken.status.best.step,
        unbroken.status.best.value,
    )


def test_a_whole_journal_lacks_nothing(tmp_path):
    run = train(small_job(), at={9: "rewind 6", 14: "quit"}, code=75)
    fork = train(None, resume=shutil.copy(run.folder.checkpoint(12), tmp_path), run_dir="fork")
    for whole in (run, fork):
        assert "cut short" not in whole.log
        whole.folder.status_file.unlink()
        assert missing_steps(whole.folder) == []


@pytest.mark.slow
def test_a_journal_that_was_emptied_under_its_run(job, cli):
    process = job.start()
    cli.run("ctl", RUN, "pause")
    job.folder.journal.write_bytes(b"")
    words = f"is missing steps 1 to {job.status.step}\n"
    assert words in cli.run("status", RUN).stdout
    cli.run("ctl", RUN, "continue")
    job.assert_goes_on()
    process.terminate()
    process.wait()
    assert words in cli.run("export", RUN, "history.csv").stderr
    assert words in cli.run("--resume", RUN, f"train.steps={job.status.step + 2}").stderr
