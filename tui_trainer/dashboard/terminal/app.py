"""The base of our app: it sends only the cells that changed, where Textual resends whole rows."""

import asyncio
import operator
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from rich.color import ColorSystem
from rich.console import COLOR_SYSTEMS, Console
from rich.style import Style
from textual._compositor import ChopsUpdate, CompositorUpdate, LayoutUpdate
from textual.app import App
from textual.screen import Screen
from textual.strip import Strip
from textual.widget import Widget
from textual.worker import WorkerFailed

T = TypeVar("T")
# Anything else may be wide, or combine with its neighbour, and terminals disagree about which.
_UNSURE = re.compile(
    "[^ -~\xb0-\u024f\u2010-\u2027\u2190-\u2193\u2500-\u25fc\u2605\u2713\u2717\u2800-\u28ff]"
)
_CHANGED = re.compile(b"\x01+")  # in a row of flags, one for each cell
_EFFECTS = {"bold": "1", "dim": "2", "italic": "3", "underline": "4", "reverse": "7", "strike": "9"}
_LONGEST_HOLD_SECONDS = 0.2  # for a key whose action takes its time
_WORTH_A_JUMP = 4  # unchanged cells


class TerminalApp(App[T], inherit_bindings=False):
    def __init__(self, **options: Any) -> None:
        self._diff = CellDiff()
        self._hold: asyncio.TimerHandle | None = None
        super().__init__(**options)
        self._disable_tooltips = self._disable_notifications = True  # or each screen mounts a widget for both

    @property
    def holds_frames(self) -> bool:
        return self._hold is not None

    def hold_frames(self) -> None:
        """Until `show_frame`, layouts take place at once and draw nothing."""
        if self._hold is None:
            self._hold = asyncio.get_running_loop().call_later(_LONGEST_HOLD_SECONDS, self.show_frame)

    def show_frame(self) -> None:
        if self._hold is None:
            return
        self._hold.cancel()
        self._hold = None
        if self._batch_count:  # Textual would drop the frame, and take its regions for drawn
            self.hold_frames()
            return
        for screen in self.screen_stack:  # from the bottom, as each hands its changes to the top
            if screen.is_current and screen.is_running:
                # Widgets tell their screen what they have changed only once they are idle.
                changed = (one for one in screen._compositor.visible_widgets if one._repaint_regions)
                screen._compositor.update_widgets({*changed, *screen._dirty_widgets})
                screen._compositor_refresh()

    def _display(self, screen: Screen[Any], renderable: Any) -> None:
        if isinstance(renderable, ChopsUpdate | LayoutUpdate):
            renderable = Encoded(self._diff, renderable)
        super()._display(screen, renderable)

    def on_resize(self) -> None:
        """Also to the size that we had: the terminal may have shown something else in between."""
        self.action_repaint()

    def action_repaint(self) -> None:
        self._diff.forget()
        if self.screen_stack:
            self.screen.refresh()

    @property
    def awaits_layout(self) -> bool:
        """Whether the widgets' sizes may be out of date. A request for a layout travels as a message."""
        widgets = self.screen.walk_children(Widget, with_self=True)
        return self.screen.message_queue_size > 0 or any(widget._layout_required for widget in widgets)

    def rows(self) -> list[Strip]:
        """What the terminal shows, for pictures and tests."""
        return self.screen._compositor.render_strips()

    @property
    def crash(self) -> BaseException | None:
        """What ended the app, if anything did. Textual prints it rather than raising it."""
        return self._exception.error if isinstance(self._exception, WorkerFailed) else self._exception


class _Pen(NamedTuple):
    effects: str = ""
    paper: str = "49"
    ink: str = "39"
    shows_on_blanks: bool = False


_Cell = tuple[str, _Pen | str]  # an ordinary blank has just its paper


