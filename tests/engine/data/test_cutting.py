"""A piece of a batch is what collating its samples alone would give."""

from collections import UserDict, namedtuple

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import default_collate

from tui_trainer.engine.data.cutting import cut
from tui_trainer.engine.data.feed import Draw, Size
from tui_trainer.errors import Refusal
from tui_trainer.nested import leaves

Pair = namedtuple("Pair", "inputs label")


def as_lists(samples):
    return tuple(zip(*samples, strict=True))


def boxes(index):
    return torch.rand(3, 3, 3), {"boxes": torch.rand(3, 4), "labels": torch.arange(3), "id": index}


KINDS = {
    "a pair": (lambda index: (torch.rand(2), index), default_collate),
    "a named tuple": (lambda index: Pair(torch.rand(3), index), default_collate),
    "with texts": (
        lambda index: {"x": torch.rand(2), "name": f"n{index}", "more": {"y": index}},
        default_collate,
    ),
    "a tokenizer's": (
        lambda _: torch.rand(4),
        lambda rows: UserDict(ids=torch.stack(rows), mask=None, cache=False),
    ),
    "detection's": (boxes, as_lists),
    "a list of texts": (str, list),
}


def plain(batch):
    return type(batch), [
        (path, leaf.tolist() if torch.is_tensor(leaf) else leaf) for path, leaf in leaves(batch)
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("count", "ends"), [(2, [1, 2]), (3, [2, 3]), (7, [3, 5, 7])])
def test_each_kind_of_batch(kind, count, ends):
    make, collate = KINDS[kind]
    samples = list(map(make, range(count)))
    pieces = cut(Draw(collate(samples), Size(count), range(count)), len(ends))
    for piece, start, end in zip(pieces, [0, *ends], ends, strict=False):
        assert plain(piece.batch) == plain(collate(samples[start:end]))
        assert (piece.size.samples, piece.indices) == (end - start, range(start, end))


def test_a_batch_that_could_be_cut_in_two_ways_stays_whole():
    views = default_collate([([torch.rand(5), torch.rand(5)], f"{index}.jpg") for index in range(2)])
    (whole,) = cut(Draw(views, Size(2)), 2)
    assert whole.batch is views


@pytest.mark.parametrize(
    ("batch", "fault"),
    [
        ({"tokens": torch.zeros(9, 4)}, r"batch\['tokens'\] has the shape \[9, 4\]"),
        ([pack_sequence([torch.zeros(2)] * 4)], r"batch\[0\] is of the type PackedSequence"),
        ([torch.zeros(4), object()], r"batch\[1\] is of the type object"),
    ],
)
def test_anything_else_is_refused(batch, fault):
    with pytest.raises(Refusal, match=fault):
        cut(Draw(batch, Size(4)), 2)


@pytest.mark.slow
def test_graphs():
    graphs = pytest.importorskip("torch_geometric.data")
    samples = [
        graphs.Data(x=torch.rand(2 + index, 3), edge_index=torch.tensor([[0], [1]])) for index in range(3)
    ]
    pieces = cut(Draw(graphs.Batch.from_data_list(samples), Size(3)), 2)
    for piece, own in zip(pieces, (samples[:2], samples[2:]), strict=True):
        assert plain(piece.batch)[1] == plain(graphs.Batch.from_data_list(own))[1]
