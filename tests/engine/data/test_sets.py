import collections

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset, default_collate

from tests.callbacks.tools import refusal
from tests.engine.plain import assert_same_weights, batches, plain_job, sgd
from tests.support.parts import points
from tests.support.training import assert_identical, small_job, train
from tui_trainer.run.events import EpochEnded

Pair = collections.namedtuple("Pair", "inputs label")


def seen_by_split(config, *overrides):
    """The numbers of the samples that a step function meets, by split and epoch."""
    seen = collections.defaultdict(list)

    def step(model, batch, context):
        seen[context.split, context.epoch] += batch[2].tolist()
        return cross_entropy(model(batch[0]), batch[1])

    train(config | {"step": step}, *overrides)
    return seen


def numbered(count):
    return TensorDataset(*points(count).tensors, torch.arange(count))


def test_nested_batches_reach_the_step_function_with_their_text():
    samples = [{"pair": Pair(x, y), "about": {"files": [f"{n}.png"]}} for n, (x, y) in enumerate(points())]
    config, model = plain_job(data={"train": samples}, precision="fp64", train={"epochs": 1})
    files = []

    def step(model, batch, context):
        files.extend(batch["about"]["files"][0])
        return context.loss(model(batch["pair"].inputs), batch["pair"].label)

    run = train(config | {"step": step})
    optimizer = sgd(model.double())
    for inputs, labels in batches():
        optimizer.zero_grad()
        cross_entropy(model(inputs.double()), labels).backward()
        optimizer.step()
    assert files == [f"{n}.png" for n in range(22)]
    assert_same_weights(run, model)


def test_the_context_says_where_the_run_is():
    config, _ = plain_job(
        data={"train": points(12), "val": points(5), "test": points(2)}, train={"epochs": 2, "accumulate": 2}
    )
    calls = []

    def step(model, batch, context):
        assert context.module is config["model"] and context.device == torch.device("cpu")
        assert model.training == context.training == torch.is_grad_enabled()
        assert (context.run_dir / "config.yaml").exists()
        calls.append((context.split, context.step, context.epoch, context.batch_index))
        return context.loss(model(batch[0]), batch[1])

    train(config | {"step": step})
    assert calls == [
        *[("train", 1, 1, 0), ("train", 1, 1, 1), ("train", 2, 1, 2), ("val", 2, 1, 0), ("val", 2, 1, 1)],
        *[("train", 3, 2, 0), ("train", 3, 2, 1), ("train", 4, 2, 2), ("val", 4, 2, 0), ("val", 4, 2, 1)],
        ("test", 4, 2, 0),
    ]


def test_means_are_weighted_by_the_count_that_a_step_function_returns():
    def step(model, batch, context):
        inputs, labels = batch
        loss = cross_entropy(model(inputs), labels)
        return {"loss": loss, "count": (labels + 1).sum(), "first": inputs[0, 0]}

    config, _ = plain_job(step=step, data={"val": points()}, train={"epochs": 1})
    counts = [(labels + 1).sum().item() for _, labels in batches()]
    firsts = [inputs[0, 0].item() for inputs, _ in batches()]
    expected = sum(count * first for count, first in zip(counts, firsts, strict=True)) / sum(counts)
    (row,) = train(config).events(EpochEnded)
    assert row.values["train/first"] == pytest.approx(expected) == row.values["val/first"]


def test_each_epoch_has_every_sample_once_in_a_new_order_that_the_seed_decides():
    config, _ = plain_job(data={"train": numbered(22), "shuffle": True})
    seen = seen_by_split(config)
    assert all(sorted(order) == list(range(22)) for order in seen.values())
    assert len(set(map(tuple, seen.values()))) == 3
    assert seen_by_split(config) == seen != seen_by_split(config, "seed=1")


def test_drop_last_and_shuffle_leave_evaluation_alone():
    config, _ = plain_job(
        data={"train": numbered(22), "val": numbered(7), "shuffle": True, "drop_last": True}
    )
    seen = seen_by_split(config)
    assert len(seen["train", 1]) == 20
    assert seen["val", 1] == seen["val", 3] == list(range(7))


def test_a_validation_share_is_never_trained_on():
    config, _ = plain_job(data={"train": numbered(40), "val": 0.25, "shuffle": True})
    seen = seen_by_split(config)
    assert len(seen["val", 1]) == 10
    for epoch in (1, 2, 3):
        assert sorted(seen["train", epoch] + seen["val", 1]) == list(range(40))


def test_a_subclass_keeps_its_own_getitem():
    class Reversed(TensorDataset):
        def __getitem__(self, index):
            return super().__getitem__(len(self) - 1 - index)

    config, _ = plain_job(data={"train": Reversed(*numbered(9).tensors)})
    assert seen_by_split(config)["train", 1] == list(range(8, -1, -1))


def test_a_data_set_may_yield_whole_batches():
    config, _ = plain_job(data={"train": list(batches()), "batch_size": None})
    assert_identical(train(config), train(plain_job()[0]))


@pytest.mark.parametrize("split", ["data.val=0.25", "folds={k: 4, only: 2}"])
def test_the_split_seed_alone_decides_the_split(split):
    def seen(seed, split_seed):
        config = small_job(data={"train": numbered(20), "split_seed": split_seed}, seed=seed, metrics=[])
        found = seen_by_split(config, split, "train.epochs=1", f"name=run-{seed}-{split_seed}")
        return found["val", 1], found["train", 1]

    held_out, order = seen(0, None)
    assert seen(0, 0) == (held_out, order)
    assert seen(1, 0)[0] == held_out and seen(1, None)[0] != held_out
    assert seen(2, 0)[1] != order


def test_the_training_collate_function_is_for_training_alone():
    def shifted(samples, by):
        inputs, labels, numbers = default_collate(samples)
        return inputs, labels, numbers + by

    collates = {
        "collate": {"_target_": shifted, "by": 100},
        "train_collate": {"_target_": shifted, "by": 200},
    }
    config, _ = plain_job(data={"train": numbered(4), "val": numbered(3), "test": numbered(2)} | collates)
    seen = seen_by_split(config, "train.epochs=1")
    assert seen == {("train", 1): [200, 201, 202, 203], ("val", 1): [100, 101, 102], ("test", 1): [100, 101]}
    config["data"]["train"] = batches(numbered(4))
    assert "data.train_collate: a DataLoader keeps its own" in refusal(config)