class CellDiff:
    """Remembers what the terminal shows."""

    def __init__(self) -> None:
        self._rows: dict[int, list[_Cell | None]] = {}
        self._out: list[str] = []
        self._pen = _Pen()
        self._at: tuple[int, int] | None = None

    def forget(self) -> None:
        """For when the terminal may show something else."""
        self._rows.clear()

    def encode(self, update: ChopsUpdate | LayoutUpdate, colours: ColorSystem) -> str:
        self._out, self._pen, self._at = [], _Pen(), None
        for x, y, strip in _strips(update):
            row = self._rows.setdefault(y, [])
            row += [None] * (x + strip.cell_length - len(row))
            if _UNSURE.search(strip.text):
                self._send_whole(x, y, strip, colours)
            else:
                self._send_changes(x, y, _cells(strip, colours))
        return "".join([*self._out, "\x1b[m"]) if self._out else ""

    def _send_whole(self, x: int, y: int, strip: Strip, colours: ColorSystem) -> None:
        self._move(x, y)
        for text, style, _ in strip:
            self._take(_pen_of(style, colours))
            self._out.append(text)
        self._rows[y][x : x + strip.cell_length] = [None] * strip.cell_length
        self._at = None

    def _send_changes(self, x: int, y: int, cells: list[_Cell]) -> None:
        shown, self._rows[y][x : x + len(cells)] = self._rows[y][x : x + len(cells)], cells
        sent = -_WORTH_A_JUMP
        for changed in _CHANGED.finditer(bytes(map(operator.ne, cells, shown))):
            start, end = changed.span()
            if start - sent < _WORTH_A_JUMP and self._are_cheap(cells[sent:start]):
                start = sent
            else:
                self._move(x + start, y)
            for symbol, pen in cells[start:end]:
                if pen is not self._pen:
                    self._take_for(pen)
                self._out.append(symbol)
            sent, self._at = end, (x + end, y)

    def _take_for(self, pen: _Pen | str) -> None:
        if isinstance(pen, _Pen):
            self._take(pen)
        elif pen != self._pen.paper or self._pen.shows_on_blanks:
            self._take(_Pen(paper=pen))

    def _are_cheap(self, cells: Iterable[_Cell]) -> bool:
        return all(symbol.isascii() and pen in (self._pen, self._pen.paper) for symbol, pen in cells)

    def _move(self, x: int, y: int) -> None:
        if self._at is None or self._at[1] != y or self._at[0] > x:
            self._out.append(f"\x1b[{y + 1};{x + 1}H")
        elif self._at[0] < x:
            self._out.append(f"\x1b[{x - self._at[0]}C")

    def _take(self, pen: _Pen) -> None:
        if pen != self._pen:
            self._out.append(_change(self._pen, pen))
        self._pen = pen


class Encoded(CompositorUpdate):
    """Encoded only if Textual does write it, so that the memory of the terminal stays true."""

    def __init__(self, diff: CellDiff, update: ChopsUpdate | LayoutUpdate) -> None:
        self._diff, self._update = diff, update

    def render_segments(self, console: Console) -> str:
        return self._diff.encode(self._update, COLOR_SYSTEMS[console.color_system or "truecolor"])


def _strips(update: ChopsUpdate | LayoutUpdate) -> Iterator[tuple[int, int, Strip]]:
    if isinstance(update, LayoutUpdate):
        for y, strips in enumerate(update.strips, update.region.y):
            yield update.region.x, y, Strip.join(strips)
        return
    for y, start, stop in update.spans:
        for end, (x, strip) in zip(update.chop_ends[y], update.chops[y].items(), strict=False):
            if strip is not None and x < stop and end > start:
                yield x, y, strip


def _cells(strip: Strip, colours: ColorSystem) -> list[_Cell]:
    cells: list[_Cell] = []
    for text, style, _ in strip:
        cells += map(_cells_of(style, colours).__getitem__, text)
    return cells


class _Cells(dict[str, _Cell]):
    """Of one pen, by symbol. Making each anew would keep the garbage collector busy."""

    def __init__(self, pen: _Pen) -> None:
        super().__init__({" ": (" ", pen if pen.shows_on_blanks else pen.paper)})
        self._pen = pen

    def __missing__(self, symbol: str) -> _Cell:
        return self.setdefault(symbol, (symbol, self._pen))


@lru_cache(maxsize=4096)
def _cells_of(style: Style | None, colours: ColorSystem) -> _Cells:
    return _Cells(_pen_of(style, colours))


@lru_cache(maxsize=4096)
def _pen_of(style: Style | None, colours: ColorSystem) -> _Pen:
    if style is None:
        return _Pen()
    paper, ink = style.bgcolor, style.color
    return _Pen(
        ";".join(code for name, code in _EFFECTS.items() if getattr(style, name)),
        ";".join(paper.downgrade(colours).get_ansi_codes(foreground=False)) if paper else "49",
        ";".join(ink.downgrade(colours).get_ansi_codes()) if ink else "39",
        bool(style.reverse or style.underline or style.strike),
    )


@lru_cache(maxsize=4096)
def _change(old: _Pen, new: _Pen) -> str:
    codes = []
    if old.effects and old.effects != new.effects:
        codes, old = ["0"], _Pen()
    codes += [wanted for held, wanted in zip(old[:3], new[:3], strict=True) if held != wanted]
    return f"\x1b[{';'.join(map(str, codes))}m"
