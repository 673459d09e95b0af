"""The device never waits for the trainer: what the stand-in records between two steps."""

import itertools

import pytest
import torch

from tests.callbacks.tools import ours
from tests.device.tools import here, steady_job
from tests.support.parts import Augmented, net, points
from tests.support.training import part

METRICS = ["accuracy", "f1", "perplexity", "loss_stats", "confusion_matrix"]


def record(standin, device, *, train=None, data=None, **keys):
    """The log of one epoch of ten steps, cut at each first batch of a step and of an evaluation."""

    class Marking(torch.nn.Identity):
        def forward(self, inputs):
            standin.LOG.append("train" if self.training else "evaluate")
            return inputs

    model = torch.nn.Sequential(Marking(), *keys.pop("model", net(0.2, batch_norm=True)))
    data = {"train": points(40), "batch_size": 4} | (data or {})
    config = steady_job(
        data=data, model=model, metrics=METRICS, optimizer="AdamW", train={"epochs": 1} | (train or {})
    )
    standin.LOG.clear()
    device.train(config | keys, "deterministic=false", fresh=True)
    return " ".join(standin.LOG)


def steps_of(log):
    """From one forward pass to the next. The first step also reads the layers, and the last saves."""
    return [step.strip() for step in log.split("train")[2:-1]]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {
            "train": {"clip_norm": 1.0, "clip_value": 1.0, "warmup_steps": 5},
            "scheduler": ours("OneCycleLR", max_lr=0.01),
        },
        {
            "callbacks": {
                "ema": ours("EMA", decay=[0.9, 0.99]),
                "noise": ours("WeightNoise", std=0.01),
                "more": ours("GradientNoise", std=0.01),
            }
        },
        {"loss": ours("WeightedLoss", terms={"fit": ours("CrossEntropyLoss")})},
        {"loss": ours("Distillation", teacher=part("net", batch_norm=True))},
    ],
    ids=["plain", "clipped", "callbacks", "weighted", "distilled"],
)
def test_a_step_uploads_the_next_batch_and_then_reads_once(standin, device, keys):
    assert steps_of(record(standin, device, **keys)) == ["async upload async upload read"] * 8


def test_data_on_the_device_uploads_its_indexes_alone(standin, device):
    assert steps_of(record(standin, device, data={"on_device": True})) == ["async upload read"] * 8


def test_accumulation_reads_once_a_step(standin, device):
    steps = steps_of(record(standin, device, train={"accumulate": 2}, log={"layers": False}))
    assert [step.count("read") for step in steps] == [1, 0] * 4
    assert all(step.count("upload") == step.count("async upload") for step in steps)


@pytest.mark.parametrize("as_stream", [False, True])
def test_the_next_batch_is_fetched_before_the_read_without_workers(standin, device, as_stream):
    class Noted(Augmented):
        def __getitem__(self, index):
            standin.LOG.append("fetch")
            return super().__getitem__(index)

    dataset = torch.utils.data.DataLoader(Noted(40), batch_size=4) if as_stream else Noted(40)
    steps = steps_of(record(standin, device, data={"train": dataset}))
    assert steps == ["fetch " * 4 + "async upload async upload read"] * 8


@pytest.mark.parametrize(("ahead", "lag"), [(None, 0), (False, 0), (True, 1)])
def test_a_stream_beside_a_callback_is_fetched_ahead_if_asked_and_not_past_the_end(
    standin, device, ahead, lag
):
    fetched, seen = [], []

    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                fetched.append(None)
                yield points(4).tensors

    class Counting:
        def step_end(self, run, applied):
            seen.append(len(fetched))

    keys = {"callbacks": {"count": Counting()}, "speed": {"fetch_ahead": ahead}}
    record(standin, device, data={"train": Endless(), "batch_size": None}, train={"steps": 3}, **keys)
    assert seen == [1 + lag, 2 + lag, 3]


def test_fetching_ahead_can_be_switched_off(standin, device):
    assert (
        steps_of(record(standin, device, speed={"fetch_ahead": False}))
        == ["read async upload async upload"] * 8
    )


def test_an_extra_read_shows(standin, device):
    assert {
        step.count("read") for step in steps_of(record(standin, device, step=here("with_a_read"), metrics=[]))
    } == {2}


@pytest.mark.parametrize("depth", [1, 20])
def test_layer_statistics_take_one_read_for_all_layers(standin, device, depth):
    layers = [torch.nn.Linear(*sizes) for sizes in itertools.pairwise([4, *[5] * depth, 3])]
    assert record(standin, device, model=layers).split("train")[1].count("read") == 2


@pytest.mark.parametrize("samples", [8, 800])
def test_an_evaluation_reads_once_for_all_its_sets_and_models(standin, device, samples):
    class Marking:
        def step_end(self, run, applied):
            standin.LOG.append("step")
            run.log("score", 1.0)

    val = {"one": points(samples), "other": points(samples, seed=1)}
    callbacks = {"ema": ours("EMA", decay=0.9), "marking": Marking()}
    log = record(
        standin,
        device,
        data={"val": val},
        callbacks=callbacks,
        evaluation={"every_steps": 3},
        train={"steps": 8},
        monitor={"name": "score", "mode": "max"},  # a new best would be saved
    )
    evaluation = log.split("step")[6].split("train")[0]
    assert evaluation.count("evaluate") == 4 * samples / 4
    assert evaluation.count("read") == 1


def test_a_large_batch_is_copied_beside_the_computing(standin, device):
    seen = []

    def step(model, batch, context):
        seen.append(getattr(batch[0], "used_on", None))
        return context.loss(model(batch[0][:, :4]), batch[1])

    wide = torch.utils.data.TensorDataset(torch.zeros(8, 1 << 16), torch.zeros(8, dtype=torch.int64))
    record(standin, device, data={"train": wide}, step=step, metrics=[])
    computing = torch.standin.current_stream()
    assert seen == [computing] * 2
    assert computing.waited_for and computing not in computing.waited_for


@pytest.mark.parametrize(("widths", "searches"), [([4] * 20, True), (range(4, 24), False)])
def test_cudnn_stops_searching_when_the_shapes_vary(standin, device, widths, searches):
    seen = []

    def step(model, batch, context):
        seen.append(torch.backends.cudnn.benchmark)
        return context.loss(model(batch[0][:, :4]), batch[1])

    batches = [(torch.randn(2, width), torch.arange(2)) for width in widths]
    record(standin, device, data={"train": batches, "batch_size": None}, step=step, metrics=[])
    assert (seen[0], seen[-1]) == (True, searches)


def test_buffers_are_copied_by_type(standin, device, monkeypatch):
    types, copy = [], torch._foreach_copy_

    def noting(targets, sources):
        types.append({tensor.dtype for tensor in sources})
        copy(targets, sources)

    monkeypatch.setattr(torch, "_foreach_copy_", noting)
    record(standin, device)
    assert {frozenset(one) for one in types} == {frozenset([torch.float32]), frozenset([torch.int64])}


def test_a_device_without_streams_still_trains(standin, device, monkeypatch):
    monkeypatch.delattr(torch.standin, "Stream")
    assert steps_of(record(standin, device)) == ["upload upload read"] * 8
    device.as_on_the_cpu(steady_job(), "data.workers=1")
