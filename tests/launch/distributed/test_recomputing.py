import pytest

from tests.engine.compute.test_recompute import BLOCKS, stacked
from tests.support.training import assert_identical

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("synchronised", [False, True])
def test_two_ranks_have_the_same_bits(two, synchronised):
    config = stacked(distributed={"sync_batchnorm": synchronised})
    config["data"]["train"]["count"] = 24
    assert_identical(two.train(config, BLOCKS, run_dir="with"), two.train(config, run_dir="without"))


@pytest.mark.parametrize("layers", ["Block", "Linear"])
def test_so_have_shards_of_the_same_layers_or_of_those_within(two, layers):
    config = stacked(distributed={"shard": {"types": layers}})
    config["data"]["train"]["count"] = 24
    assert_identical(two.train(config, BLOCKS, run_dir="with"), two.train(config, run_dir="without"))
