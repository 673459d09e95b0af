"""No value of an `${env:...}` is in any file of a run, or in what a sink gets."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.training import train

SECRET = "s3cr3t-Zq9/k+y"
JOB = """
vars: {token: "${env:TOKEN}", url: "https://me:${env:TOKEN}@host", both: [a, "${env:TOKEN}"]}
tags: ["${env:TOKEN}"]
data:
  train: {_target_: parts.py:data, token: "${vars.token}", url: "${vars.url}"}
  val: {_target_: parts.py:data, token: "${oc.env:TOKEN}"}
  batch_size: 4
model: {_target_: parts.py:Net, token: "${env:TOKEN}", fail_at: null}
loss: CrossEntropyLoss
optimizer: {lr: "${env:RATE}"}
train: {epochs: 2}
log:
  system: false
  tensorboard: true
  sinks: {mine: {_target_: parts.py:Sink, token: "${env:TOKEN}"}}
callbacks: {talks: {_target_: parts.py:Talks, token: "${env:TOKEN}"}}
"""
PARTS = """
import torch

def data(token, url=None):
    print("fetching with", token, url)
    return torch.utils.data.TensorDataset(torch.ones(8, 2), torch.zeros(8).long())

class Net(torch.nn.Linear):
    def __init__(self, token, fail_at):
        super().__init__(2, 2)
        self.token, self.calls_left = token, fail_at or -1

    def extra_repr(self):
        return self.token

    def forward(self, inputs):
        self.calls_left -= 1
        if not self.calls_left:
            raise PermissionError(f"refused: {self.token!r}")
        return super().forward(inputs)

class Talks:
    def __init__(self, token):
        self.token = token

    def epoch_end(self, run):
        run.log_text(f"using {self.token}")

class Sink:
    def __init__(self, token):
        self.token = token

    def start(self, run):
        (run["run_dir"] / "given.txt").write_text(repr(run))

    def finish(self, state):
        raise OSError(f"bad token {self.token}")
"""


@pytest.fixture(autouse=True)
def project(monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setenv("RATE", "0.01")
    Path("job.yaml").write_text(JOB)
    Path("parts.py").write_text(PARTS)


def leaks(folder, secret=SECRET):
    """Checkpoints are archives without compression, so their text shows as it is."""
    paths = list(Path(folder).rglob("*"))
    assert any(path.suffix == ".pt" and b"${env:TOKEN}" in path.read_bytes() for path in paths)
    return [
        str(path.relative_to(folder))
        for path in paths
        if secret in str(path.relative_to(folder))
        or (path.is_file() and secret.encode() in path.read_bytes())
    ]


def test_a_run_that_prints_it_and_fails_with_it(cli):
    done = cli.run("job.yaml", "model.fail_at=6", "vars.extra=${env:TOKEN}", "--run-dir", "run", code=1)
    assert leaks("run") == []
    log = Path("run/train.log").read_text()
    for words in ("fetching with", "using", "bad token"):
        assert f"{words} ${{env:TOKEN}}" in log
    assert "refused: '${env:TOKEN}'" in done.stderr


def test_a_resume_with_a_new_secret_and_a_fork(monkeypatch):
    config = Path("job.yaml")
    config.write_text(JOB.replace('tags: ["${env:TOKEN}"]', "").replace("${vars.url}", "x"))
    first = train(config, run_dir="run", at={1: "quit"}, code=75)
    train(None, resume=first.folder.checkpoint(1), run_dir="fork")
    monkeypatch.setenv("TOKEN", "another-secret")
    assert train(None, resume="run").status.step == 4
    assert leaks("run") == leaks("run", "another-secret") == leaks("fork") == []


def test_a_sink_gets_the_variables_name_without_a_digest():
    train("job.yaml", run_dir="run")
    given = Path("run/given.txt").read_text()
    assert "'model.token': '${env:TOKEN}'," in given and "#" not in given
    assert json.loads(Path("run/run.json").read_text())["config"]["model.token"].startswith("${env:TOKEN}#")


def hide_the_code(monkeypatch, place, value):
    """As a package, whose files need each other."""
    Path("hidden_place").mkdir()
    Path("parts.py").unlink()
    for name, text in (("__init__", ""), ("sizes", ""), ("parts", f"from . import sizes\n{PARTS}")):
        Path(f"hidden_place/{name}.py").write_text(text)
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.setenv("CODE", value.format(here=Path.cwd()))
    Path("job.yaml").write_text(JOB.replace("parts.py", place))


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("${env:CODE}/parts.py", "hidden_place"),
        ("${env:CODE}/parts.py", "{here}/hidden_place/"),
        ("${env:CODE}/parts.py", "~/hidden_place"),
        ("${env:CODE}_place/parts.py", "{here}/hidden"),
        ("${env:CODE}", "{here}/hidden_place/parts.py"),
    ],
)
def test_a_folder_of_code_is_not_named_and_its_copy_still_runs(monkeypatch, place, value):
    hide_the_code(monkeypatch, place, value)
    train("job.yaml", run_dir="run", at={1: "quit"}, code=75)
    shutil.rmtree("hidden_place")
    assert train(None, resume="run").status.step == 4
    assert leaks("run", "hidden") == []


def test_a_folder_of_code_may_move(monkeypatch):
    hide_the_code(monkeypatch, "${env:CODE}/parts.py", "hidden_place")
    train("job.yaml", run_dir="run", at={1: "quit"}, code=75)
    monkeypatch.setenv("CODE", str(Path("hidden_place").rename("hidden_elsewhere")))
    assert train(None, resume="run").status.step == 4
    assert leaks("run", "hidden") == []


def test_a_live_setting(monkeypatch):
    monkeypatch.setenv("LIMIT", "123456789")
    run = train(
        "job.yaml", run_dir="run", at={1: ["set train.steps=${env:LIMIT}", "set train.steps=${vars.token}"]}
    )
    assert len(run.answers()) == 2
    assert leaks("run") == leaks("run", "123456789") == []


def test_an_edit_in_a_folder_of_code_starts_a_new_run(monkeypatch):
    hide_the_code(monkeypatch, "${env:CODE}/parts.py", "hidden_place")
    first = train("job.yaml", at={1: "quit"}, code=75)
    assert train("job.yaml", at={2: "quit"}, code=75).path == first.path
    Path("hidden_place/sizes.py").write_text("WIDTH = 2")
    assert "sizes.py changed since" in train("job.yaml").log
