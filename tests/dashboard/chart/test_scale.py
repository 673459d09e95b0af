import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dashboard.fakes import SEEDED
from tui_trainer.dashboard.chart.scale import x_ticks, y_scale

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@SEEDED
@given(st.floats(-1e30, 1e30), st.floats(0, 1e30), st.integers(1, 50))
def test_a_scale_holds_its_values_and_its_labels_say_their_ticks(low, span, rows):
    scale = y_scale(np.array([low]), np.array([low + span]), rows, log=False)
    slack = (scale.high - scale.low) * 1e-5
    assert scale.low - slack <= low and low + span <= scale.high + slack
    assert len({label for _, label in scale.ticks}) == len(scale.ticks) >= 1
    for at, label in scale.ticks:
        assert float(label) == pytest.approx(at, abs=slack)


def test_ticks_are_round():
    scale = y_scale(np.array([0.0317]), np.array([2.31]), 13, log=False)
    assert [label for _, label in scale.ticks] == ["0", "1", "2"]
    scale = y_scale(np.log10([7e-4]), np.log10([2.31]), 8, log=True)
    assert [label for _, label in scale.ticks] == ["1e-3", "0.01", "0.1", "1"]
    assert [label for _, label in x_ticks(0, 93_800, 50, "step")] == ["0", "20k", "40k", "60k", "80k"]
    assert [label for _, label in x_ticks(0, 7000, 40, "time")] == ["0", "30m", "1h", "1h30m"]


@pytest.mark.parametrize("rows", [2, 3, 7, 20])
@pytest.mark.parametrize("value", [0.003, 3e-4, 0.0125, -7.0, 1e38])
def test_a_round_constant_is_labelled_with_its_own_value(value, rows):
    scale = y_scale(np.full(9, value), np.full(9, value), rows, log=False)
    assert sorted(float(label) for _, label in scale.ticks) == sorted([0, value])
    assert scale.low < min(0, value) and max(0, value) < scale.high
