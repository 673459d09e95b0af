"""Data that splits itself by rank would be split twice, and most of it never seen."""

import pytest
import torch.distributed as dist
from torch.utils.data import IterableDataset

from tests.launch.distributed.support import plain_job
from tests.support import parts, training


def own_indexes():
    return list(range(dist.get_rank(), 22, 2))


class OwnStream(IterableDataset):
    def __iter__(self):
        return iter([parts.points()[index] for index in own_indexes()])


@pytest.mark.parametrize(("key", "name"), [("sampler", "own_indexes"), ("train", "OwnStream")])
def test_data_that_is_already_split_by_rank_is_told(two, key, name):
    config = plain_job(2, training.part("points"), training.part("points"))
    config["data"][key] = {"_target_": f"{__file__}:{name}"}
    run = two.train(config, code=None)
    assert "by rank" in (run.ending.reason if run.ending.exit_code else run.log)
