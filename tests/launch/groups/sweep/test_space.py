"""What a command line sweeps, which sweep it means, and how it is shared out. Nothing trains here."""

import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.dashboard.fakes import FakeRun
from tests.support.training import small_job, write_config
from tui_trainer.cli.main import run_command
from tui_trainer.config import load_config
from tui_trainer.errors import Refusal
from tui_trainer.launch.groups.group import claim_member
from tui_trainer.launch.groups.sweep.checking import check
from tui_trainer.launch.groups.sweep.finding import claim_sweep, find_sweep
from tui_trainer.launch.groups.sweep.space import Space
from tui_trainer.launch.groups.sweep.trial import with_share
from tui_trainer.launch.groups.sweep.worker import Worker
from tui_trainer.launch.resolve.choosing import DEMO
from tui_trainer.run.commands import Command
from tui_trainer.run.ledger import Axis, editing, read_ledger
from tui_trainer.run.read.sweep import read_sweep
from tui_trainer.run.status import Status, write_status


def space(*overrides, trials=None):
    return Space([write_config(small_job())], overrides, trials)


def find(*overrides, trials=None, run_dir=None, fresh=False, prune=False):
    return find_sweep(
        space(*overrides, trials=trials), [], run_dir and Path(run_dir), fresh=fresh, prune=prune
    )[0]


