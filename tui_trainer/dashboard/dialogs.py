"""Small windows over a screen. `await dialog.ask()` shows one, and returns its answer."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Generic, TypeVar

from textual import events, getters
from textual.app import ComposeResult
from textual.binding import Binding
from textual.dom import DOMNode
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget
from textual.widgets import Input

from tui_trainer.dashboard.keyboard import Page
from tui_trainer.dashboard.lines import Line, Span, box, gap, joined, line_of, width_of, wrapped
from tui_trainer.dashboard.shortcuts import key_name
from tui_trainer.dashboard.widgets import Column, PaintedApp, Panel, Row, Rows, Table
from tui_trainer.errors import Refusal

T = TypeVar("T")

_EDITING = {binding.key: binding.action for binding in Binding.make_bindings(Input.BINDINGS)}


def choices_line(choices: dict[str, str]) -> Line:
    hints = (
        [Span(f" {key_name(key)} ", "bold accent selected", key), Span(f" {text}", "", key)]
        for key, text in choices.items()
    )
    return joined(hints, gap(2))


class Paragraph(Panel):
    """As high as its lines."""

    def get_content_height(self, container: object, viewport: object, width: int) -> int:
        return len(self.draw(width, 0))


class Frame(Widget, inherit_css=False):
    """Around the parts of a dialog."""

    app = getters.app(PaintedApp)

    def render_lines(self, crop: Region) -> list[Strip]:
        width, height = self.outer_size
        top, side, bottom = (self.app.paint(line, width) for line in box("", [], width, 3, role="accent"))
        rows = [top, *[side] * (height - 2), bottom]
        return [row.crop(crop.x, crop.right) for row in rows[crop.y : crop.bottom]]


class Field(Input, inherit_css=False):
    """Textual edits and scrolls the text, and we draw it."""

    app = getters.app(PaintedApp)
    can_focus = False  # its dialog hands it the keys

    def render_lines(self, crop: Region) -> list[Strip]:
        text, (start, end) = f"{self.value or self.placeholder} ", sorted(self.selection)
        cursor, width, left = self.cursor_position, self.size.width, self.scroll_offset.x

        def role(at: int) -> str:
            marked = "reverse" if at == cursor else "accent reverse" if start <= at < end else ""
            return f"{marked or ('' if self.value else 'muted')} on surface"

        cuts = pairwise(sorted({0, start, end, cursor + 1, len(text)}))
        line = [*(Span(text[at:until], role(at)) for at, until in cuts), Span(" " * width, "on surface")]
        margin = self.app.paint([Span(" ", "on surface")], 1)
        shown = self.app.paint(line, width_of(line)).crop(left, left + width)
        return [Strip.join([margin, shown, margin]).crop(crop.x, crop.right)]


class Dialog(Page, Generic[T]):
    """Each key of `answers` closes it with its answer. Escape, or a click beside it, answers None."""

    CLICK_BESIDE = "escape"
    HORIZONTAL_BREAKPOINTS = VERTICAL_BREAKPOINTS = []  # noqa: RUF012

    def __init__(self, *parts: Widget, answers: Mapping[str, T] = {}, classes: str | None = None) -> None:
        super().__init__(classes=classes)
        self.parts, self._answers = parts, {"escape": None, **answers}
        self._given: tuple[T | None, ...] = ()  # has the answer once it is closed

    def compose(self) -> ComposeResult:
        yield Frame(*self.parts)

    def on_screen_resume(self, event: events.ScreenResume) -> None:
        event.refresh_styles = False  # its parts have just been styled

    def scopes(self) -> dict[str, DOMNode]:
        last = self.parts[-1]
        return super().scopes() | ({"list": last} if isinstance(last, Table) else {})

    async def ask(self) -> T | None:
        """For actions only: it takes the keys that follow, in place of the loop that called the action."""
        await self.app.push_screen(self)
        while not self._given:
            await self.app.take_key()
        await self.app.pop_screen()
        return self._given[0]

    def close(self, answer: T | None) -> None:
        self._given = (answer,)

    async def press(self, key: events.Key) -> None:
        if key.key in self._answers:
            self.close(self._answers[key.key])
        else:
            await super().press(key)

    def on_click(self, event: events.Click) -> None:
        if not self.children[0].region.contains_point(event.screen_offset):
            self.app.simulate_key(self.CLICK_BESIDE)


async def confirm(title: str, text: str, yes: str = "") -> bool:
    """`yes` says what the key y will do. Without it, the dialog only tells."""

    def lines(width: int, _: int) -> list[Line]:
        rows = wrapped(text, width)[: max(body.app.size.height - 8, 1)]
        keys = choices_line({"y": yes, "escape": "cancel"} if yes else {"escape": "close"})
        return [*wrapped(title, width, "bold")[:2], *rows, [], keys]

    body = Paragraph(lines)
    dialog = Dialog(body, answers={"y": True, "n": False} if yes else {"enter": False})
    dialog.app.page.redraw()  # with what the action has done so far
    return bool(await dialog.ask())


class _Typing(Dialog[T]):
    """Has a line to type in, whose first text is replaced by typing."""

    def __init__(self, value: str = "", hint: str = "") -> None:
        super().__init__()
        self._field = Field(value, hint)

    def on_mount(self) -> None:
        self._field.select_all()

    async def press(self, key: events.Key) -> None:
        if key.is_printable:
            self._field.replace(key.character or "", *self._field.selection)
            self._field.mutate_reactive(Input.selection)  # or it would not scroll to the end of a first paste
        elif key.key == "enter":
            self.submit(self._field.value)
        elif key.key in _EDITING and not self.shortcut_of(key):
            await self._field.run_action(_EDITING[key.key])
        else:
            await super().press(key)

    def submit(self, text: str) -> None:
        raise NotImplementedError


class Prompt(_Typing[str]):
    """Stays open until `check` accepts the text, which it does by not raising `Refusal`."""

    def __init__(self, title: str, text: str, check: Callable[[str], object], value: str = "") -> None:
        super().__init__(value)
        self._check, self._error = check, ""
        keys = choices_line({"enter": "apply", "escape": "cancel"})
        heading = Paragraph(lambda width, _: [[Span(title, "bold")], *wrapped(text, width, "muted"), []])
        ending = Paragraph(lambda width, _: [*wrapped(self._error, width, "bad")[:3], [], keys])
        self.parts = (heading, self._field, ending)

    def submit(self, text: str) -> None:
        try:
            self._check(text.strip())
            self.close(text.strip())
        except Refusal as error:
            self._error = str(error)
            self.parts[-1].refresh(layout=True)


class Filter(_Typing[str]):
    """A line at the foot of the screen. `typed` gets its text at each key, for the page behind to show."""

    CLICK_BESIDE = "enter"  # a click on what was found keeps the filter

    def __init__(self, value: str, typed: Callable[[str], None]) -> None:
        super().__init__(value, "type to filter; enter keeps it, esc clears it")
        self.parts, self._typed = (self._field,), typed

    def compose(self) -> ComposeResult:
        yield self._field

    def redraw(self) -> None:
        self._typed(self._field.value)

    def submit(self, text: str) -> None:
        self.close(text)


class Picker(_Typing[T]):
    """Typing narrows the list. `choices` has the cells of each, or is a function that takes its time."""

    DEFAULT_CLASSES = "list"
    HINT = "type to filter"

    def __init__(
        self, title: str, columns: Sequence[Column], choices: dict[T, Row] | Callable[[], dict[T, Row]]
    ) -> None:
        super().__init__(hint=self.HINT)
        self._columns, self._choices = columns, choices
        self._found = None if callable(choices) else choices
        self._shown: dict[T, Row] = {}
        self._shown_for: str | None = None
        self.table = Table(self._rows, selects=True, framed=False)
        self.parts = (Paragraph(lambda *_: [[Span(title, "bold")]]), self._field, self.table)

    def on_mount(self) -> None:
        self._search = self.run_worker(self._look())

    async def _look(self) -> None:
        if callable(self._choices):
            self._found, self._shown_for = await asyncio.to_thread(self._choices), None
            self.redraw()

    async def press(self, key: events.Key) -> None:
        """Typing and leaving need not wait for the list, which a large folder may take seconds to give."""
        if key.key in ("enter", "up", "down", "pageup", "pagedown", "home", "end"):
            await self._search.wait()
        await super().press(key)

    def matching(self, text: str) -> dict[T, Row]:
        return {choice: row for choice, row in (self._found or {}).items() if _matches(row, text)}

    def redraw(self) -> None:
        if (text := self._field.value.strip()) != self._shown_for:
            self._shown, self._shown_for, self.table.cursor = self.matching(text), text, 0
        super().redraw()

    def _rows(self, width: int) -> Rows:
        empty = "looking …" if self._found is None else "nothing matches" if self._found else "none found"
        keys = choices_line({"enter": "choose", "escape": "cancel"})
        return Rows("", self._columns, list(self._shown), self._shown.__getitem__, empty, keys)

    def submit(self, text: str) -> None:
        if self._shown:
            self.close(self.table.selected)


def _matches(row: Row, text: str) -> bool:
    shown = " ".join(span.text for cell in row for span in line_of(cell)).lower()
    return all(word in shown or word in shown.replace(",", "") for word in text.lower().split())
