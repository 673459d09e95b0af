from pathlib import Path

import pytest

from tui_trainer.config import load_config


def test_later_files_win_and_lists_are_replaced(write):
    write("deep/base.yaml", "data: {train: Digits, workers: 2}\nmodel: MLP\ntags: [a, b]\nseed: 1")
    first = write("first.yaml", "extends: [deep/base.yaml]\ndata: {batch_size: 8}\nseed: 2")
    settings = load_config(
        [first, write("second.yaml", "tags: [c]\nseed: 3\ndata:")], ["data.workers=4"]
    ).settings
    assert (settings.name, settings.tags, settings.seed) == ("first", ["c"], 3)
    assert (settings.data.workers, settings.data.batch_size) == (4, 8)


@pytest.mark.parametrize(
    ("text", "overrides", "optimizer"),
    [
        ("", ["optimizer.lr=0.1"], {"_target_": "AdamW", "lr": 0.1}),
        ("optimizer: SGD", ["+optimizer.lr=0.1"], {"_target_": "SGD", "lr": 0.1}),
        ("optimizer: {_target_: SGD, lr: 1}", ["optimizer=SGD"], {"_target_": "SGD", "lr": 1}),
        ("optimizer: {_target_: SGD, lr: 1}", ["optimizer=Adam"], {"_target_": "Adam"}),
        ("optimizer: {_target_: SGD, lr: 1}", ["optimizer._target_=Adam"], {"_target_": "Adam"}),
        ("optimizer: {_target_: SGD, lr: 1}", ["~optimizer.lr"], {"_target_": "SGD"}),
        ("optimizer: {_target_: SGD, lr: 1}", ["~optimizer"], {"_target_": "AdamW"}),
        ("optimizer: {betas: [1, 2]}", ["optimizer.betas.1=3"], {"_target_": "AdamW", "betas": [1, 3]}),
        ("optimizer: {_target_: torch.optim.SGD, _partial_: true}", [], {"_target_": "torch.optim.SGD"}),
    ],
)
def test_components_merge_by_target(load, text, overrides, optimizer):
    assert load(text, *overrides).settings.optimizer == optimizer


def test_targets_are_compared_as_files(write, load):
    write("base/b.yaml", "model: {_target_: nets.py:Net, width: 1}")
    assert load("extends: base/b.yaml\nmodel: base/nets.py:Net").settings.model["width"] == 1
    assert "width" not in load("extends: base/b.yaml\nmodel: nets.py:Net").settings.model


def test_overrides_reach_into_short_forms(load):
    settings = load(
        "data: {val: Digits}\nmonitor: val/x\nfolds: 3\nmetrics: [top_k]\n"
        "scheduler: {_target_: R, rates: {1: 1}}",
        *("data.val.split=test", "monitor.mode=MAX", "folds.only=2", "metrics.0.k=3"),
        *("scheduler.rates.1=2", "scheduler.rates.5=3", "name=#1", "~stop.patience"),
    ).settings
    assert settings.data.val.dataset == {"_target_": "Digits", "split": "test"}
    assert (settings.monitor.name, settings.monitor.mode) == ("val/x", "max")
    assert (settings.folds.k, settings.folds.only, settings.name) == (3, [2], "#1")
    assert settings.metrics == [{"_target_": "top_k", "k": 3}]
    assert settings.scheduler["rates"] == {1: 2, 5: 3}


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("", "monitor=val/loss", ("val/loss", None)),
        ("", "monitor.name=val/loss", ("val/loss", None)),
        ("monitor: val/loss", "", ("val/loss", None)),
        ("monitor: {name: val/loss}", "", ("val/loss", None)),
        ("monitor: {name: val/x, mode: min}", "", ("val/x", "min")),
        ("monitor: {mode: min}", "", ("val/accuracy", "min")),
        ("monitor: val/accuracy", "monitor.name=val/accuracy", ("val/accuracy", "max")),
        ("", "monitor.name=val/x monitor.mode=max", ("val/x", "max")),
        ("", "monitor.mode=max monitor.name=val/x", ("val/x", "max")),
        ("", "monitor.name=val/x monitor.mode=max monitor=val/loss", ("val/loss", None)),
        ("monitor:\n  name: ???\n  mode: min", "monitor=val/x", ("val/x", "min")),
    ],
)
def test_a_monitors_mode_stays_with_its_name(write, load, text, overrides, expected):
    write("base.yaml", "monitor: {name: val/accuracy, mode: max}")
    config = load(f"extends: base.yaml\n{text}", *overrides.split())
    assert (config.settings.monitor.name, config.settings.monitor.mode) == expected
    assert config.with_values({"monitor.name": "val/other"}).settings.monitor.mode is None


