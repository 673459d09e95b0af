"""What a batch counts as, in each form that it may have."""

import dataclasses
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, default_collate

from tests.engine.plain import assert_same_weights, plain_job, sgd
from tests.support.training import train
from tui_trainer.engine.data.feed import Size, size_of

Pair = namedtuple("Pair", "inputs label")


@dataclasses.dataclass
class Fields:
    pictures: list


class Opaque:
    def __init__(self, samples):
        self.samples = samples


def sequences(count):
    return [(torch.full((5 + index, 4), index / 10), torch.tensor(index % 3)) for index in range(count)]


def inputs(samples):
    return [sample[0] for sample in samples]


def labels(samples):
    return torch.stack([sample[1] for sample in samples])


def as_tuples(samples):
    return tuple(zip(*samples, strict=True))


def sequence_first(samples):
    return pad_sequence(inputs(samples)), labels(samples)


ONE_FOR_EACH_SAMPLE = {
    "tuples": as_tuples,
    "a list and labels": lambda samples: (inputs(samples), labels(samples)),
    "a bare list": inputs,
    "the samples as they are": list,
    "a list in a dict": lambda samples: {"pictures": inputs(samples), "labels": labels(samples)},
    "a list in a dataclass": lambda samples: Fields(inputs(samples)),
    "sequence-first": sequence_first,
    "sequence-first alone": lambda samples: {"tokens": pad_sequence(inputs(samples))},
    "batch-first": lambda samples: Pair(pad_sequence(inputs(samples), batch_first=True), labels(samples)),
    "packed": lambda samples: {"tokens": pack_sequence(inputs(samples), enforce_sorted=False)},
    "a class of its own": Opaque,
    "text": lambda samples: ["word"] * len(samples),
}


@pytest.mark.parametrize("count", range(1, 8))
@pytest.mark.parametrize("collate", ONE_FOR_EACH_SAMPLE.values(), ids=ONE_FOR_EACH_SAMPLE)
def test_samples_count_as_that_many_in_any_form(collate, count):
    assert size_of(collate(sequences(count)), sequences(count)) == Size(count)


@pytest.mark.parametrize("count", range(1, 8))
def test_a_collate_function_that_makes_more_or_fewer_rows_keeps_their_number(count):
    crops = [(torch.ones(2, 3, 4), torch.ones(2, 3, 4))] * count
    assert size_of([torch.cat(part) for part in as_tuples(crops)], crops) == Size(2 * count)
    pictures = [(torch.ones(3, 4), torch.tensor(0))] * count
    assert size_of(default_collate(pictures * 2), pictures) == Size(2 * count)
    assert size_of(default_collate(pictures), [None, *pictures]) == Size(count)


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ((torch.ones(6, 4), torch.ones(6)), Size(6)),
        (((torch.ones(6, 4), torch.ones(6, 4)), torch.ones(6)), Size(6)),
        (as_tuples(sequences(3)), Size(3)),
        (sequence_first(sequences(3)), Size(3)),
        ((torch.ones(6, 4), torch.ones(5)), Size(6, is_clear=False)),
        (inputs(sequences(3)), Size(5, is_clear=False)),
        (([torch.ones(3, 4)] * 2, [torch.ones(3, 4)] * 2), Size(3, is_clear=False)),
        (Opaque([]), Size(1, is_clear=False)),
    ],
)
def test_a_batch_that_the_data_set_formed_goes_by_its_shapes(batch, size):
    assert size_of(batch) == size


def step_on_each(model, batch, context):
    scores = torch.stack([model(sequence[0]) for sequence in batch[0]])
    return nn.functional.cross_entropy(scores, torch.stack(batch[1]))


def step_on_the_first_moment(model, batch, context):
    return nn.functional.cross_entropy(model(batch[0][0]), batch[1])


class Stream:
    def __iter__(self):
        return iter(sequences(7))


@pytest.mark.parametrize("source", ["indexes", "workers", "stream", "loader"])
@pytest.mark.parametrize(
    ("collate", "step"), [(as_tuples, step_on_each), (sequence_first, step_on_the_first_moment)]
)
def test_means_and_accumulated_gradients_are_those_of_one_large_batch(collate, step, source):
    samples = sequences(7)
    dataset = {"stream": Stream(), "loader": DataLoader(samples, 4, collate_fn=collate)}.get(source, samples)
    data = {"train": dataset, "val": dataset, "collate": collate, "workers": int(source == "workers")}
    config, model = plain_job(data=data, step=step, train={"epochs": 1, "accumulate": 2})
    run = train(config)
    step(model, collate(samples), None).backward()
    sgd(model).step()
    assert_same_weights(run, model, 1e-6)
    assert run.values("val/loss")[1] == pytest.approx(step(model, collate(samples), None).item())
    assert "unclear" not in run.log


@pytest.mark.parametrize("gives_count", [False, True])
def test_an_unclear_size_is_told_once_unless_the_step_gives_a_count(gives_count):
    def step(model, batch, context):
        return {"loss": model(batch[0]).mean()} | ({"count": len(batch[1])} if gives_count else {})

    def in_one_row(samples):
        return torch.cat(inputs(samples)), labels(samples)

    data = {"train": sequences(7), "val": sequences(7), "collate": in_one_row}
    log = train(plain_job(data=data, step=step)[0]).log
    assert log.count("return `count`") == (0 if gives_count else 1)
