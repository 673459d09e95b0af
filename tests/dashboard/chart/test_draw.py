import math
import random
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dashboard.fakes import SEEDED
from tui_trainer.dashboard.chart.draw import Chart, Curve, draw_chart
from tui_trainer.dashboard.data.series import buckets_of
from tui_trainer.dashboard.lines import width_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # NumPy's would land in the user's log

ANY_FLOATS = st.lists(st.floats() | st.floats(0, 3) | st.sampled_from([0.0, 1e-3, 1e38]), max_size=40)


def curve(values, role="curve0", kind="noisy", first=1):
    steps = np.arange(first, first + len(values), dtype=float)
    return Curve(buckets_of(steps, np.array(values, float)), role, "name", "1.0", kind)


def rows_of(values, size=(60, 14), **options):
    chart = Chart("loss", [curve(values)], (0, len(values)), **options)
    return ["".join(span.text for span in line) for line in draw_chart(chart, *size).lines]


def inked(rows):
    return [index for index, row in enumerate(rows) if any("\u2801" <= symbol <= "\u28ff" for symbol in row)]


@SEEDED
@given(
    st.lists(st.tuples(ANY_FLOATS, st.sampled_from(["noisy", "exact", "abandoned"])), max_size=3),
    st.tuples(st.integers(4, 130), st.integers(2, 40)),
    st.tuples(st.floats(0, 50), st.floats(1e-3, 1e7)),
    st.fixed_dictionaries(
        {
            "axis": st.sampled_from(["step", "epoch", "time"]),
            "log": st.booleans(),
            "smoothing": st.sampled_from([0, 2, 12]),
            "cursor": st.none() | st.floats(0, 60),
        }
    ),
    st.sampled_from(["colour", "plain", "ascii"]),
)
def test_any_floats_at_any_size_fill_exactly_that_size(series, size, window, options, ink):
    curves = [curve(values, f"curve{index}", kind) for index, (values, kind) in enumerate(series)]
    chart = Chart("損失/[b]", curves, (window[0], sum(window)), marks={"nan": np.array([3.0])}, **options)
    lines = draw_chart(chart, *size, ink).lines
    assert [width_of(line) for line in lines] == [size[0]] * size[1]


def test_labels_stand_evenly_apart():
    rows = rows_of(np.linspace(0.03, 2.31, 100), (60, 24))
    labelled = [index for index, row in enumerate(rows[1:-2]) if row[1:7].strip()]
    assert len(labelled) > 3
    assert len({below - above for above, below in pairwise(labelled)}) == 1


@pytest.mark.parametrize("outlier", [50.0, 1e38, -1e38])
def test_one_outlier_does_not_flatten_the_curve(outlier):
    values = np.linspace(2, 0.1, 500)
    usual = rows_of(values, smoothing=2)
    values[300] = outlier
    rows = rows_of(values, smoothing=2)
    assert [row[:7] for row in rows] == [row[:7] for row in usual]
    assert ("▲" if outlier > 0 else "▼") in "".join(rows)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("value", [1e-3, 1.0, 1e38])
def test_a_constant_is_a_level_line(value, log):
    assert len(inked(rows_of([value] * 50, log=log))) == 1


def test_a_chart_may_bring_its_own_x_labels():
    foot = rows_of([1, 2, 3, 4], x_labels=[(1, "low"), (3, "high")])[-1]
    assert foot.replace("─", "").split() == ["╰", "low", "high", "╯"]


def test_what_cannot_be_drawn_is_explained():
    assert "no finite values" in "".join(rows_of([math.nan, math.inf]))
    assert "no values above 0" in "".join(rows_of([0, -1], log=True))
    assert "✗" in rows_of([1, 2, math.nan, 3])[-2]


def test_smoothing_draws_over_the_faint_raw_curve():
    noisy = np.random.default_rng(0).normal(size=2000)
    lines = draw_chart(Chart("", [curve(noisy)], (0, 2000), smoothing=5), 60, 20).lines
    heights = {
        role: sum(any(span.role == role and span.text.strip() for span in line) for line in lines[1:])
        for role in ("raw", "curve0")
    }
    assert heights["curve0"] <= 3 < 10 <= heights["raw"]


def test_drawing_leaves_the_global_generators_alone():
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    rows_of([3, 1, 4, 1, 5, 9, 2, 6])
    assert (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]) == before
