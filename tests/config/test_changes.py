import pytest

from tui_trainer.config import Change, ConfigError, Reach, diff, parse_settings, reach
from tui_trainer.config.changes import new_metrics

BASE = """
vars: {rate: 0.1, unused: 1}
data: {train: {_target_: MNIST, root: /a/mnist}, val: {_target_: Digits, split: test}}
model: {_target_: /a/nets.py:Net, text: /a/words.txt, hub: one/gpt}
loss: {_target_: WeightedLoss, weights: {kl: 1}}
optimizer: {lr: ${vars.rate}}
scheduler: {_target_: StepLR, step_size: 2, mode: a}
"""


@pytest.mark.parametrize(
    ("expected", "overrides"),
    [
        (
            Reach.LIVE,
            "optimizer.weight_decay=0 train.epochs=3 train.clip_norm=1 stop.patience=2 nan.rollbacks=1",
        ),
        (
            Reach.LIVE,
            "checkpoint.keep=null evaluation.every_epochs=2 loss.weights.kl=2 scheduler.step_size=3",
        ),
        (Reach.RELAUNCH, "device=cpu data.workers=1 data.batch_size=2 name=x log.layers=no speed.tf32=on"),
        (Reach.RELAUNCH, "evaluation.max_batches=1 data.train.root=/b/other model.text=/b/words.txt"),
        (Reach.FIXED, "seed=1 precision=bf16 train.accumulate=2 data.val.split=train data.val.batch_size=2"),
        (
            Reach.FIXED,
            "model.text=/a/other.txt model.hub=two/gpt model.bias=null scheduler.mode=b vars.unused=2",
        ),
    ],
)
def test_each_difference_has_its_key_and_its_reach(load, expected, overrides):
    config = load(BASE)
    for override in overrides.split():
        (change,) = diff(config.flat, config.with_overrides([override]).flat)
        assert (change.key, reach(change)) == (override.partition("=")[0], expected)


def test_a_var_changes_through_the_keys_that_use_it(load):
    assert diff(load(BASE).flat, load(BASE, "vars.rate=0.2").flat) == [Change("optimizer.lr", 0.1, 0.2)]
    also_referenced = load(BASE, "model.rate={_ref_: vars.rate}")
    assert also_referenced.flat["vars.rate"] == 0.1


@pytest.mark.parametrize(
    ("key", "old", "new", "expected"),
    [
        ("model._target_", "/a/nets.py:Net", "/b/nets.py:Net", Reach.RELAUNCH),
        ("model._target_", "/a:src.nets.Net", "/b:src.nets.Net", Reach.RELAUNCH),
        ("model._target_", "/a/nets.py:Net", "/a/nets.py:Other", Reach.FIXED),
        ("model._target_", "/a/nets.py:Net", "/a/other.py:Net", Reach.FIXED),
        ("scheduler._target_", None, "StepLR", Reach.FIXED),
        ("data.train.files", ["/a/1", "/a/2"], ["/b/1", "/b/2"], Reach.RELAUNCH),
        ("model.token", "${env:T}#aa", "${env:T}#bb", Reach.RELAUNCH),
        ("data.train.x", "${env:T}#aa/set", "${env:T}#bb/set", Reach.RELAUNCH),
        ("model._target_", "${env:D}#aa/nets.py:Net", "${env:D}#bb/nets.py:Net", Reach.RELAUNCH),
        ("model._target_", "/code/${env:D}#aa.py:Net", "/code/${env:D}#bb.py:Net", Reach.FIXED),
        ("model.width", "${env:W}#aa", "${env:W}#bb", Reach.FIXED),
        ("model.tokenizer", "${env:W}#aa", "${env:W}#bb", Reach.FIXED),
    ],
)
def test_moves(key, old, new, expected):
    assert reach(Change(key, old, new)) == expected


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("[accuracy]", "[f1, accuracy]", [0]),
        ("[/a/m.py:score]", "[/b/m.py:score]", []),
        ("[{_target_: top_k, k: 5}]", "[{_target_: top_k, k: 1}, {_target_: top_k, k: 5}]", [0]),
        ("[f1]", "[f1, {_target_: f1, average: micro}]", [1]),
        ("[f1, {_target_: f1, average: micro}]", "[{_target_: f1, average: micro}]", [0]),
        ("${env:METRIC}", "${env:METRIC}", []),
    ],
)
def test_a_metric_is_new_if_its_name_has_meant_something_else(load, monkeypatch, old, new, expected):
    monkeypatch.setenv("METRIC", "accuracy")
    assert new_metrics(load(f"metrics: {old}").flat, load(f"metrics: {new}").flat) == expected


def test_live_settings_are_plain_values(load):
    values = parse_settings(
        ["optimizer.lr=1e-4", "stop.patience = null", "nan.diagnose=off", "loss.weights.kl=2"]
    )
    assert values == {
        "optimizer.lr": 1e-4,
        "stop.patience": None,
        "nan.diagnose": False,
        "loss.weights.kl": 2,
    }
    changed = load(BASE).with_values(values).flat
    assert {key: changed[key] for key in values} == values


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("optimizer.lr", "must be KEY=VALUE"),
        ("stop.patiense=1", "did you mean `stop.patience`"),
        ("model.width=1", "cannot change while"),
        ("monitor=val/loss", "cannot change while"),
        ("monitor.name=val/loss", "cannot change while"),
        ("scheduler._target_=1", "cannot change while"),
        ("optimizer.lr=.nan", "must be a finite number"),
        ("optimizer.lr=null", "must be a finite number"),
        ("optimizer.lr=${env:X}", "must be a finite number"),
        ("loss.weights.kl={_target_: f}", "must be a finite number"),
        ("stop.wait_for=${env:X}", "must be a callback's name"),
        ("optimizer.lr=-1", "^optimizer.lr: must be above 0"),
        ("train.epochs=0", "^train.epochs: must be at least 1"),
    ],
)
def test_bad_live_settings(load, pair, message):
    with pytest.raises(ConfigError, match=message):
        load(BASE).with_values(parse_settings([pair]))
