import json
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tui_trainer.config import ConfigError, load_config, load_config_text

SECRET = "hunter2-sécret"
SCALARS = st.one_of(
    st.sampled_from(["1e3", "010", "no", "null", "~", "???", "${a}", "\\${a}", "a\tb ", "“a”", "<<", "0o7"]),
    st.text(),
    st.floats(),
    st.integers(),
    st.booleans(),
    st.none(),
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(SCALARS.map(str), inner), max_leaves=5
)


def reloaded(config):
    return load_config_text(config.to_yaml(), Path("/elsewhere/config.yaml"))


@settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(VALUES)
def test_any_plain_value_survives_being_saved(value):
    config = load_config([{"data": {"train": "D"}, "model": "M"}]).with_values({"vars.x": value})
    assert repr(config.settings.vars["x"]) == repr(value)
    assert repr(reloaded(config).settings.vars["x"]) == repr(value)
    json.dumps(config.flat, allow_nan=False)


def test_a_saved_config_keeps_its_name_and_its_links(load):
    config = reloaded(
        load("name: '1e3'\ntrain: {epochs: 2}\nscheduler: {_target_: S, T_max: ${train.epochs}}")
    )
    assert config.settings.name == "1e3"
    assert config.with_overrides(["train.epochs=5"]).settings.scheduler["T_max"] == 5
    assert config.settings.scheduler["T_max"] == 2


@pytest.mark.parametrize(
    "text",
    [
        "model: {_target_: M, token: ${env:TOKEN}}",
        "model: {_target_: M, urls: [a, 'x://${env:TOKEN}@b']}",
        "vars: {t: ${env:TOKEN}}\nmodel: {_target_: M, all: ${vars}}",
        "data: {val: {_target_: D, batch_size: ${env:TOKEN}}}",
        "data: {val: {a: {_target_: D, dataset: ${env:TOKEN}}}}",
        "data: {val: {a: {dataset: {_target_: D, t: ${env:TOKEN}}}}}",
        "data: {test: {_target_: MNIST, root: ${env:TOKEN}}}",
        "data: {test: ${env:TOKEN}}",
        "metrics: {_target_: m, t: ${env:TOKEN}}",
        "metrics: [${env:TOKEN}]",
        "monitor: ${env:TOKEN}",
        "tags: ${env:TOKEN}",
        "log: {mlflow: {uri: ${env:TOKEN}}}",
    ],
)
def test_the_environments_values_are_never_written(load, monkeypatch, text):
    monkeypatch.setenv("TOKEN", SECRET)
    config = load(text)
    assert SECRET in repr(config.settings)
    for written in (config.to_yaml(), repr(config.flat)):
        assert "hunter2" not in written
        assert "${env:TOKEN}" in written
    assert reloaded(config).flat == config.flat
    monkeypatch.setenv("TOKEN", "another")
    assert reloaded(config).flat != config.flat


def test_messages_are_redacted(load, refusal, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setenv("EPOCHS", "1000")
    config = load("vars: {t: ${env:TOKEN}}\ntrain: {epochs: ${env:EPOCHS}}")
    text = config.redact(f"step 1000: {SECRET} {json.dumps(SECRET)}")
    assert text == config.redact(text) == 'step 1000: ${env:TOKEN} "${env:TOKEN}"'
    assert str(config.error("vars.t", f"bad {SECRET}")).endswith("cfg.yaml:1: vars.t: bad ${env:TOKEN}")
    assert "must be a number, not '${env:TOKEN}'" in refusal("train: {epochs: ${env:TOKEN}}")


def test_seed_and_name_are_written_as_values(load, monkeypatch):
    monkeypatch.setenv("TASK", "1234567")
    config = load("seed: ${env:TASK}\nname: task-${env:TASK}")
    saved = yaml.safe_load(config.to_yaml())
    assert (saved["seed"], saved["name"]) == (1234567, "task-1234567")
    assert config.redact("runs/task-1234567") == "runs/task-1234567"
    assert reloaded(load("seed: null").with_values({"seed": 7})).settings.seed == 7


def test_the_fingerprint_ignores_only_what_leaves_the_run_the_same(load):
    plain = load().fingerprint
    same = ["device=cpu", "data.workers=2", "tags=[a]", "log.tensorboard=true", "checkpoint.keep=1"]
    assert (
        load("", *same, "quit_after_minutes=1", "data.batch_size=64", "optimizer=AdamW").fingerprint == plain
    )
    others = [
        "seed=1",
        "devices=2",
        "optimizer.lr=1",
        "train.epochs=3",
        "model.x=null",
        "data.batch_size=null",
    ]
    assert len({plain, *(load("", other).fingerprint for other in others)}) == len(others) + 1


def test_live_objects_stay_themselves_and_cannot_be_loaded_again():
    samples, model = [({"_target_": "x"}, 1)], object()
    config = load_config([{"data": {"train": samples, "val": {"a": samples}}, "model": model, "loss": dict}])
    assert config.has_live_objects
    assert config.settings.data.train is config.settings.data.val["a"].dataset is samples
    assert config.with_values({"seed": 1}).settings.model is model
    assert config.settings.loss == {"_target_": dict}
    assert (config.flat["model"], config.flat["data.val.a"]) == (
        "<live builtins.object>",
        "<live builtins.list>",
    )
    with pytest.raises(ConfigError, match=r"was a live object \(builtins.\w+\) passed from Python"):
        reloaded(config)
    with pytest.raises(ConfigError, match="model is a live object"):
        config.with_overrides(["model.width=1"])
