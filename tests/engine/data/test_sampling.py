import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from tests.callbacks import parts
from tests.callbacks.tools import assert_resumes_exactly, ours, own, plain_loop, refusal
from tests.engine.plain import assert_same_weights, plain_job, sgd
from tests.support.parts import points
from tests.support.training import small_job, train

INPUTS, LABELS = points().tensors


def drawn(also=None, **data):
    """The indexes of the samples trained on, batch by batch for each epoch; and those evaluated on."""
    epochs, evaluated = [[], [], []], set()

    class Spy:
        def after_batch(self, run, batch, result, context):
            indexes = torch.cdist(batch[0], INPUTS).argmin(1).tolist()
            if context.training:
                epochs[context.epoch - 1].append(indexes)
            else:
                evaluated.update(indexes)

    train(
        plain_job(data={"shuffle": True} | data, callbacks={"spy": Spy()} | ({"also": also} if also else {}))[
            0
        ]
    )
    return epochs, evaluated


class SimpleList:
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


class Unending:
    def __iter__(self):
        return itertools.cycle(range(22))


def flat(batches):
    return [index for batch in batches for index in batch]


def test_balanced_gives_each_class_an_equal_part_and_never_a_validation_sample():
    epochs, evaluated = drawn(sampler=ours("Balanced", samples=30), val=0.25)
    for batches in epochs:
        assert Counter(LABELS[flat(batches)].tolist()) == {0: 10, 1: 10, 2: 10}
        assert evaluated and evaluated.isdisjoint(flat(batches))
    assert epochs[0] != epochs[1]


def test_weighted_draws_in_proportion():
    epochs, _ = drawn(sampler=ours("Weighted", weights=[3, 1] + [0] * 20, samples=1000), batch_size=500)
    counts = Counter(flat(flat(epochs)))
    assert counts.keys() == {0, 1}
    assert counts[0] / 3000 == pytest.approx(0.75, abs=0.03)


def test_a_subset_is_the_same_each_epoch():
    epochs, _ = drawn(sampler=ours("SubsetSampler", indices=[1, 5, 8, 13, 21]))
    assert [sorted(flat(batches)) for batches in epochs] == [[1, 5, 8, 13, 21]] * 3


def test_a_set_of_billions_is_sampled_over_its_whole_length():
    def places(batch):
        return {"place": batch[0][:, 3].mean()}

    config, _ = plain_job(
        data={"train": parts.Endless(), "sampler": "WithReplacement", "batch_size": 200, "shuffle": True},
        callbacks={"places": ours("Periodic", function=places, every_steps=1)},
    )
    means = train(config, "train.steps=3").values("train/place")
    assert list(means.values()) == pytest.approx([0.5] * 3, abs=0.07)


def test_the_users_sampler_and_collate_function_equal_a_data_loader():
    config, model = plain_job(data={"sampler": own("Backwards"), "collate": own("doubled")})
    sampler, optimizer = parts.Backwards(), sgd(model)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        loader = DataLoader(points(), 4, sampler=sampler, collate_fn=parts.doubled)
        plain_loop(model, optimizer=optimizer, epochs=1, loader=loader)
    assert_same_weights(train(config), model)


class Striding:
    def __init__(self):
        self.stride, self.start = torch.tensor(1), 0

    def __iter__(self):
        self.start += 1
        return iter([(self.start + index * int(self.stride)) % 22 for index in range(22)])


@pytest.mark.parametrize(("hook", "workers"), [("epoch_start", 0), ("epoch_end", 1)])
@pytest.mark.parametrize("change", [0, 2])
def test_a_sampler_is_asked_again_only_if_a_callback_has_changed_it(hook, workers, change):
    sampler = Striding()
    callback = SimpleNamespace(**{hook: lambda run: sampler.stride.add_(change)})
    epochs, _ = drawn(train=list(points()), sampler=sampler, workers=workers, also=callback)
    strides = [(batches[0][1] - batches[0][0]) % 22 for batches in epochs]
    assert strides == [1 + change * (epoch + (hook == "epoch_start")) for epoch in range(3)]
    assert change or [batches[0][0] for batches in epochs] == [1, 2, 3]


def test_a_data_set_that_grows_at_an_epochs_start_is_whole_in_that_epoch():
    samples = []
    callback = SimpleNamespace(epoch_start=lambda run: samples.extend(list(points())[len(samples) :][:5]))
    samples.append(points()[0])
    epochs, _ = drawn(train=SimpleList(samples), also=callback)
    assert [sorted(flat(batches)) for batches in epochs] == [list(range(count)) for count in (6, 11, 16)]


def test_the_users_batch_sampler_forms_the_batches():
    epochs, _ = drawn(batch_sampler=own("Uneven"))
    for batches in epochs:
        assert (list(map(len, batches)), sorted(flat(batches))) == ([2, 3, 8, 4, 5], list(range(22)))
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize(
    "data",
    [
        {"sampler": ours("Balanced")},
        {"sampler": ours("Weighted", weights=list(range(22)))},
        {"sampler": ours("SubsetSampler", samples=18)},
        {"sampler": ours("WithReplacement", samples=24), "train": own("Endless")},
        {"sampler": ours("torch.utils.data.RandomSampler", data_source={"_ref_": "data.train"})},
        {"batch_sampler": own("Uneven"), "collate": own("doubled"), "workers": 1},
    ],
)
def test_each_resumes_exactly(data):
    config = small_job()
    config["data"] |= data
    assert_resumes_exactly(config, stops=[8])


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (
            {"sampler": ours("Weighted", weights=[1, 2])},
            "there are 2 weights, but the data set has 22 samples",
        ),
        ({"sampler": ours("Linear", in_features=1, out_features=1)}, "data.sampler must give indexes"),
        ({"batch_sampler": own("Backwards")}, "data.batch_sampler must give lists of indexes"),
        ({"batch_sampler": ours("Balanced")}, "data.batch_sampler must give lists of indexes"),
        ({"sampler": Unending()}, "seems endless"),
        ({"sampler": own("Uneven")}, "that is a data.batch_sampler"),
        ({"sampler": ours("builtins.iter", _args_=[[1, 2, 3]])}, "can be read only once"),
    ],
)
def test_an_unfit_sampler_is_refused(data, reason):
    config = small_job()
    config["data"] |= data
    assert reason in refusal(config)
