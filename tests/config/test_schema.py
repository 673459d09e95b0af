import json
import runpy
from pathlib import Path

import pytest

from tui_trainer.config import ConfigError, json_schema, load_config
from tui_trainer.config.schema import Settings
from tui_trainer.config.sections import EvalSet, MlflowSettings, TensorBoardSettings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  epcohs: 3", "cfg.yaml:2: train.epcohs: unknown key; did you mean `train.epochs`?"),
        ("epochs: 3", "did you mean `train.epochs`?"),
        ("train: {batch_size: 3}", "did you mean `data.batch_size`?"),
        ("data: {num_workers: 3}", "did you mean `data.workers`?"),
        ("train.epochs: 3", "write `train: {epochs: ...}`"),
        ("stop: {min_lr: 1e-5}", "cfg.yaml:1: stop.min_lr: waits for the scheduler's own rate"),
        ("stop: {zzz: 1}", "the keys here are patience, min_epochs"),
        ("train: {epochs: many}", "train.epochs: must be a number, not 'many'"),
        ("train: {epochs: true}", "must be a number, not true"),
        ("train: {epochs: 1.5}", "must be a whole number"),
        ("train: {epochs: 0}", "must be at least 1, not 0"),
        ("train: {clip_norm: .nan}", "must be a finite number"),
        ("train: {clip_norm: 0}", "must be above 0"),
        ("train: 3", "train: must be a mapping of keys, not 3"),
        ("optimizer: {lr: -1}", "optimizer.lr: must be at least 0"),
        ("compile: maybe", "must be true or false"),
        ("precision: half", "must be 'fp32', 'bf16', 'fp16' or 'fp64', not 'half'"),
        ("device: gpu", "must be auto, cpu, mps, cuda"),
        ("devices: 0", "devices: must be at least 1"),
        ("devices: [0, 0]", "none twice"),
        ("name: ..", "cannot name a folder"),
        ("model: null", "model: must be a target's name"),
        ("loss: {target: MSELoss}", "loss: needs a _target_ (it has `target`)"),
        ("loss: {_target_: 3}", "loss._target_: must be a name"),
        ("loss: {_target_: A, _args_: 3}", "loss._args_: must be a list"),
        ("loss: {_ref_: a, b: 1}", "loss.b: cannot stand beside _ref_"),
        ("callbacks: [EMA]", "gives each entry a name"),
        ("data: {val: 1}", "data.val: a share of data.train must be above 0 and below 1"),
        ("data: {test: 0.1}", "only data.val can be a share"),
        ("data: {val: {batch_size: 2}}", "needs a `dataset`"),
        (
            "data:\n val:\n  a: {dataset: A, batch_size: 0}",
            "cfg.yaml:3: data.val.a.batch_size: must be at least 1",
        ),
        ("data: {sampler: A, batch_sampler: B}", "cannot be used together"),
        ("folds: 1", "folds.k: must be at least 2"),
        ("folds: {k: 3, only: [0]}", "folds.only: the folds are numbered 1 to 3"),
        ("monitor: {mode: max}", "monitor.name: is required"),
    ],
)
def test_wrong_settings(refusal, text, message):
    assert message in refusal(text)


def test_all_that_is_missing_is_named_with_the_file(write):
    with pytest.raises(
        ConfigError, match=r"a.yaml:1: data.train: is required\n.*a.yaml:1: model: is required"
    ):
        load_config([write("a.yaml", "seed: 1")])


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("null", "cfg"),
        ("007", "007"),
        ("1e3", "1e3"),
        ("no", "no"),
        ("a/../b", "a-..-b"),
        ("é" * 300, "é" * 100),
    ],
)
def test_names_are_text_and_fit_a_folder(load, text, name):
    assert load(f"name: {text}").settings.name == name


def test_short_forms(load):
    settings = load("""
        data: {val: {a: 0.1, b: {dataset: B, batch_size: 2}, c: null}, test: {_target_: T, dataset: x}}
        metrics: accuracy
        tags: 1.10
        groups: {g: {match: '*.bias', ndim: 1, optimizer: SGD}}
        log: {tensorboard: yes, mlflow: {uri: u}}
    """).settings
    assert settings.data.val == {"a": EvalSet(dataset=0.1), "b": EvalSet(dataset="B", batch_size=2)}
    assert settings.data.test.dataset == {"_target_": "T", "dataset": "x"}
    assert (settings.metrics, settings.tags) == ([{"_target_": "accuracy"}], ["1.10"])
    group = settings.groups["g"]
    assert (group.match, group.ndim, group.optimizer) == (["*.bias"], [1], {"_target_": "SGD"})
    assert (settings.log.tensorboard, settings.log.mlflow) == (TensorBoardSettings(), MlflowSettings(uri="u"))


def test_evaluation_by_steps_replaces_epochs_unless_both_are_given(load):
    assert load().settings.evaluation.every_epochs == 1
    assert load("evaluation: {every_steps: 5}").settings.evaluation.every_epochs is None
    assert load("evaluation: {every_steps: 5, every_epochs: 2}").settings.evaluation.every_epochs == 2


def test_the_json_schema_has_every_key_and_suits_partial_files():
    schema = json_schema()
    assert list(schema["properties"]) == ["extends", *Settings.model_fields]
    assert all(field["description"] for field in schema["properties"].values())
    assert schema["additionalProperties"] is False
    assert '"required"' not in json.dumps(schema)
    assert {"$ref": "#/$defs/Component"} in schema["properties"]["model"]["anyOf"]


def test_the_reference_page_is_current():
    root = Path(__file__).parents[2]
    reference_markdown = runpy.run_path(str(root / "scripts/config_reference.py"))["reference_markdown"]
    page = root / "docs" / "config-reference.md"
    assert page.read_text(encoding="utf-8") == reference_markdown(), "run scripts/config_reference.py"
