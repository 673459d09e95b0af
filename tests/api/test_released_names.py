"""All that a user's config, script or shell history may name still works."""

import inspect
import re
from pathlib import Path

import pytest
import yaml

import tui_trainer
from tests.support.training import small_job
from tui_trainer.config import load_config
from tui_trainer.config.schema import SETTINGS_BY_KEY
from tui_trainer.config.sections import EvalSet, GroupSettings
from tui_trainer.launch.builders import make_builder

ROOT = Path(__file__).parents[2]
RELEASED = yaml.safe_load(Path(__file__).with_name("released_names.yaml").read_text(encoding="utf-8"))
MANUAL = "\n".join(
    page.read_text(encoding="utf-8")
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
    if page.name != "development.md"
)


def resolve(target):
    return make_builder(load_config([small_job()])).resolve({"_target_": target}, "model")


def assert_takes(function, names):
    """In their order too, for `_args_` and for calls by position."""
    assert [name for name in inspect.signature(function).parameters if name in names] == names, function


def test_targets_and_their_arguments():
    for target, arguments in RELEASED["targets"].items():
        assert_takes(resolve(target), arguments)


def test_config_keys():
    known = {*SETTINGS_BY_KEY, *(f"data.val.{key}" for key in EvalSet.model_fields)}
    assert set(RELEASED["keys"]) <= known | {f"groups.NAME.{key}" for key in GroupSettings.model_fields}


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_commands_and_their_flags(command, name):
    words = [] if name == "train" else [name]
    shown = command(*words, "--help").stdout
    assert " ".join(["Usage: tui-trainer", *words]) in shown or name in command("--help").stdout.split()
    flags = set(re.findall(r"--[\w-]+", shown)) | ({"--headless"} if name == "replay" else set())
    assert set(RELEASED["commands"][name]) <= flags


def test_the_python_objects_have_their_attributes():
    seen = {name: getattr(tui_trainer, name) for name in RELEASED["python"]}

    class Look:
        def after_batch(self, run, batch, result, context):
            seen.update(Run=run, BatchResult=result, Context=context)

    seen["FitResult"] = tui_trainer.fit(small_job(callbacks={"look": Look()}, train={"steps": 1}))
    assert_takes(seen.pop("fit"), RELEASED["python"]["fit"])
    for name, one in seen.items():
        assert set(RELEASED["python"][name]) <= set(dir(one)), name


def test_the_manual_names_only_what_there_is():
    imported = re.findall(r"from tui_trainer import ([\w, ]+)", MANUAL)
    names = {*re.findall(r"\btui_trainer\.(\w+)", MANUAL), *re.findall(r"\w+", " ".join(imported))}
    assert {"fit", "Callback"} <= names <= set(tui_trainer.__all__)
    targets = set(re.findall(r"_target_: ((?:torch\.[\w.]+|\w{2,}))[,}\s]", MANUAL))
    assert len(targets) > 20
    for target in targets - {"Muon"}:  # which only newer versions of torch have
        assert callable(resolve(target))
