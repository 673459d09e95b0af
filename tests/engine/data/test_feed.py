"""Feeds on their own, over data sets of numbers."""

import copy
import random
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tui_trainer.engine.data.feed import LoaderOptions, Window
from tui_trainer.engine.data.sets import make_feed


class Counting:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


def feed_of(dataset, batch_size=4, **options):
    return make_feed(dataset, LoaderOptions(key="data.train", seed=0, batch_size=batch_size, **options))


def numbers(feed):
    return [number for draw in feed if not draw.padding for number in draw.batch.tolist()]


def passes(feed, count):
    """The rest of this pass, and then whole ones."""
    found = []
    for _ in range(count):
        found.append(numbers(feed))
        feed.next_pass()
    return found


jobs = {
    "kind": st.sampled_from([range, Counting]),
    "count": st.integers(1, 30),
    "batch_size": st.integers(1, 7),
}


@settings(max_examples=40)
@given(ranks=st.integers(1, 3), **jobs)
def test_the_ranks_together_get_each_sample_once(kind, count, batch_size, ranks):
    feeds = [feed_of(kind(count), batch_size, shuffle=True, rank=rank, ranks=ranks) for rank in range(ranks)]
    assert sorted(number for feed in feeds for number in numbers(feed)) == list(range(count))


@settings(max_examples=40)
@given(drawn=st.integers(0, 8), **jobs)
def test_a_new_feed_goes_on_from_a_state_and_a_look_ahead_moves_nothing(kind, count, batch_size, drawn):
    feed, other = (feed_of(kind(count), batch_size, shuffle=True) for _ in range(2))
    first = feed.first_batch().tolist()
    assert numbers(feed)[:batch_size] == first
    feed.next_pass()
    for _ in range(drawn):
        feed.draw()
    other.load_state_dict(feed.state_dict())
    assert numbers(feed.preview()) == first
    assert passes(other, 2) == passes(feed, 2)


@pytest.mark.parametrize(("cycle", "sizes"), [(False, [[4, 4], [2], []]), (True, [[4, 4], [2, 4], [4, 2]])])
def test_a_window_ends_with_its_pass_unless_it_cycles(cycle, sizes):
    feed = feed_of(range(10))
    assert [[draw.size.samples for _, draw, _ in Window(feed, 2, cycle=cycle)] for _ in sizes] == sizes


class Reshuffling:
    """Its order follows from how often it was asked, and from what a callback has left out."""

    def __init__(self):
        self.asked, self.limit = 0, 6

    def __iter__(self):
        self.asked += 1
        return iter(random.Random(self.asked).sample(range(self.limit), self.limit))

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class KeepsItsPlace:
    """Its state is how far it has come, and after a load it leaves out that many."""

    given = skip = 0

    def __iter__(self):
        skip, self.skip = self.skip, 0
        for self.given, index in enumerate(random.sample(range(6), 6)[skip:], skip + 1):
            yield index

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.skip = state["given"]


@pytest.mark.parametrize("done", [0, 2])
@pytest.mark.parametrize(("kind", "workers"), [(Reshuffling, 0), (Reshuffling, 1), (KeepsItsPlace, 0)])
def test_a_sampler_with_a_state_goes_on_as_it_would_have(kind, workers, done):
    feed, other = (feed_of(range(6), sampler=kind(), workers=workers) for _ in range(2))
    with closing(feed), closing(other):
        passes(feed, done)
        feed.draw()
        feed.options.sampler.limit = 6 if workers else 5
        other.load_state_dict(copy.deepcopy(feed.state_dict()))
        other.first_batch()
        assert passes(other, 3) == passes(feed, 3)
