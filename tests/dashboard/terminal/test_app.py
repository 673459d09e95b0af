import ast
from pathlib import Path

import pyte
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.color import ColorSystem
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from textual._compositor import ChopsUpdate, LayoutUpdate
from textual.app import App
from textual.geometry import Region
from textual.screen import Screen
from textual.strip import Strip
from textual.widgets import Static

from tests.dashboard.fakes import piloted
from tui_trainer import dashboard
from tui_trainer.dashboard.terminal.app import CellDiff, TerminalApp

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
    diff, console = CellDiff(), Console(color_system="truecolor")
    ours, theirs = pyte.Screen(2 * WIDTH, 3), pyte.Screen(2 * WIDTH, 3)
    for update in map(rows_update, frames):
        pyte.Stream(ours).feed(diff.encode(update, ColorSystem.TRUECOLOR))
        pyte.Stream(theirs).feed(update.render_segments(console))
        assert seen(ours) == seen(theirs)


@pytest.mark.parametrize(
    ("text", "sent"), [("step 1,240", ""), ("step 1,250", "\x1b[1;9H\x1b[1;38;5;75m5\x1b[m")]
)
def test_only_changed_cells_are_sent(text, sent):
    def update(text):
        return rows_update({0: [Strip([Segment(text.ljust(WIDTH), Style.parse("bold color(75)"))])]})

    diff = CellDiff()
    diff.encode(update("step 1,240"), ColorSystem.EIGHT_BIT)
    assert diff.encode(update(text), ColorSystem.EIGHT_BIT) == sent


def test_a_repaint_sends_everything_again():
    diff, update = CellDiff(), LayoutUpdate([[Strip([Segment("whole")])]], Region(0, 0, 5, 1))
    assert [diff.encode(update, ColorSystem.STANDARD) for _ in range(2)] == ["\x1b[1;1Hwhole\x1b[m", ""]
    diff.forget()
    assert diff.encode(update, ColorSystem.STANDARD) == "\x1b[1;1Hwhole\x1b[m"


@piloted
async def test_a_layout_is_awaited_until_the_sizes_are_right():
    async with TerminalApp().run_test(size=(20, 5)) as pilot:
        await pilot.app.mount(text := Static("words"))
        for height in (3, 1, 4):
            text.styles.height = height
            assert text.size.height != height
            while pilot.app.awaits_layout:
                await pilot.app.screen.wait_for_refresh()
            assert text.size.height == height
        assert pilot.app.rows()[0].text == "words".ljust(20)


@pytest.mark.parametrize("caller", ["call_later", "run_worker"])
def test_the_cause_of_a_crash_is_kept(caller):
    class Failing(TerminalApp):
        def on_mount(self):
            getattr(self, caller)(self.fail)

        async def fail(self):
            raise KeyError("ours")

    (app := Failing()).run(headless=True)
    assert repr(app.crash) == "KeyError('ours')"


def test_a_screen_mounts_nothing_of_textuals_own():
    async def children(pilot):
        pilot.app.exit(list(pilot.app.screen.walk_children()))

    assert TerminalApp().run(headless=True, auto_pilot=children) == []


def test_no_other_file_uses_or_overwrites_a_private_name_of_textual():
    private = {name for name in dir(App()) + dir(Screen()) if name[0] == "_" and name[-1] != "_"}
    package = Path(dashboard.__file__).parent
    for file in {*package.rglob("*.py"), package.parent / "cli/interactive.py"} - {
        *package.glob("terminal/*")
    }:
        nodes = list(ast.walk(ast.parse(file.read_text())))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        assert not [module for module in modules if module.startswith("textual") and "._" in module], file
        names = {getattr(node, "attr", None) or getattr(node, "name", None) for node in nodes}
        assert not names & private, file
