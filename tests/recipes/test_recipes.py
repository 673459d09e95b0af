"""The five recipes in configs/, shortened, on the real libraries. `make test-recipes` runs these."""

import math
import os
import signal
from pathlib import Path

import pytest
import torch

import tui_trainer
from tests.recipes import by_hand
from tests.support.training import Trained, assert_identical
from tui_trainer.run import events

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2]
SHORT = [
    f"train.steps={by_hand.STEPS}",
    "evaluation={every_steps: 10, max_batches: 1, batch_size: 4, at_start: false}",
    "checkpoint={every_steps: 10, keep: 1}",
    "final_weights=last",
    "device=cpu",
    f"callbacks.kill={Path(__file__).with_name('killing.py')}:KillOnce",
]
SAMPLES = "callbacks.samples={every_steps: 10, max_new_tokens: 3}"
RECIPES = {
    "gpt": ["data.batch_size=4", "train.warmup_steps=5", SAMPLES],
    # Few tokens, as most CPUs are very slow in bf16.
    "lora": ["data.batch_size=1", "vars.corpus.block_size=4", "train.warmup_steps=5", SAMPLES],
    "t5": ["data.batch_size=2", "data.train.count=200", SAMPLES],
    "timm_finetune": [
        *("data.batch_size=8", "vars.size=32", "scheduler.warmup_t=5"),
        *("data.train.source={_target_: Digits}", "data.val.source={_target_: Digits, split: test}"),
    ],
    "detection": ["data.batch_size=4", "data.val.count=8", "train.warmup_steps=5"],
}


def launch(cli, *words):
    process = cli.start(*words, env=os.environ | {"PYTHONPATH": str(ROOT)})
    output = "".join(process.communicate())
    return process.returncode, output


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_equals_its_script_survives_a_kill_and_predicts(name, cli, monkeypatch):
    command = [ROOT / f"configs/{name}.yaml", *SHORT, *RECIPES[name], "--run-dir"]
    code, output = launch(cli, *command, "whole")
    assert code == 0, output
    run = Trained("whole")

    monkeypatch.syspath_prepend(ROOT / "configs")
    script = getattr(by_hand, name)()
    assert_equals_script(run, script)
    assert_scored_and_sampled(run, name)

    Path("kill").touch()
    assert launch(cli, *command, "killed")[0] == -signal.SIGKILL
    code, output = launch(cli, *command, "killed")
    assert code == 0 and "continuing from step 10" in output, output
    assert_identical(run, Trained("killed"))
    assert samples(Trained("killed")) == samples(run)

    code, output = launch(cli, "predict", "whole", "outputs.pt", "evaluation.max_batches=1")
    assert code == 0, output
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=name == "lora"):
        expected = first_outputs(name, tui_trainer.load("whole"), script)
    torch.testing.assert_close(
        torch.load("outputs.pt", weights_only=True)["output"], expected, rtol=0, atol=0
    )


def assert_equals_script(run, script):
    losses, rates = zip(*script.run(), strict=True)
    assert list(run.values("train/loss").values()) == pytest.approx(losses, rel=1e-6)
    for group, expected in enumerate(zip(*rates, strict=True)):
        logged = run.values(f"lr/{group}") if len(set(rates[-1])) > 1 else run.values("lr")
        assert list(logged.values()) == pytest.approx(expected, rel=1e-6, abs=0)
    weights = tui_trainer.load(run.path).state_dict()  # LoRA's `model.pt` holds the adapter alone
    torch.testing.assert_close(weights, script.model.state_dict(), rtol=0, atol=1e-6)


def assert_scored_and_sampled(run, name):
    scores = run.values(run.events(events.Plan)[-1].monitor)
    assert list(scores) == [10, 20] and all(map(math.isfinite, scores.values()))
    assert {step for step, *_ in samples(run)} == ({10, 20} if SAMPLES in RECIPES[name] else set())


def samples(run):
    return [(sample.step, sample.name, sample.text) for sample in run.events(events.Sample)]


def first_outputs(name, model, script):
    """Of the validation set's first four samples."""
    batch = script.collate([script.val[index] for index in range(4)])
    if name in ("lora", "t5"):
        return model(**batch).logits
    return model(batch[0])[0] if name == "gpt" else model(batch[0])
