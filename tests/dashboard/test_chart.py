import math
import random
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tui_trainer.dashboard.chart.canvas import Canvas, trace
from tui_trainer.dashboard.chart.draw import Chart, Curve, draw_chart
from tui_trainer.dashboard.chart.scale import x_ticks, y_scale
from tui_trainer.dashboard.data.series import buckets_of
from tui_trainer.dashboard.lines import width_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # NumPy's would land in the user's log

SEEDED = settings(derandomize=True, deadline=None, max_examples=200, database=None)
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
@given(st.lists(st.tuples(st.floats(), st.floats()), max_size=20), st.integers(0, 40), st.integers(0, 12))
def test_a_line_takes_any_floats(points, width, height):
    x, y = np.array(points).reshape(-1, 2).T
    cells = trace(x, y, width, height)
    assert cells.shape == (height, width)
    assert cells.any() == bool(width and height and np.isfinite([x, y]).all(axis=0).any())


def test_each_dot_is_put_where_it_belongs():
    bits = [[64, 4, 2, 1], [128, 32, 16, 8]]
    for x, y in [(0, 0), (19, 11), (7, 6), (12, 1)]:
        expected = np.zeros((3, 10))
        expected[2 - y // 4, x // 2] = bits[x % 2][y % 4]
        canvas = Canvas(10, 3)
        canvas.line(np.array([x], float), np.array([y], float), "")
        assert [[ord(cell) & 255 if cell != " " else 0 for cell in row[0].text] for row in canvas.rows()] == (
            expected.tolist()
        )


@SEEDED
@given(st.tuples(*[st.integers(0, 29)] * 4))
def test_a_line_has_no_gap_and_strays_by_half_a_dot_at_most(ends):
    x0, x1, y0, y1 = ends
    up, across = np.nonzero(trace(np.array([x0, x1], float), np.array([y0, y1], float), 30, 30)[::-1])
    length = max(abs(x1 - x0), abs(y1 - y0))
    assert len(up) == length + 1
    assert (abs((across - x0) * (y1 - y0) - (up - y0) * (x1 - x0)) <= length / 2).all()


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


@pytest.mark.parametrize("rows", [2, 3, 7, 20])
@pytest.mark.parametrize("value", [0.003, 3e-4, 0.0125, -7.0, 1e38])
def test_a_round_constant_is_labelled_with_its_own_value(value, rows):
    scale = y_scale(np.full(9, value), np.full(9, value), rows, log=False)
    assert sorted(float(label) for _, label in scale.ticks) == sorted([0, value])
    assert scale.low < min(0, value) and max(0, value) < scale.high
