import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from tui_trainer.builtin.samplers import Balanced, SubsetSampler, Weighted, WithReplacement

LABELS = [0] * 20 + [5] * 8 + [2] * 2
DATA = TensorDataset(torch.arange(30), torch.tensor(LABELS))
PART = Subset(Subset(DATA, range(29, -1, -1)), torch.tensor([0, 2, 3, 4, *range(12, 20)]))


def drawn(sampler, dataset, seed=0):
    """A pass, as positions in DATA."""
    order = sampler.order(dataset, seed)
    assert len(order) == sampler.length(dataset)
    return [int(dataset[index][0]) for index in order[:].tolist()]


@pytest.mark.parametrize("dataset", [DATA, PART])
@pytest.mark.parametrize(
    "make",
    [
        Balanced,
        WithReplacement,
        lambda: Weighted(range(30)),
        lambda: Weighted(range(30), replacement=False),
        lambda: SubsetSampler(share=0.75),
        lambda: SubsetSampler(range(20)),
    ],
)
def test_an_order_follows_from_the_seed_alone(make, dataset):
    def global_states():
        return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()

    before, used = global_states(), make()
    assert drawn(used, dataset, 2**63 + 1) != drawn(used, dataset, 1) == drawn(make(), dataset, 1)
    assert global_states() == before


def test_classes_get_equal_parts_and_members_equal_turns():
    turns = Counter(drawn(Balanced(), DATA))
    assert sorted(turns[index] for index in range(20)) == [0] * 10 + [1] * 10
    assert sorted(turns[index] for index in range(20, 28)) == [1] * 6 + [2] * 2
    assert turns[28] == turns[29] == 5
    passes = [Counter(LABELS[i] for i in drawn(Balanced(samples=4), DATA, seed)) for seed in range(30)]
    assert {counts.most_common(1)[0] for counts in passes} == {(0, 2), (5, 2), (2, 2)}


class Listed(list):
    targets = LABELS


class Relabelled(TensorDataset):
    def __getitem__(self, index):
        return index, LABELS[index]


@pytest.mark.parametrize(
    ("sampler", "whole"),
    [
        (Balanced(), DATA),
        (Balanced(), TensorDataset(torch.arange(30), torch.tensor(LABELS).float()[:, None])),
        (Balanced(), Listed((index,) for index in range(30))),
        (Balanced(), Relabelled(torch.arange(30), torch.zeros(30))),
        (Balanced(LABELS), [(index,) for index in range(30)]),
        (Balanced(key="kind"), [{0: index, "kind": f"k{label}"} for index, label in enumerate(LABELS)]),
    ],
)
def test_balance_holds_in_what_a_validation_share_leaves(sampler, whole):
    kept = [29, 27, 26, *range(9)]
    backwards = Subset(whole, range(29, -1, -1))
    positions = drawn(sampler, Subset(backwards, [29 - index for index in kept]))
    assert set(positions) <= set(kept)
    assert Counter(LABELS[index] for index in positions) == {0: 4, 5: 4, 2: 4}


def test_labels_are_read_once_and_again_when_the_set_shrinks():
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    sampler, dataset = Balanced(), Counting(enumerate(LABELS))
    sampler.order(dataset, 0)
    sampler.order(dataset, 1)
    assert dataset.reads == 30
    del dataset[28:]
    assert Counter(LABELS[index] for index in drawn(sampler, dataset)) == {0: 14, 5: 14}


def test_weights_stay_with_their_samples():
    weights = torch.zeros(30)
    weights[[29, 10, 0]] = torch.tensor([1.0, 3.0, 100.0])  # sample 0 is not in PART
    counts = Counter(drawn(Weighted(weights, samples=2000), PART))
    assert counts.keys() == {29, 10}
    assert counts[10] / 2000 == pytest.approx(0.75, abs=0.03)


def test_weights_may_describe_a_subset_of_the_users_own():
    own = Subset(DATA, [20, 21, 22])
    assert drawn(Weighted([1, 0, 1]), Subset(own, [1, 2])) == [22, 22]


def test_weighted_draws_without_replacement():
    sampler, dataset = Weighted([0, 1, 2, 5], replacement=False), Subset(DATA, range(4))
    orders = Counter(tuple(sampler.order(dataset, seed)) for seed in range(1500))
    assert all(sorted(order) == [1, 2, 3] for order in orders)
    assert orders[3, 2, 1] / 1500 == pytest.approx(5 / 8 * 2 / 3, abs=0.04)


def test_a_subset_keeps_its_members_and_never_takes_a_held_out_sample():
    assert drawn(SubsetSampler([10, 0, 29, 28, 12], shuffle=False), PART) == [10, 29, 12]
    first, second = (drawn(SubsetSampler(samples=10), DATA, seed) for seed in (0, 1))
    assert len(set(first)) == 10
    assert set(first) == set(second) != set(drawn(SubsetSampler(samples=10, seed=1), DATA))
    assert SubsetSampler(share=0.1).length(DATA) == 3


def test_draws_from_a_trillion_samples_take_no_memory():
    tracemalloc.start()
    try:
        order = WithReplacement().order(range(10**12), 3)
        last = order[10**12 - 1000 : 10**12 + 24]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1_000_000
    assert (len(order), len(set(last)), order[-1]) == (10**12, 1000, last[-1])
    assert 0 <= last.min() < 10**10 < 0.99e12 < last.max() < 10**12


def test_draws_slice_like_a_list_and_are_uniform_and_independent():
    order = WithReplacement(samples=5e4).order(range(5), 0)
    whole = order[:]
    for where in (slice(7, 20), slice(3, 50, 4), slice(-5, None), slice(9, 2, -2), slice(10**6, None)):
        assert order[where].tolist() == whole[where].tolist()
    following = WithReplacement(samples=5e4).order(range(5), 1)[:]
    for first, second in ((whole[1:], whole[:-1]), (whole, following), (whole[1:], following[:-1])):
        assert np.bincount(first * 5 + second) == pytest.approx([2000] * 25, rel=0.09)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: drawn(Weighted([1, 2]), PART), "2 weights, but the data set has 30"),
        (lambda: Weighted([1, -1]), "at least 0"),
        (lambda: Weighted(["a"]), "finite numbers"),
        (lambda: Weighted("weights.npy"), "flat list"),
        (lambda: drawn(Weighted([1] + [0] * 29), PART), "no sample has a weight"),
        (lambda: drawn(Weighted(range(30), samples=30, replacement=False), DATA), "only 29"),
        (lambda: drawn(Balanced(), [(0, 0.5)]), "fractions"),
        (lambda: drawn(Balanced(), [(0, torch.ones(3))]), "one class a sample"),
        (lambda: drawn(Balanced(), [{"x": 0}]), "set `key`"),
        (lambda: drawn(Balanced(), [torch.ones(3)]), "bare tensors"),
        (lambda: SubsetSampler([1], share=0.5), "exactly one"),
        (lambda: SubsetSampler([True, False]), "whole numbers"),
        (lambda: SubsetSampler(share=2), "at most 1"),
        (lambda: drawn(SubsetSampler([30]), DATA), "up to 30"),
        (lambda: drawn(SubsetSampler([0]), PART), "none of the indices"),
        (lambda: drawn(SubsetSampler(samples=31), DATA), "only 30"),
        (lambda: WithReplacement(0), "at least 1"),
    ],
)
def test_settings_that_make_no_sense_are_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