@pytest.mark.parametrize(
    ("text", "axis"),
    [
        ("1e-3, 3e-3", Axis(("1e-3", "3e-3"))),
        ("[64,64],[128]", Axis(("[64,64]", "[128]"))),
        ("{a: 1, b: 2},null", Axis(("{a: 1, b: 2}", "null"))),
        ("'a,b',it's,${env:A,b}", Axis(("'a,b'", "it's", "${env:A,b}"))),
        ("choice(a,b)", Axis(("a", "b"))),
        ("range(3)", Axis(("0", "1", "2"))),
        ("range(1,4)", Axis(("1", "2", "3"))),
        ("range(0.1,0.4,0.1)", Axis(("0.1", "0.2", "0.3"))),
        ("range(3,0,-2)", Axis(("3", "1"))),
        ("interval(0,0.5)", Axis(range=(0, 0.5))),
        ("log(1e-5,1e-2)", Axis(range=(1e-5, 1e-2), log=True)),
    ],
)
def test_values(text, axis):
    assert space(f"vars.x={text}", "vars.list=[1,2]", "vars.text='a,b'", trials=9).axes == {"vars.x": axis}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("optimizer.lr=0.1", "nothing is swept"),
        ("train.epoks=1,2", "did you mean"),
        ("optimizer.lr=0.1,0.2 train.epochs=1,2,0", "train.epochs"),
        ("optimizer.lr=interval(-1,1) --trials 3", "optimizer.lr"),
        ("train.epochs=interval(1,9) --trials 3", "train.epochs"),
        ("optimizer.lr=log(1e-3,1)", "--trials"),
        ("optimizer.lr=log(0,1) --trials 3", "above 0"),
        ("optimizer.lr=uniform(0,1)", "there is no uniform()"),
        ("optimizer.lr=1e-3,0.001", "twice"),
        ("optimizer.lr=1,", "empty choice"),
        ("optimizer.lr=1,2 optimizer.lr=3", "another override"),
        ("seed=range(40) train.epochs=range(1,41)", "1,600 trials, and a sweep's limit is 1,000"),
        ("seed=range(1e12)", "may have 1 to 1,000"),
        ("seed=1,2 optimizer.lr=interval(0,1) --trials 3", "multiple of 2"),
        ("monitor=val/loss,train/loss", "cannot be swept"),
        ("seed=1,2 --parallel 0", "--parallel"),
        ("seed=1,2 --trials 0", "--trials"),
        ("optimizer.lr=log(1e-3,1) --trials 3", "pip install 'tui-trainer[optuna]'"),
        ("seed=1,2 --prune", "pip install 'tui-trainer[optuna]'"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(words, message, capsys, monkeypatch):
    if "pip" in message:
        monkeypatch.setitem(sys.modules, "optuna", None)
    assert run_command(["sweep", str(write_config(small_job())), *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.hiden=1,2", "did you mean"),
        ("model.dropout=0.1,7", "dropout"),
        ("optimizer.betas=[0.9,0.99],[2,0.99]", "beta"),
        ("optimizer._target_=SGD,Adamm", "Adamm"),
        ("device=cpu,cuda:99", "cuda"),
        ("data.val=null,0.3", "name a monitor"),
    ],
)
def test_the_parts_are_checked_for_the_whole_grid(override, message):
    with pytest.raises(Refusal, match=message):
        check(Space([DEMO], [override], None).to_check())


def test_swept_seeds_keep_the_configs_split():
    Path("seeded.yaml").write_text("seed: 7")
    seeds = Space([write_config(small_job()), Path("seeded.yaml")], ["seed=1,2"], None)
    folder, _ = find_sweep(seeds, [], None, fresh=False, prune=False)
    settings = seeds.config({"seed": "2"}, folder.read_identity().seed).settings
    assert (settings.seed, settings.data.split_seed) == (2, 7)


def test_another_choice_extends_a_sweep_and_anything_else_is_another():
    first = find("optimizer.lr=0.1,0.2", "seed=1,2")
    assert first.path == Path("runs/small-sweep/001").absolute()
    assert find("seed=1,2", "optimizer.lr=0.3,2e-1,0.1", "log.layers=false") == first
    values = [tuple(entry.values.values()) for entry in read_ledger(first).trials]
    assert values == [(lr, seed) for lr in ("0.1", "0.2", "0.3") for seed in "12"]

    same = "optimizer.lr=0.1,0.2,0.3", "seed=1,2"
    others = [find(*same, "train.epochs=4"), find(*same, prune=True), find(*same, fresh=True)]
    others += [find("optimizer.lr=0.1,0.4", "seed=1,2"), find("seed=1,2")]
    assert [folder.path.name for folder in others] == ["002", "003", "004", "005", "006"]


def test_no_folder_is_overwritten(capsys):
    folder = find("seed=1,2", run_dir="sweep")
    before = folder.ledger.read_bytes()
    with pytest.raises(Refusal, match=r"another sweep \(its config differs in train\.epochs"):
        find("seed=1,2", "train.epochs=9", run_dir="sweep")
    with pytest.raises(Refusal, match="nothing is ever overwritten"):
        find("seed=1,2", run_dir="sweep", fresh=True)
    for words in (["job.yaml", "--run-dir", "sweep"], ["--resume", "sweep"]):
        assert run_command([*words, "--headless"]) == 2
        assert "is a sweep" in capsys.readouterr().err
    assert folder.ledger.read_bytes() == before
    Path("mine").mkdir()
    Path("mine/trials.csv").write_text("mine")
    with pytest.raises(Refusal, match="would overwrite"):
        find("seed=1,2", run_dir="mine")


def test_a_users_sweep_json_stays_and_what_a_killed_sweep_left_does_not():
    Path("mine").mkdir()
    (mine := Path("mine/sweep.json")).write_text("{}")
    Path("mine/.sweep.json").write_bytes(find("seed=1,2").ledger.read_bytes())
    assert len(read_ledger(find("seed=1,2,3", run_dir="mine")).trials) == 3
    assert mine.read_text() == "{}"


def test_a_choice_whose_variable_has_changed_means_another_sweep(monkeypatch):
    monkeypatch.setenv("RATE", "0.2")
    folder = find(rates := "optimizer.lr=0.1,${env:RATE}")
    config = space(rates).config(read_ledger(folder).trials[1].values, folder.read_identity().seed)
    claim_member(folder, folder.member("trial", 2), config).lock.release()
    assert find(rates) == folder
    monkeypatch.setenv("RATE", "0.3")
    with pytest.raises(Refusal, match=r"gives optimizer\.lr another value"):
        find(rates, run_dir=folder.path)


def test_a_new_seed_of_a_pruned_setting_is_pruned():
    with editing(folder := find("optimizer.lr=0.1,0.2", "seed=1,2", prune=True)) as ledger:
        ledger.trials[0].verdict = "dropped"
        ledger.trials[2].verdict = ledger.trials[3].verdict = "pruned"
    find("optimizer.lr=0.1,0.2", "seed=1,2,3", prune=True)
    assert [trial.state for trial in read_sweep(folder).trials[4:]] == ["waiting", "pruned"]


def test_a_finished_trial_that_has_lost_its_status_is_not_waited_for():
    trial = (folder := find("seed=1,2")).member("trial", 1)
    FakeRun(trial.path).start().train(2).turn("finished")
    trial.status_file.unlink()
    assert [trial.state for trial in read_sweep(folder).trials] == ["finished", "waiting"]


@pytest.mark.parametrize(
    ("orders", "state", "paused"),
    [
        (["pause", "save"], "paused", True),
        (["pause"], "running", False),
        (["pause", "continue"], "paused", False),
    ],
)
def test_a_command_that_joins_a_paused_sweep_waits(orders, state, paused):
    with editing(folder := find("seed=1,2")) as ledger:
        ledger.orders += map(Command, orders)
    write_status(folder, Status(state=state))
    (worker := Worker(folder, space("seed=1,2").config({}), [])).share_pause()
    assert worker.paused == paused


def test_edited_code_or_moved_data_is_the_same_sweep_only_in_a_named_folder():
    Path("net.py").write_text("first = 1")
    seeds, files = space("seed=1,2", "vars.data_dir=/a/data"), [Path("net.py").absolute()]
    first, _ = find_sweep(seeds, files, None, fresh=False, prune=False)
    assert find("seed=1,2", "vars.data_dir=/b/data") != first
    Path("net.py").write_text("second = 2")
    assert find("seed=1,2", "vars.data_dir=/a/data") != first
    assert find("seed=1,2", "vars.data_dir=/b/data", run_dir=first.path) == first


def test_a_sweep_is_not_shared_with_a_host_whose_locks_we_do_not_see(monkeypatch):
    folder, beats = find("seed=1,2"), itertools.count()
    write_status(folder, Status(state="running", host="elsewhere"))
    monkeypatch.setattr(
        "tui_trainer.run.read.reader.read_snapshot",
        lambda _: Status(state="running", host="elsewhere", heartbeat=next(beats)),
    )
    with pytest.raises(Refusal, match="at work on elsewhere, and cannot be shared"):
        claim_sweep(folder, space("seed=1,2"))


def test_only_one_command_leads():
    folder, seeds = find("seed=1,2"), space("seed=1,2")
    claim = claim_sweep(folder, seeds)
    assert claim_sweep(folder, seeds) is None
    claim.lock.release()


@pytest.mark.parametrize(
    ("overrides", "gpus", "threads", "devices"),
    [
        ([], 0, 4, ["auto"] * 3),
        (["speed.threads=5"], 1, 5, ["auto"] * 3),
        ([], 2, 4, ["cuda:0", "cuda:1", "cuda:0"]),
        (["devices=2"], 6, 2, ["cuda:0", "cuda:2", "cuda:4"]),
        (["device=cuda:1"], 4, 4, ["cuda:1"] * 3),
        (["device=cpu"], 4, 4, ["cpu"] * 3),
    ],
)
def test_three_slots_share_twelve_cores_and_the_gpus(overrides, gpus, threads, devices, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("tui_trainer.run.linux.granted_cores", lambda _: range(12))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch, "get_device_module", lambda _: SimpleNamespace(device_count=lambda: gpus))
    config = load_config([small_job(device="auto")], overrides)
    shares = [with_share(config, slot, 3).settings for slot in range(3)]
    assert [(one.speed.threads, one.device) for one in shares] == [(threads, name) for name in devices]
