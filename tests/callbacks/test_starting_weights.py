import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from tests.callbacks.tools import assert_equal, assert_resumes_exactly, ours, plain_loop, refusal
from tests.engine.plain import assert_same_weights, plain_job
from tests.support.parts import net
from tests.support.training import assert_identical, part, small_job, train


def first_weights(config, **callbacks):
    return train(config | {"callbacks": callbacks}, "train.steps=1", fresh=True).checkpoint(0)["model"]


def test_each_parameter_gets_the_first_rule_that_fits():
    rules = [
        {"match": "0.weight", "init": "orthogonal_", "gain": 2},
        {"types": "Linear", "ndim": 2, "init": "uniform", "a": 5, "b": 6},
        {"types": "BatchNorm1d", "init": ours("torch.nn.init.constant_", _partial_=True, val=0.5)},
    ]
    weights, untouched = (
        first_weights(small_job(), init=ours("Initialise", rules=rules)),
        first_weights(small_job()),
    )
    torch.testing.assert_close(weights["0.weight"].T @ weights["0.weight"], 4 * torch.eye(4))
    assert 5 <= weights["4.weight"].min() < weights["4.weight"].max() <= 6
    assert weights["1.weight"].tolist() == weights["1.bias"].tolist() == [0.5] * 8
    assert_equal(weights["0.bias"], untouched["0.bias"])


def test_rules_hold_for_a_fresh_run_only():
    rules = [{"ndim": 2, "init": "kaiming_normal_"}]
    assert_resumes_exactly(small_job(callbacks={"init": ours("Initialise", rules=rules)}), stops=[4])


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ({"init": "glorot"}, "init must be one of constant_"),
        ({"init": "normal_", "sigma": 1}, "unexpected keyword argument 'sigma'"),
        ({"types": "Linear", "init": "xavier_uniform_"}, "rules.0 fails on 0.bias, of shape [8]"),
        (
            {"types": "Conv2d", "init": "zeros_"},
            "no parameter is left for rules.0. There is 0.weight (Linear)",
        ),
        ("zeros_", "rules.0 must be a mapping"),
    ],
)
def test_a_senseless_rule_is_refused(rule, reason):
    assert reason in refusal(small_job(callbacks={"init": ours("Initialise", rules=[rule])}))


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


WRITERS = {
    "bare.pt": torch.save,
    "file.safetensors": safetensors.torch.save_file,
    "old.pth": lambda weights, file: torch.save(weights, file, _use_new_zipfile_serialization=False),
    "ddp.ckpt": lambda weights, file: torch.save(
        {"state_dict": prefixed("module._orig_mod.", weights)}, file
    ),
}


@pytest.mark.parametrize("file", WRITERS)
def test_a_warm_start_trains_on_from_the_files_weights(file):
    earlier = net()
    WRITERS[file](earlier.state_dict(), file)
    run = train(plain_job(callbacks={"warm": ours("WarmStart", path=file)})[0])
    assert_same_weights(run, plain_loop(earlier))
    assert "4 loaded" in run.log


def test_it_reads_a_run_its_checkpoints_and_its_averages():
    earlier = train(small_job(callbacks={"ema": ours("EMA", decay=0.5)}), run_dir="earlier")
    for arguments, expected in [
        ({"path": "earlier"}, earlier.weights()),
        ({"path": "earlier/checkpoints/step-00000012.pt"}, earlier.checkpoint(12)["model"]),
        ({"path": "earlier", "weights": "ema"}, earlier.checkpoint()["models"]["ema"]),
        ({"path": "earlier", "weights": 12}, earlier.checkpoint(12)["model"]),
        ({"path": "earlier", "weights": "best"}, torch.load(earlier.folder.best)["model"]),
    ]:
        assert_equal(first_weights(small_job(), warm=ours("WarmStart", **arguments)), expected)
    wrong = {"warm": ours("WarmStart", path="earlier", weights="swa")}
    assert "a step, averaged, ema; not swa" in refusal(small_job(callbacks=wrong))


def test_it_reads_the_newest_run_of_a_name_also_without_its_checkpoints():
    earlier = train(small_job(name="earlier"))
    shutil.rmtree(earlier.folder.checkpoints)
    assert_equal(first_weights(small_job(), warm=ours("WarmStart", path="runs/earlier")), earlier.weights())


def test_it_reads_the_named_entry_of_another_programs_file():
    other, best = net().state_dict(), net().state_dict()
    torch.save({"model": other, "best": best}, "w.pt")
    assert_equal(first_weights(plain_job()[0], warm=ours("WarmStart", path="w.pt", weights="best")), best)


def test_what_fits_is_loaded_and_the_rest_reported():
    saved = {
        "0.weight": torch.ones(8, 4),
        "0.bias": torch.ones(8),
        "4.weight": torch.ones(5, 8),
        "old": torch.ones(1),
    }
    torch.save(prefixed("body.", saved), "w.pt")
    warm = ours("WarmStart", path="w.pt", strip_prefix="body.")
    config, model = plain_job(callbacks={"warm": warm})
    flaws = [
        "1 mismatched: 4.weight ([5, 8] in the file, [3, 8] in the model)",
        "1 missing: 4.bias",
        "1 unknown: old",
    ]
    assert "; ".join(flaws) in refusal(config)

    run = train(config, "callbacks.warm.strict=false", "checkpoint.keep=null")
    assert_equal(
        run.checkpoint(0)["model"], model.state_dict() | {key: saved[key] for key in ("0.weight", "0.bias")}
    )
    assert all(line in run.log for line in [*flaws, "2 loaded: 0.weight, 0.bias"])
    assert "strip_prefix or add_prefix" in refusal(
        config, "callbacks.warm.strict=false", "callbacks.warm.add_prefix=x."
    )


def test_tied_weights_need_only_one_of_their_names():
    def tied():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        return model

    earlier = tied()
    safetensors.torch.save_model(earlier, "tied.safetensors")
    weights = first_weights(plain_job(model=tied())[0], warm=ours("WarmStart", path="tied.safetensors"))
    assert_equal(weights, earlier.state_dict())


def test_a_resume_needs_the_file_no_more():
    torch.save(net().state_dict(), "w.pt")
    config = small_job(model=part("net"), callbacks={"warm": ours("WarmStart", path="w.pt")})
    whole = train(config, run_dir="whole")
    train(config, run_dir="broken", at={4: "quit"}, code=75)
    Path("w.pt").unlink()
    assert_identical(whole, train(config, run_dir="broken"))


@pytest.mark.parametrize(
    ("file", "write", "reason"),
    [
        ("w.pt", lambda file: None, "w.pt does not exist"),
        ("w", Path.mkdir, "w is not a run folder"),
        ("w.pt", Path.touch, "is damaged"),
        ("w.pt", lambda file: file.write_text("version https://git-lfs"), "is damaged"),
        ("w.safetensors", lambda file: file.write_text("hello, world"), "is damaged"),
        ("w.pt", lambda file: torch.save(net(), file), "cannot be loaded safely"),
        ("w.pt", lambda file: torch.save([1], file), "holds a list"),
        ("w.pt", lambda file: torch.save({"net": net().state_dict()}, file), "one of its entries: net"),
    ],
)
def test_an_unfit_file_is_refused(file, write, reason):
    write(Path(file))
    assert reason in refusal(small_job(callbacks={"warm": ours("WarmStart", path=file)}))
