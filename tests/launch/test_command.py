"""The installed command, headless."""

import csv
import json
import platform
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support.training import Trained, small_job, train, write_config
from tui_trainer.run.events import Launched, ModelSummary

JOB = """\
data:
  train: {_target_: Digits, split: train}
model: {_target_: MLP, inputs: 64, outputs: 10}
loss: CrossEntropyLoss
"""


def test_a_run_prints_plain_lines_and_leaves_its_folder_status_and_history(cli):
    write_config(small_job())
    output = cli.run("train.epochs=2", "--headless", "job.yaml", "tags=[first]").stdout
    assert "\x1b" not in output and "\r" not in output
    assert "epoch 2  step 12  lr 0.01  train/loss" in output
    assert "finished at step 12: reached the limit of 2 epochs" in output

    run = Trained("runs/small/001")
    names = {"config.yaml", "source", "events.jsonl", "epochs.csv", "train.log", "checkpoints", "model.pt"}
    assert names <= {path.name for path in run.path.iterdir()}
    for line in run.folder.journal.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)

    status = json.loads(cli.run("status", run.path, "--json").stdout)
    expected = {"state": "finished", "step": 12, "epoch": 2, "lr": 0.01, "skipped_steps": 0}
    assert {key: status[key] for key in expected} == expected

    cli.run("export", run.path, "history.csv")
    header, *rows = csv.reader(Path("history.csv").read_text().splitlines())
    assert header == ["step", "epoch", "name", "value"]
    assert len({(step, name) for step, _, name, _ in rows}) == len(rows) == 12 * 4 + 2 * 2
    epochs = list(csv.DictReader(run.folder.epochs.read_text().splitlines()))
    assert [["12", "2", "val/loss", epochs[1]["val/loss"]]] == [row for row in rows if row[2] == "val/loss"][
        1:
    ]
    assert float(epochs[1]["val/loss"]) == status["metrics"]["val/loss"]

    again = cli.run("job.yaml", "train.epochs=2").stdout
    assert "finished at step 12" in again and "--fresh" in again


def test_a_fault_in_the_users_code_shows_their_traceback_and_what_they_printed(cli):
    Path("mine.py").write_text(
        "import os\n"
        "def step(model, batch, context):\n"
        "    print('[/from] python', flush=True)\n"
        "    os.system('echo from a child')\n"
        "    return {}['missing']\n"
    )
    done = cli.run(write_config(small_job(step="mine.py:step")), "--run-dir", "run", code=1)
    assert 'mine.py", line 5, in step' in done.stderr and "KeyError: 'missing'" in done.stderr
    assert "tui_trainer/engine" not in done.stderr
    assert Trained("run").status.state == "failed"
    assert "[/from] python\nfrom a child\n" in done.stdout
    assert "[/from] python" in Trained("run").log and "from a child" in Trained("run").log


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "job.yaml"),
        (JOB + "train: [1\n", "job.yaml:6: not valid YAML"),
        (JOB + "loss: MSELoss\n", "job.yaml:5"),
        (JOB + "train:\n  epoch: 3\n", "job.yaml:6: train.epoch: unknown key; did you mean `train.epochs`?"),
        (JOB + "train: {epochs: many}\n", "job.yaml:5: train.epochs: "),
        (JOB + "optimizer: {_target_: Adm}\n", "job.yaml:5: optimizer: "),
    ],
    ids=["missing", "broken", "duplicate", "unknown", "type", "target"],
)
def test_a_wrong_config_gives_exit_2_with_its_place_and_no_folder(cli, text, message):
    if text is not None:
        Path("job.yaml").write_text(text)
    done = cli.run("job.yaml", code=2)
    assert message in done.stderr and "Traceback" not in done.stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lrr=1", "did you mean `lr`?"),
        ("data.train.count=0", "data.train: the data set is empty"),
        ("data.val.count=0", "data.val: the data set is empty"),
        ("monitor=val/acuracy", "val/accuracy"),
        ("monitor={name: val/mAP, mode: max}", "nothing logs val/mAP"),
        ("model=builtins.dict", "must build a torch.nn.Module"),
        pytest.param(
            "device=cuda",
            "cuda was asked for, but",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_what_only_the_built_job_shows_is_refused_too(override, message):
    assert message in train(small_job(), override, code=2).ending.reason
    assert not Path("runs").exists()


def test_each_launch_records_where_it_came_from():
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    try:
        subprocess.run([*git, "init", "-q"], check=True)
    except FileNotFoundError:
        pytest.skip("needs git")
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "start"], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()

    config = small_job(tags=["a", "b"], groups={"stem": {"match": "0.*", "frozen_until_epoch": 9}})
    identity = train(config, run_dir="run").folder.read_identity()
    run = train(config, "train.epochs=4", run_dir="run")
    first, second = run.events(Launched)
    assert run.folder.read_identity().id == identity.id != train(config).folder.read_identity().id
    assert (first.config["train.epochs"], second.config["train.epochs"]) == (3, 4)
    assert (first.git, first.host, first.config["tags"]) == (commit, platform.node(), ["a", "b"])
    assert torch.__version__.startswith(first.versions["torch"]) and first.command
    model = run.events(ModelSummary)[0].modules[0]
    assert (model.trainable, model.frozen) == (2 * 8 + 8 * 3 + 3, 4 * 8 + 8)
