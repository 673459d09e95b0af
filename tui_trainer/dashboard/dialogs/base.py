"""The kinds of dialog: a question, a table, a line to type, a list to pick from."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Container
from textual.dom import DOMNode
from textual.widgets import Input

from tui_trainer.dashboard.actions import key_name
from tui_trainer.dashboard.keyboard import Page
from tui_trainer.dashboard.lines import Line, Span, gap, joined, wrapped
from tui_trainer.dashboard.widgets.panel import Paragraph
from tui_trainer.dashboard.widgets.table import Column, Rows, Table
from tui_trainer.errors import Refusal

T = TypeVar("T")

_EDITING = {binding.key: binding.action for binding in Binding.make_bindings(Input.BINDINGS)}


def choices_line(choices: dict[str, str]) -> Line:
    hints = (
        [Span(f" {key_name(key)} ", "bold accent selected", key), Span(f" {text}", "", key)]
        for key, text in choices.items()
    )
    return joined(hints, gap(2))


class Dialog(Page, Generic[T]):
    """Escape, or a click beside it, closes it without an answer."""

    CLICK_BESIDE = "escape"

    def __init__(self, closing: Mapping[str, T | None] | None = None, classes: str = "") -> None:
        """`closing` has further keys that close it, each with its answer."""
        super().__init__(classes=classes)
        self._closing_keys: dict[str, T | None] = {"escape": None, **(closing or {})}
        self._answers: tuple[T | None, ...] = ()  # has one once it is closed

    async def ask(self) -> T | None:
        """For actions only: it takes the keys that follow, in place of the loop that called the action."""
        self.app.page.redraw()
        await self.app.push_screen(self)
        while not self._answers:
            await self.app.take_key()
        await self.app.pop_screen()
        return self._answers[0]

    def close(self, answer: T | None) -> None:
        self._answers = (answer,)

    async def press(self, key: events.Key) -> None:
        if key.key in self._closing_keys:
            self.close(self._closing_keys[key.key])
        else:
            await super().press(key)

    def on_click(self, event: events.Click) -> None:
        if not self.children[0].region.contains_point(event.screen_offset):
            self.app.simulate_key(self.CLICK_BESIDE)


class Question(Dialog[str]):
    """Answers with the key of a choice."""

    def __init__(self, title: str, text: str, choices: dict[str, str]) -> None:
        super().__init__({"n": None} | {key: key for key in choices} if choices else {"enter": None})
        self._title, self._text, self._choices = title, text, choices

    def compose(self) -> ComposeResult:
        yield Container(Paragraph(self._lines), classes="dialog")

    def _lines(self, width: int) -> list[Line]:
        text = wrapped(self._text, width)[: max(self.app.size.height - 8, 1)]
        choices = self._choices | {"escape": "cancel" if self._choices else "close"}
        return [*wrapped(self._title, width, "bold")[:2], *text, [], choices_line(choices)]


class Listing(Dialog[str]):
    """A table to scroll through. Answers with whichever of `keys` is pressed."""

    def __init__(self, rows: Callable[[int], Rows], keys: Collection[str], classes: str = "") -> None:
        super().__init__({key: key for key in keys}, classes)
        self._table = Table(rows, framed=False)

    def compose(self) -> ComposeResult:
        yield Container(self._table, classes="dialog list")

    def scopes(self) -> dict[str, DOMNode]:
        return super().scopes() | {"list": self._table}


class _Typing(Dialog[T]):
    """Has a line to type in, whose first text is replaced by typing."""

    def __init__(self, value: str = "", placeholder: str = "") -> None:
        super().__init__()
        self._field = Input(value, placeholder, compact=True, select_on_focus=False)
        self._field.cursor_blink = False  # it would keep the link busy

    def on_mount(self) -> None:
        self._field.select_all()

    async def press(self, key: events.Key) -> None:
        if key.is_printable:
            self._field.replace(key.character or "", *self._field.selection)
        elif key.key == "enter":
            await self.submit(self._field.value.strip())
        elif key.key in _EDITING and not self.action_of(key):
            await self._field.run_action(_EDITING[key.key])
        else:
            await super().press(key)

    async def submit(self, text: str) -> None:
        raise NotImplementedError


class Prompt(_Typing[str]):
    """Stays open until `check` accepts the text, which it does by not raising `Refusal`."""

    def __init__(self, title: str, text: str, check: Callable[[str], object], value: str = "") -> None:
        super().__init__(value)
        self._check, self._error = check, ""
        self._heading = Paragraph(lambda width: [[Span(title, "bold")], *wrapped(text, width, "muted"), []])
        keys = choices_line({"enter": "apply", "escape": "cancel"})
        self._ending = Paragraph(lambda width: [*wrapped(self._error, width, "bad")[:3], [], keys])

    def compose(self) -> ComposeResult:
        yield Container(self._heading, self._field, self._ending, classes="dialog")

    async def submit(self, text: str) -> None:
        try:
            self._check(text)
        except Refusal as error:
            self._error = str(error)
            self._ending.refresh(layout=True)
        else:
            self.close(text)


class Filter(_Typing[str]):
    """A line at the foot of the screen. `typed` gets its text at each key, for the page behind to show."""

    CLICK_BESIDE = "enter"  # a click on what was found keeps the filter

    def __init__(self, value: str, typed: Callable[[str], None]) -> None:
        super().__init__(value, "type to filter; enter keeps it, esc clears it")
        self._typed = typed

    def compose(self) -> ComposeResult:
        yield self._field

    def redraw(self) -> None:
        self._typed(self._field.value)

    async def submit(self, text: str) -> None:
        self.close(self._field.value)


class Item(NamedTuple, Generic[T]):
    value: T
    cells: Sequence[Line]


class Picker(_Typing[T]):
    """Typing narrows the list. `typed` may offer further items for the text, such as paths that begin so."""

    def __init__(
        self,
        title: str,
        columns: Sequence[Column],
        find: Callable[[], list[Item[T]]],
        *,
        hint: str = "type to filter",
        typed: Callable[[str], list[Item[T]]] = lambda text: [],
    ) -> None:
        super().__init__(placeholder=hint)
        self._title, self._columns, self._find, self._typed = title, columns, find, typed
        self._items: list[Item[T]] | None = None
        self._shown: list[Item[T]] = []
        self._shown_for: str | None = None
        self.table = Table(self._rows, selects=True, framed=False)

    def compose(self) -> ComposeResult:
        heading = Paragraph(lambda _: [[Span(self._title, "bold")]])
        yield Container(heading, self._field, self.table, classes="dialog list")

    def on_mount(self) -> None:
        self._search = self.run_worker(self._look())

    async def _look(self) -> None:
        self._items, self._shown_for = await asyncio.to_thread(self._find), None
        self.redraw()

    def scopes(self) -> dict[str, DOMNode]:
        return super().scopes() | {"list": self.table}

    async def press(self, key: events.Key) -> None:
        """Typing and leaving need not wait for the list, which a large folder may take seconds to give."""
        if key.key in ("enter", "up", "down", "pageup", "pagedown", "home", "end"):
            await self._search.wait()
        await super().press(key)

    def redraw(self) -> None:
        if (text := self._field.value.strip()) != self._shown_for:
            listed = [item for item in self._items or [] if _matches(item, text)]
            known = {item.value for item in listed}
            self._shown = listed + [item for item in self._typed(text) if item.value not in known]
            self._shown_for, self.table.cursor = text, 0
        super().redraw()

    def _rows(self, width: int) -> Rows:
        empty = "looking …" if self._items is None else "nothing matches" if self._items else "none found"
        keys = choices_line({"enter": "choose", "escape": "cancel"})
        return Rows("", self._columns, len(self._shown), lambda index: self._shown[index].cells, empty, keys)

    async def submit(self, text: str) -> None:
        if self._shown:
            self.close(self._shown[self.table.cursor].value)


def _matches(item: Item[T], text: str) -> bool:
    shown = " ".join(span.text for cell in item.cells for span in cell).lower()
    return all(word in shown or word in shown.replace(",", "") for word in text.lower().split())
