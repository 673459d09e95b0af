"""No tensor of a model from the meta device trains with values that nothing gave it."""

import pytest
import torch
from torch import nn

from tui_trainer.engine.compute.meta import materialise
from tui_trainer.errors import Refusal

TYPES = [torch.bool, torch.uint8, torch.int64, torch.complex64, torch.float32]


class Masked(nn.Linear):
    def __init__(self, dtype, rows_set):
        super().__init__(2, 2, device="meta")
        self.register_buffer("mask", torch.ones(2, 2, dtype=dtype, device="meta"))
        self.rows_set = rows_set

    def _init_weights(self, layer):
        self.mask.data[: self.rows_set] = 1


@pytest.mark.parametrize("dtype", TYPES)
def test_a_buffer_of_any_type_must_be_set(dtype):
    with pytest.raises(Refusal, match="mask was built on the meta device, and nothing gave it values"):
        materialise(Masked(dtype, rows_set=0), lambda *_: None)
    materialise(model := Masked(dtype, rows_set=2), lambda *_: None)
    assert torch.equal(model.mask, torch.ones(2, 2, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_and_all_of_it(dtype):
    with pytest.raises(Refusal, match="nothing gave it values"):
        materialise(Masked(dtype, rows_set=1), lambda *_: None)


def test_a_count_without_dimensions_is_set_and_a_tensor_with_values_is_left_alone():
    model = nn.Sequential(nn.BatchNorm1d(2, device="meta"))
    model.register_buffer("best", torch.tensor(torch.nan))
    materialise(model, lambda *_: None)
    assert model[0].num_batches_tracked == 0 and model.best.isnan()
