import pyte
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.color import ColorSystem
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from textual._compositor import ChopsUpdate, LayoutUpdate
from textual.geometry import Region
from textual.strip import Strip

from tui_trainer.dashboard.terminal.wire import Wire

WIDTH = 12
STYLES = ["none", "color(75) on color(234)", "bold color(75) on color(234)", "reverse red", "#102030 on blue"]

segments = st.builds(
    Segment, st.text("  ab⣿─損", max_size=7), st.sampled_from(STYLES).map(Style.parse), st.none()
)
strips = st.lists(segments, max_size=4).map(lambda row: Strip(row).adjust_cell_length(WIDTH, Style()))


def rows_update(rows):
    """Of rows in two halves, by their number."""
    chops = [dict(zip((0, WIDTH), rows.get(y, ()), strict=False)) for y in range(3)]
    return ChopsUpdate(chops, [(y, 0, 2 * WIDTH) for y in sorted(rows)], [[WIDTH, 2 * WIDTH]] * 3)


def seen(screen):
    """A blank shows nothing but its background."""
    cells = (screen.buffer[y][x] for y in range(screen.lines) for x in range(screen.columns))
    return [cell.bg if cell.data == " " and not cell.reverse else cell for cell in cells]


@settings(max_examples=40)
@given(st.lists(st.dictionaries(st.integers(0, 2), st.tuples(strips, strips), min_size=1), max_size=4))
def test_a_terminal_shows_the_same_as_from_textual(frames):
    wire, console = Wire(), Console(color_system="truecolor")
    ours, theirs = pyte.Screen(2 * WIDTH, 3), pyte.Screen(2 * WIDTH, 3)
    for update in map(rows_update, frames):
        pyte.Stream(ours).feed(wire.encode(update, ColorSystem.TRUECOLOR))
        pyte.Stream(theirs).feed(update.render_segments(console))
        assert seen(ours) == seen(theirs)


@pytest.mark.parametrize(
    ("text", "sent"), [("step 1,240", ""), ("step 1,250", "\x1b[1;9H\x1b[1;38;5;75m5\x1b[m")]
)
def test_only_changed_cells_are_sent(text, sent):
    def update(text):
        return rows_update({0: [Strip([Segment(text.ljust(WIDTH), Style.parse("bold color(75)"))])]})

    wire = Wire()
    wire.encode(update("step 1,240"), ColorSystem.EIGHT_BIT)
    assert wire.encode(update(text), ColorSystem.EIGHT_BIT) == sent


def test_a_repaint_sends_everything_again():
    wire, update = Wire(), LayoutUpdate([[Strip([Segment("whole")])]], Region(0, 0, 5, 1))
    assert [wire.encode(update, ColorSystem.STANDARD) for _ in range(2)] == ["\x1b[1;1Hwhole\x1b[m", ""]
    wire.forget()
    assert wire.encode(update, ColorSystem.STANDARD) == "\x1b[1;1Hwhole\x1b[m"
