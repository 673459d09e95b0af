"""Installs the package into an empty environment, and uses it far from the checkout.

Pip fetches every dependency from the package index, so one that is not declared shows. Only torch, which is
up to gigabytes, is linked in from the environment that runs the tests.
"""

import importlib.metadata
import os
import shutil
import sqlite3
import subprocess
import sys
import venv
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.training import Trained

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def call(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree as one commit, so that what is not yet committed is tested too."""
    if shutil.which("git") is None or not (ROOT / ".git").exists():
        pytest.skip("needs git and a clone")
    copy = tmp_path / "repository"
    for name in call("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        call("git", *words, cwd=copy)
    return copy


def as_wheel(repository):
    call(*PIP, "wheel", "--no-deps", "--wheel-dir", "wheels", repository)
    return next(Path("wheels").absolute().glob("tui_trainer-*.whl"))


def as_git_url(repository):
    return f"git+{repository.as_uri()}"


def link_torch(site_packages):
    for package in importlib.metadata.distributions():
        name = package.name.lower().replace("_", "-")
        if name in ("torch", "triton") or (name.startswith(("nvidia-", "cuda-")) and name != "nvidia-ml-py"):
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site_packages / top).exists():
                    (site_packages / top).symlink_to(package.locate_file(top))


def install(requirement, environment):
    venv.create(environment, symlinks=True)
    site_packages = next(environment.glob("lib/python*/site-packages"))
    link_torch(site_packages)
    call(*PIP, "--python", environment / "bin" / "python", "install", "--no-compile", requirement)
    return site_packages


def test_the_mlflow_extra_needs_no_server(cli, tmp_path, repository):
    install(f"{repository}[mlflow]", tmp_path / "environment")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "MLFLOW_"))}
    command = {"program": [str(tmp_path / "environment/bin/tui-trainer")], "env": clean}
    cli.run("demo", "train.epochs=1", "log.mlflow=true", **command)
    cli.run("sync", "runs/demo/001", **command)  # on a busy machine the run does not wait for all of it
    with closing(sqlite3.connect("mlflow.db")) as database:
        assert database.execute("select status from runs").fetchall() == [("FINISHED",)]
        assert ("test/accuracy",) in database.execute("select key from metrics")


@pytest.mark.parametrize("packaged", [as_wheel, as_git_url])
def test_demo_and_init_work_once_installed(cli, tmp_path, repository, packaged):
    environment, project = tmp_path / "environment", tmp_path / "project"
    site_packages, python = install(packaged(repository), environment), environment / "bin" / "python"
    shutil.rmtree(repository)
    project.mkdir()
    clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*words, program=environment / "bin" / "tui-trainer"):
        return cli.run(*words, program=[str(program)], cwd=project, env=clean).stdout

    run("demo", "train.epochs=1")
    assert "test/accuracy" in Trained(project / "runs/demo/001").status.metrics
    run("init")
    run("starter.yaml", "train.epochs=12")
    assert Trained(project / "runs/starter/001").status.metrics["val/accuracy"] > 0.9

    # The dashboard's libraries and its style sheet, which no headless run touches.
    place = run("-c", "import tui_trainer.cli.interactive as one; print(one.__file__)", program=python)
    assert Path(place.strip()).is_relative_to(site_packages)
    own = [path.relative_to(ROOT) for path in (ROOT / "tui_trainer").rglob("*") if path.is_file()]
    data = [path for path in own if path.suffix not in (".py", ".pyc")]
    assert Path("tui_trainer/py.typed") in data
    assert [path for path in data if not (site_packages / path).exists()] == []
