"""Each built-in callback gives on two ranks what it gives on one."""

import pytest
import torch

from tests.callbacks.tools import own
from tests.launch.distributed.support import assert_alike, part, plain_job
from tests.support import parts as common
from tests.support.training import assert_identical, train
from tui_trainer.callbacks import SHORT_NAMES
from tui_trainer.run.events import Sample

ARGUMENTS = {
    "EMA": {"decay": 0.8, "final": True},
    "WeightNoise": {"std": 0.05},
    "GradientNoise": {"std": 0.05},
    "Probe": {"layer": "2", "outputs": 3, "retrain_on": {"_ref_": "data.train"}, "retrain_epochs": 2},
    "Curriculum": {"attribute": "scale", "initial": 1, "final": 3, "every_steps": 2},
    "Periodic": {
        "function": part("norm_of_weights", _partial_=True),
        "every_steps": 2,
        "evaluation_batches": "all",
    },
    "Generate": {"prompts": "abc", "tokenizer": own("Letters"), "every_steps": 2, "max_new_tokens": 3},
    "NoiseSamples": {"generator": "picture", "shape": 4, "every_steps": 2},
    "Saved": {"words": ["a", "b"]},
    "Initialise": {"rules": [{"ndim": 2, "init": "orthogonal_"}]},
    "WarmStart": {},
}
MODELS = {"Generate": own("Writer"), "NoiseSamples": own("Painter")}


def job(name, batch_size, directory):
    arguments = ARGUMENTS[name] | ({"path": str(directory / "start.pt")} if name == "WarmStart" else {})
    model = {"model": MODELS[name]} if name in MODELS else {}
    return plain_job(batch_size, part("Growing"), callbacks={"it": {"_target_": name, **arguments}}, **model)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHORT_NAMES)
def test_it_matches_one_rank_and_resumes_exactly(two, tmp_path, name):
    torch.save(common.net().state_dict(), tmp_path / "start.pt")
    together = two.train(job(name, 7, tmp_path), run_dir="two")
    assert_alike(together, train(job(name, 14, tmp_path), run_dir="one"))
    two.train(job(name, 7, tmp_path), run_dir="broken", at={2: "quit"}, code=75)
    assert_identical(two.train(job(name, 7, tmp_path), run_dir="broken"), together)


@pytest.mark.slow
def test_sampling_text_changes_nothing_on_two_ranks(two, tmp_path):
    config = job("Generate", 7, tmp_path) | {"model": own("Writer", dropout=0.3, batch_norm=True)}
    run = two.train(config, run_dir="with")
    assert_identical(run, two.train(config | {"callbacks": {}}, run_dir="without"))
    assert [sample.step for sample in run.events(Sample)] == list(range(2, run.status.step + 1, 2))