def test_named_sets_replace_one_set_but_arguments_do_not(load):
    one = "data: {val: {_target_: Digits, split: test}}"
    assert list(load(one, "data.val={a: {_target_: Digits}, b: 0.1}").settings.data.val) == ["a", "b"]
    assert load(one, "data.val={transform: {_target_: Flatten}}").settings.data.val.dataset["split"] == "test"


def test_one_set_replaces_named_sets_and_null_drops_a_callback(load):
    text = "data: {val: {a: A, b: B}}\ncallbacks: {x: X, y: Y}"
    settings = load(text, "data.val=C", "callbacks.x=null").settings
    assert settings.data.val.dataset == {"_target_": "C"}
    assert settings.callbacks == {"y": {"_target_": "Y"}}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epochs", "must be KEY=VALUE"),
        ("a..b=1", "is no key"),
        ("~trian", "override: trian: there is no such key to delete"),
        ("tags=[a", "override: tags: not valid YAML"),
        ("tags.3=a", "tags is a list of 1"),
        ("train.epoch=3", "override: train.epoch: unknown key; did you mean `train.epochs`?"),
        ("lr=3", "did you mean `optimizer.lr`?"),
    ],
)
def test_bad_overrides(refusal, override, message):
    assert message in refusal("tags: [a]", override)


def test_interpolation(load, monkeypatch, tmp_path):
    monkeypatch.setenv("RATE", "1e-3")
    monkeypatch.setenv("ID", "007")
    config = load(
        r"""
        vars:
          width: 4
          sizes: [${vars.width}, 2]
          copy: ${vars.sizes}
          item: ${vars.copy[1]}
          text: w${.width}-${data.batch_size}-${name}-\${kept}
          env: [${env:RATE}, ${oc.env:ID}, ${env:NOT_SET, 5}]
          file: ${here}/a.txt
        """,
        "vars.width=8",
    )
    assert config.settings.vars == {
        "width": 8,
        "sizes": [8, 2],
        "copy": [8, 2],
        "item": 2,
        "text": "w8-64-cfg-${kept}",
        "env": [0.001, "007", 5],
        "file": f"{tmp_path}/a.txt",
    }


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("${vars.widht}", "cfg.yaml:3: vars.x: ${vars.widht} names no value; did you mean `vars.width`?"),
        ("${env:NOT_SET}", "the environment variable NOT_SET is not set"),
        ("${now:%H}", "is not known"),
        ("a${vars.width", "is not closed"),
        ("a${data}", "cannot be in text"),
    ],
)
def test_bad_interpolation(refusal, value, message):
    assert message in refusal(f"vars:\n  width: 1\n  x: {value}")


def test_paths_are_relative_to_the_file_that_names_them(write, load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write(
        "home/base.yaml",
        """
        vars: {folder: sets, step: steps.py:step}
        data: {train: {_target_: MNIST, root: ../data}, val: {_target_: MNIST, root: ${vars.folder}}}
        model: {_target_: nets.py:Net, root: kept}
        step: ${vars.step}
        """,
    )
    config = load("extends: ~/base.yaml", "loss=losses.py:f", "data.test={_target_: MNIST, root: ~/x}")
    monkeypatch.chdir("/")
    for settings in (config.settings, load_config([write("away/c.yaml", config.to_yaml())]).settings):
        assert settings.data.train["root"] == f"{tmp_path}/data"
        assert settings.data.val.dataset["root"] == f"{tmp_path}/home/sets"
        assert settings.data.test.dataset["root"] == f"{tmp_path}/home/x"
        assert settings.model == {"_target_": f"{tmp_path}/home/nets.py:Net", "root": "kept"}
        assert settings.step == {"_target_": f"{tmp_path}/home/steps.py:step"}
        assert settings.loss == {"_target_": f"{tmp_path}/losses.py:f"}


def test_a_mapping_is_a_source_like_a_file(write, tmp_path):
    write("base.yaml", "data: {train: Digits}\nmodel: MLP")
    source = {"extends": Path("base.yaml"), "vars": {"a": (1, Path("p")), "b": "${here}"}}
    settings = load_config([source]).settings
    assert (settings.name, settings.vars) == ("run", {"a": [1, "p"], "b": str(tmp_path)})
    assert source["vars"]["a"] == (1, Path("p"))
