import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dashboard.fakes import SEEDED
from tui_trainer.dashboard.chart.canvas import Canvas, trace

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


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
