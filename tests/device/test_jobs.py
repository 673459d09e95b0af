"""Every example, and each built-in loss, metric and callback, gives what it gives on the CPU."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.callbacks.test_examples import CONFIGS, SHORTENED
from tests.callbacks.tools import ours, own
from tests.device.tools import here, steady_job
from tests.engine.scarce import scarce
from tests.engine.turns.gans import gan_job, wgan_job
from tests.engine.turns.gans import own as of_gans
from tests.support.parts import net
from tests.support.training import Trained, part, train, write_config
from tui_trainer import builtin, callbacks
from tui_trainer.run.events import Confusion, Sample

FEW_STEPS = "train={epochs: 2, steps_per_epoch: 4}"
EXAMPLES = SHORTENED | {
    "distill_teacher": [FEW_STEPS],
    "unstable": [FEW_STEPS],
    "dcgan": [FEW_STEPS, "data.batch_size=8", "model.width=4", "callbacks.samples.every_steps=4"],
    "fashion_mnist": [FEW_STEPS, "data.batch_size=8", "data.val=0.001", "data.test=null"],
    "finetune_lm": [
        FEW_STEPS,
        f"vars.text={CONFIGS.parent / 'README.md'}",
        "vars.corpus.block_size=8",
        "model.n_layer=1",
        "evaluation.max_batches=2",
        "checkpoint.every_epochs=9",
    ],
}
BRIEF = ["train.steps=8", "data.batch_size=2", "evaluation={every_steps: 4, max_batches: 1, batch_size: 2}"]
SAMPLES = "callbacks.samples={every_steps: 4, max_new_tokens: 2}"
EXAMPLES |= {
    "gpt": [*BRIEF, SAMPLES, "model.layers=1"],
    "t5": [*BRIEF, SAMPLES, "data.train.count=100", "model={num_layers: 1, num_decoder_layers: 1}"],
    "lora": [
        *(*BRIEF, SAMPLES, "vars.corpus.block_size=8", "precision=fp32"),
        "model.model={n_layer: 1, dtype: {_value_: torch.float32}}",
    ],
    "timm_finetune": [
        *BRIEF,
        "vars.size=32",
        *(f"data.{one}.source={{_target_: Digits}}" for one in ("train", "val")),
    ],
    "detection": BRIEF,
}
NEEDS = {
    "finetune_lm": ["transformers"],
    "t5": ["transformers"],
    "lora": ["transformers", "peft"],
    "timm_finetune": ["torchvision", "timm"],
    "detection": ["torchvision", "pycocotools"],
}


def test_no_example_is_left_out():
    assert EXAMPLES.keys() == {config.stem for config in CONFIGS.glob("*.yaml")}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example(device, name, monkeypatch):
    libraries = {library: pytest.importorskip(library) for library in NEEDS.get(name, ())}
    if "transformers" in libraries:
        models = libraries["transformers"].PreTrainedModel
        # Its choice of kernels refuses a kind of device that it has not heard of.
        monkeypatch.setattr(models, "set_use_kernels", lambda *_, **__: None, raising=False)
    job = (CONFIGS / f"{name}.yaml", "log.system=false", *EXAMPLES[name])
    if name == "curriculum" and device.name == "standin":
        job += ("deterministic=false",)  # it would flatten the scores, which rounds in another way
    with sdpa_kernel(SDPBackend.MATH):  # the one that all devices have
        device.resumes_exactly(device.as_on_the_cpu(*job, draws=True), *job, stops=[7])


def test_folds(device, command):
    config = write_config(steady_job(folds=2, data={"train": part("points"), "batch_size": 4}))
    for name in (device.name, "cpu"):
        command(config, f"device={name}", "--run-dir", name, "--headless")
    device.assert_alike(Trained(f"{device.name}/fold-2"), Trained("cpu/fold-2"))


CROSS_ENTROPY = ours("CrossEntropyLoss")
LOSSES = {
    "WeightedLoss": (
        {
            "terms": {"fit": CROSS_ENTROPY, "size": own("output_size", _partial_=True)},
            "weights": {"size": ours("Ramp", final=0.5, steps=8)},
        },
        part("net"),
    ),
    "AuxiliaryLoss": (
        {
            "loss": ours("CrossEntropyLoss", weight=ours("torch.tensor", _args_=[[1.0, 2.0, 3.0]])),
            "weight": 0.3,
        },
        own("Heads"),
    ),
    "SequenceLoss": ({"loss": CROSS_ENTROPY}, own("Reader")),
    "Distillation": ({"teacher": part("net", batch_norm=True), "temperature": 2}, part("net")),
}
METRICS = [name for name in builtin.SHORT_NAMES if name.islower()]
BY_ELEMENT = ["binary_accuracy", "mse", "mae", "psnr"]


def test_no_loss_is_left_out():
    places = builtin.SHORT_NAMES
    assert LOSSES.keys() == {
        name for name in places if "losses" in places[name] or "distillation" in places[name]
    }


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss(device, name):
    arguments, model = LOSSES[name]
    device.as_on_the_cpu(steady_job(loss=ours(name, **arguments), model=model))


@pytest.mark.parametrize("name", METRICS)
def test_a_metric(device, name):
    config = steady_job(metrics=[ours(name, k=2) if name == "top_k" else name])
    if name in BY_ELEMENT:
        config |= {"data": {"train": here("masks"), "val": here("masks"), "batch_size": 4}, "loss": "MSELoss"}
    run = device.as_on_the_cpu(config)
    counts, on_the_cpu = ([event.counts for event in one.events(Confusion)] for one in (run, Trained("cpu")))
    assert counts == on_the_cpu or device.name != "standin"


def test_torchmetrics(device):
    auroc = ours("torchmetrics.AUROC", task="multiclass", num_classes=3)
    run = device.as_on_the_cpu(steady_job(metrics=[auroc]), "deterministic=false")
    assert len(run.values("val/multiclass_auroc")) == 3


CALLBACKS = {
    "EMA": {"decay": 0.8, "final": True},
    "WeightNoise": {"std": 0.05},
    "GradientNoise": {"std": 0.05},
    "Probe": {"layer": "2", "outputs": 3, "retrain_on": {"_ref_": "data.train"}, "retrain_epochs": 2},
    "Curriculum": {"attribute": "level", "initial": 1, "final": 5, "every_steps": 2},
    "Periodic": {"function": own("Counter"), "every_steps": 2, "evaluation_batches": "all"},
    "Generate": {"prompts": "abc", "tokenizer": own("Letters"), "every_steps": 2, "max_new_tokens": 3},
    "NoiseSamples": {"generator": "picture", "shape": 4, "every_steps": 2},
    "Saved": {"words": ["a", "b"]},
    "Initialise": {"rules": [{"ndim": 2, "init": "orthogonal_"}]},
    "WarmStart": {"path": "start.pt"},
}


@pytest.mark.parametrize("name", callbacks.SHORT_NAMES)
def test_a_callback(device, name):
    torch.save(net(batch_norm=True).state_dict(), "start.pt")
    config = steady_job(callbacks={"it": ours(name, **CALLBACKS[name])})
    config["data"]["train"] = own("Levelled")
    models = {"Generate": own("Writer"), "NoiseSamples": own("Painter")}
    config |= {"model": models[name]} if name in models else {}
    draws = name in ("WeightNoise", "GradientNoise", "Initialise", "Probe")
    device.resumes_exactly(run := device.as_on_the_cpu(config, draws=draws), config)
    assert len(run.events(Sample)) == (9 if name == "Generate" else 0)


@pytest.mark.parametrize(
    "keys",
    [
        {"optimizer": "AdamW", "train": {"epochs": 2, "accumulate": 2, "clip_norm": 0.5, "clip_value": 0.1}},
        {"optimizer": ours("LBFGS", max_iter=2, lr=0.1)},
        {"precision": "fp64"},
        {"log": {"system": False, "tensorboard": {"histograms_every_steps": 3}}},
        {"groups": {"first": {"match": "0.*", "frozen_until_epoch": 2}}, "scheduler": "CosineAnnealingLR"},
        {"memory": {"split": 3}},
        {"memory": {"split": "auto"}, "step": scarce(fits=2, since=3)},
    ],
    ids=["AdamW", "LBFGS", "fp64", "histograms", "groups", "split", "out of memory"],
)
def test_a_setting(device, keys):
    if device.name == "mps" and keys.get("precision") == "fp64":
        pytest.skip("mps has no fp64")
    config = steady_job(**keys) | {"model": part("net")}
    device.resumes_exactly(device.as_on_the_cpu(config), config, stops=[4])


@pytest.mark.parametrize(
    "loss",
    [
        CROSS_ENTROPY,
        ours("CrossEntropyLoss", label_smoothing=0.1),
        ours("NLLLoss"),
        ours("WeightedLoss", terms={"fit": CROSS_ENTROPY}),
    ],
)
def test_a_class_for_each_pixel_is_deterministic(device, loss, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    data = {"train": here("pixels"), "val": here("pixels"), "batch_size": 4}
    model = ours("Conv2d", in_channels=2, out_channels=2, kernel_size=1)
    config = steady_job(data=data, model=model, loss=loss, metrics=["pixel_accuracy"])
    torch.testing.assert_close(
        device.train(config).weights(), train(config, fresh=True).weights(), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("name", ["Balanced", "WithReplacement"])
def test_a_sampler_over_data_on_the_device(device, name):
    data = {"train": part("points"), "batch_size": 4, "on_device": True, "sampler": ours(name)}
    device.as_on_the_cpu(steady_job(data=data))


@pytest.mark.parametrize("job", [gan_job, wgan_job])
def test_turns(device, job):
    config = job(train={"epochs": 3, "accumulate": 2, "clip_norm": 1})
    if job is gan_job:
        config["turns"]["g"]["step"] = of_gans("g_step", nan_in=[2])
    device.resumes_exactly(device.as_on_the_cpu(config, draws=True), config, stops=[4])


def test_a_cpu_tensor_in_a_step_fails_the_run(device):
    assert "cpu" in device.train(steady_job(step=here("with_a_cpu_tensor"), metrics=[]), code=1).ending.reason
