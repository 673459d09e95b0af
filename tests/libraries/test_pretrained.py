"""What `export --pretrained` writes, the real transformers and peft load."""

from pathlib import Path

import pytest
import torch

from tests.launch.distributed.conftest import two  # noqa: F401
from tests.launch.distributed.support import assert_alike
from tests.libraries.test_hugging_face import pytestmark, sentences, tiny  # noqa: F401
from tests.support.training import small_job, train
from tui_trainer import load
from tui_trainer.cli.main import run_command

INPUTS = torch.arange(1, 13).reshape(2, 6)
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def here(name, **arguments):
    return {"_target_": f"{__file__}:{name}", **arguments}


def job(model, batch_size=4, **keys):
    data = {"train": here("sentences"), "val": here("sentences"), "batch_size": batch_size}
    optimizer = {"_target_": "SGD", "lr": 0.3}
    return small_job(model=model, data=data, loss=None, metrics=[], optimizer=optimizer, **keys)


def on_meta():
    with torch.device("meta"):
        return tiny("LlamaForCausalLM", intermediate_size=8, tie_word_embeddings=True)


def with_lora(base, also=None):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True, r=2)
    model = peft.get_peft_model(model, adapter)
    if also:
        model.get_submodule(also).requires_grad_(True)
    return model


@pytest.fixture
def base(tmp_path):
    pytest.importorskip("peft")
    tiny("GPT2LMHeadModel", **NO_DROPOUT).save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def outputs(model):
    return model.eval()(input_ids=INPUTS).logits


@pytest.mark.parametrize("model", [here("tiny", kind="GPT2LMHeadModel", **NO_DROPOUT), here("on_meta")])
def test_transformers_loads_a_whole_model_that_was_trained_in_shards(two, model):  # noqa: F811
    import transformers

    run = two.train(job(model, 2), "distributed.shard=true", run_dir="run")
    assert_alike(run, train(job(model), run_dir="alone"))
    assert run_command(["export", "run", "out/model", "--pretrained"]) == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained("out/model")
    torch.testing.assert_close(exported.state_dict(), run.weights(), rtol=0, atol=0)
    assert torch.equal(outputs(exported), outputs(load("run")))


def test_peft_loads_an_adapter_from_checkpoints_that_hold_nothing_else(two, base, capsys):  # noqa: F811
    import peft
    import transformers

    whole = train(job(here("with_lora", base=base)), run_dir="whole")
    config = job(here("with_lora", base=base), 2, checkpoint={"trainable_only": True})
    two.train(config, "distributed.shard=true", run_dir="run", at={2: "quit"}, code=75)
    run = train(config, "data.batch_size=4", run_dir="run")
    assert run.weights().keys() == {name for name in whole.weights() if "lora_" in name}

    assert run_command(["export", "run", "adapter", "--pretrained"]) == 0
    assert "warning: the run" not in capsys.readouterr().err
    exported = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base), "adapter"
    )
    assert torch.equal(outputs(exported), outputs(load("run")))
    torch.testing.assert_close(outputs(exported), outputs(load("whole")), rtol=0, atol=1e-5)
    assert not torch.allclose(outputs(exported), outputs(with_lora(base)), rtol=0, atol=1e-5)

    before = sorted(Path(base).iterdir())
    assert run_command(["export", "run", base, "--pretrained"]) == 2
    assert "holds another model's model.safetensors" in capsys.readouterr().err
    assert sorted(Path(base).iterdir()) == before


def test_training_that_an_adapter_cannot_hold_is_warned_of(base, capsys):
    train(job(here("with_lora", base=base, also="transformer.ln_f")), run_dir="run")
    assert run_command(["export", "run", "adapter", "--pretrained"]) == 0
    assert "also changed base_model.model.transformer.ln_f.weight" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("out", "a Sequential, has no save_pretrained"),
        ("run", "a run's own files"),
        ("run/model.pt", "is a file"),
    ],
)
def test_what_cannot_be_exported_is_refused(place, words, capsys):
    train(small_job(), run_dir="run")
    assert run_command(["export", "run", place, "--pretrained"]) == 2
    assert words in capsys.readouterr().err
    assert not Path("out").exists()
