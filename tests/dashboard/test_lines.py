from hypothesis import given
from hypothesis import strategies as st

from tui_trainer.dashboard.lines import Span, folded, width_of


@given(st.lists(st.text("ab  損⣿", max_size=30), max_size=3), st.integers(4, 40))
def test_a_folded_line_fits_and_loses_no_character_or_role(texts, width):
    line = [Span(text, str(index)) for index, text in enumerate(texts)]
    rows = folded(line, width, indent=3)
    assert all(width_of(row) <= width for row in rows)
    kept = [(symbol, span.role) for row in rows for span in row[1:] for symbol in span.text]
    assert kept == [(symbol, span.role) for span in line for symbol in span.text]
