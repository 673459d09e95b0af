import dataclasses
from collections import OrderedDict, namedtuple

import torch
from torch.nn.utils.rnn import pack_sequence

from tui_trainer.nested import digest, leaves, map_tensors, named_tensors, read_numbers

Pair = namedtuple("Pair", "inputs label")


@dataclasses.dataclass(frozen=True)
class Masked:
    mask: torch.Tensor
    name: str


class Rows(list):
    pass


def batch(value=1.0):
    one = torch.full((2,), value)
    return [Pair(one, 3), OrderedDict(rows=Rows([one]), masked=Masked(one, "a")), None]


def test_each_leaf_is_found_with_the_way_to_it():
    paths = ["[0][0]", "[0][1]", "[1]['rows'][0]", "[1]['masked'].mask", "[1]['masked'].name", "[2]"]
    assert [path for path, _ in leaves(batch())] == paths
    assert [path for path, _ in named_tensors(batch())] == [paths[index] for index in (0, 2, 3)]


def test_mapping_keeps_the_containers_classes_and_leaves_the_original_alone():
    original = batch()
    doubled = map_tensors(original, lambda tensor: 2 * tensor)
    assert (repr(doubled), repr(original)) == (repr(batch(2.0)), repr(batch()))
    assert type(doubled[1]["rows"]) is Rows


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    moved = map_tensors(pack_sequence([torch.ones(2), torch.ones(1)]), lambda tensor: tensor.to("meta"))
    assert (moved.data.device.type, moved.batch_sizes.tolist()) == ("meta", [2, 1])


def test_a_digest_tells_batches_apart():
    assert digest(batch()) == digest(batch()) != digest(batch(2.0))


def test_numbers_of_several_types_are_read_together_without_rounding():
    assert read_numbers([torch.tensor(2**40 + 1), torch.tensor([0.5, 1.5]).half()]) == [2**40 + 1, 0.5, 1.5]
