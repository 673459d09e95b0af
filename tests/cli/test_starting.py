"""`init`, `schema`, `completion`, `--version` and `--help`."""

import importlib.metadata
import json
import re
import shutil
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.support.training import train
from tui_trainer.cli.main import app
from tui_trainer.config.values import read_scalar

ROOT = Path(__file__).parents[2]


def test_the_starter_files_train_at_once(command):
    command("init")
    assert sorted(path.name for path in Path().iterdir()) == ["starter.py", "starter.yaml"]
    assert train("starter.yaml", "train.epochs=12").status.metrics["val/accuracy"] > 0.9


def test_the_starter_step_changes_nothing_but_the_log(command):
    command("init", "mine")
    assert "starter" not in Path("mine.yaml").read_text()
    plain = train("mine.yaml", "train.steps=5")
    Path("mine.yaml").write_text(Path("mine.yaml").read_text().replace("# step:", "step:"))
    stepped = train("mine.yaml", "train.steps=5")
    assert stepped.values("train/loss") == plain.values("train/loss")
    assert len(stepped.values("train/confidence")) == 5


@pytest.mark.parametrize("taken", ["starter.py", "starter.yaml"])
def test_init_overwrites_nothing(command, taken):
    Path(taken).write_text("mine")
    assert f"{taken} is already there" in command("init", code=2).stderr
    assert {path.name: path.read_text() for path in Path().iterdir()} == {taken: "mine"}


@pytest.mark.parametrize("name", ["my job", "../up", "random", "torch", ""])
def test_init_refuses_a_name_that_python_could_not_import(command, name):
    command("init", name, code=2)
    assert not list(Path().iterdir())


def as_an_editor_reads(value):
    """By YAML 1.2, where 1e-3 is a number."""
    if isinstance(value, dict):
        return {key: as_an_editor_reads(item) for key, item in value.items()}
    return read_scalar(value) if isinstance(value, str) and re.fullmatch(r"[\d.]+e-?\d+", value) else value


def test_the_schema_accepts_our_configs_and_flags_a_typo(command):
    schema = json.loads(command("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for file in [*ROOT.glob("configs/*.yaml"), *ROOT.glob("tui_trainer/**/*.yaml")]:
        config = as_an_editor_reads(yaml.safe_load(file.read_text(encoding="utf-8")))
        assert [error.message for error in validator.iter_errors(config)] == [], file
    assert not validator.is_valid({"train": {"epohcs": 3}})
    assert not validator.is_valid({"precision": "fp12"})


def test_bash_completes_commands_and_flags_and_else_files(command, cli):
    Path("script").write_text(command("completion", "bash").stdout)
    ask = 'COMP_WORDS=(tui-trainer "$@"); COMP_CWORD=$#; _tui_trainer; echo "${COMPREPLY[@]}"'
    script = (
        f"source ./script; ask() {{ {ask}; }}; ask che; ask eval run --we; ask pre; complete -p tui-trainer"
    )
    lines = cli.run("-c", script, program=["bash"]).stdout.splitlines()
    assert lines[:3] == ["check", "--weights", "predict"]
    assert "-o default" in lines[3]


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_the_other_shells_can_read_their_scripts(command, cli, shell):
    script = command("completion", shell).stdout
    assert "weights" in script
    if shutil.which(shell) is None:
        pytest.skip(f"{shell} is not installed")
    Path("script").write_text(script)
    cli.run("-n", "script", program=[shell])


def test_version(cli):
    assert cli.run("--version").stdout.strip() == importlib.metadata.version("tui-trainer")


@pytest.mark.parametrize("words", [["--help"], ["check", "--help"], ["init"], ["completion", "bash"]])
def test_quick_commands_load_nothing_heavy(cli, words):
    program = [sys.executable, "-X", "importtime", "-m", "tui_trainer"]
    imported = {
        line.rpartition("|")[2].strip() for line in cli.run(*words, program=program).stderr.splitlines()
    }
    assert "cyclopts" in imported
    assert not imported & {"torch", "numpy", "textual", "pydantic"}


def test_the_manual_has_every_command_and_flag():
    manual = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    names = [name for name in app if not name.startswith("-")]
    assert [name for name in names if f"tui-trainer {name}" not in manual] == []
    for command in (app, *(app[name] for name in names)):
        arguments = command.assemble_argument_collection(default_parameter=app.default_parameter)
        flags = {name for one in arguments if one.show for name in one.names if name.startswith("--")}
        assert flags <= set(re.findall(r"--[a-z-]+", manual))
