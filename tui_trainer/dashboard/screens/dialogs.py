"""Small windows over a screen: a question, a line to type, a list to pick from."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Generic, NamedTuple, TypeVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.screen import ModalScreen
from textual.widgets import Input

from tui_trainer.dashboard.actions import bindings, key_name
from tui_trainer.dashboard.lines import Line, Span, gap, joined, wrapped
from tui_trainer.dashboard.widgets.panel import Panel
from tui_trainer.dashboard.widgets.table import Column, ListKeys, Rows, Table
from tui_trainer.errors import Refusal

T = TypeVar("T")


def choices_line(choices: dict[str, str]) -> Line:
    hints = (
        [Span(f" {key_name(key)} ", "bold accent selected", key), Span(f" {text}", "", key)]
        for key, text in choices.items()
    )
    return joined(hints, gap(2))


class _OrderedInput(Input):
    """Textual takes letters at once and bindings later, so in a burst backspace would hit the wrong one."""

    _ACTIONS: ClassVar = {binding.key: binding.action for binding in Binding.make_bindings(Input.BINDINGS)}

    async def on_key(self, event: events.Key) -> None:
        if event.key in self._ACTIONS:
            event.stop()
            await self.run_action(self._ACTIONS[event.key])


def text_field(value: str = "", placeholder: str = "") -> Input:
    field = _OrderedInput(value, placeholder, compact=True)
    field.cursor_blink = False  # it would keep the link busy
    return field


class Dialog(ModalScreen[T | None]):
    """Escape, or a click beside it, closes it without an answer."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "cancel", priority=True)]

    def on_mount(self) -> None:
        for field in self.query(Input):
            self.set_focus(field)  # now, for what has been typed ahead

    def action_cancel(self) -> None:
        self.close(None)

    def close(self, answer: T | None) -> None:
        if self.is_active:  # keys may come faster than the screen goes
            self.dismiss(answer)

    def on_click(self, event: events.Click) -> None:
        if not self.query_one(".dialog").region.contains_point(event.screen_offset):
            self.close(None)


class Text(Panel):
    """As high as its lines."""

    def __init__(self, lines: Callable[[int], list[Line]]) -> None:
        super().__init__(lambda width, _: lines(width))
        self._make_lines = lines

    def get_content_height(self, container: object, viewport: object, width: int) -> int:
        return len(self._make_lines(width))


class Question(Dialog[str]):
    """Answers with the key of a choice."""

    def __init__(self, title: str, text: str, choices: dict[str, str]) -> None:
        super().__init__()
        self._title, self._text, self._choices = title, text, choices

    def compose(self) -> ComposeResult:
        with Container(classes="dialog"):
            yield Text(self._lines)

    def _lines(self, width: int) -> list[Line]:
        text = wrapped(self._text, width)[: max(self.app.size.height - 8, 1)]
        choices = self._choices | {"escape": "cancel" if self._choices else "close"}
        return [*wrapped(self._title, width, "bold")[:2], *text, [], choices_line(choices)]

    def on_key(self, event: events.Key) -> None:
        if event.key in self._choices:
            event.stop()
            self.close(event.key)
        elif event.key == "n" or (event.key == "enter" and not self._choices):
            event.stop()
            self.close(None)


class Prompt(Dialog[str]):
    """Stays open until `check` accepts the text, which it does by not raising `Refusal`."""

    def __init__(self, title: str, text: str, check: Callable[[str], object], value: str = "") -> None:
        super().__init__()
        self._title, self._text, self._check, self._value = title, text, check, value
        self._error = ""

    def compose(self) -> ComposeResult:
        with Container(classes="dialog"):
            yield Text(lambda width: [[Span(self._title, "bold")], *wrapped(self._text, width, "muted"), []])
            yield text_field(self._value)
            yield Text(self._ending)

    def _ending(self, width: int) -> list[Line]:
        return [
            *wrapped(self._error, width, "bad")[:3],
            [],
            choices_line({"enter": "apply", "escape": "cancel"}),
        ]

    def on_input_submitted(self, event: Input.Submitted) -> None:
        try:
            self._check(event.value.strip())
        except Refusal as error:
            self._error = str(error)
            ending = self.query(Text).last()
            ending.refresh(layout=True).redraw()
        else:
            self.close(event.value.strip())


class Item(NamedTuple, Generic[T]):
    value: T
    cells: Sequence[Line]


class Picker(ListKeys, Dialog[T]):
    """Typing narrows the list. `typed` may offer further items for the text, such as paths that begin so."""

    BINDINGS: ClassVar[list[BindingType]] = [*bindings("list")]

    def __init__(
        self,
        title: str,
        columns: Sequence[Column],
        find: Callable[[], list[Item[T]]],
        *,
        hint: str = "type to filter",
        typed: Callable[[str], list[Item[T]]] = lambda text: [],
    ) -> None:
        super().__init__()
        self._title, self._columns, self._find, self._hint, self._typed = title, columns, find, hint, typed
        self._items: list[Item[T]] | None = None
        self._shown: list[Item[T]] = []
        self._entered = False
        self.table = Table(self._rows, selects=True, framed=False)

    def compose(self) -> ComposeResult:
        with Container(classes="dialog list"):
            yield Text(lambda _: [[Span(self._title, "bold")]])
            yield text_field(placeholder=self._hint)
            yield self.table

    def on_mount(self) -> None:
        self.run_worker(lambda: self.app.call_from_thread(self._found, self._find()), thread=True)

    def _found(self, items: list[Item[T]]) -> None:
        self._items = items
        if self.is_active:
            self.on_input_changed()
            if self._entered:
                self.on_input_submitted()

    def _rows(self, width: int) -> Rows:
        empty = "looking …" if self._items is None else "nothing matches" if self._items else "none found"
        keys = choices_line({"enter": "choose", "escape": "cancel"})
        return Rows("", self._columns, len(self._shown), lambda index: self._shown[index].cells, empty, keys)

    def on_input_changed(self) -> None:
        text = self.query_one(Input).value.strip()
        listed = [item for item in self._items or [] if _matches(item, text)]
        known = {item.value for item in listed}
        self._shown = listed + [item for item in self._typed(text) if item.value not in known]
        self.table.cursor = 0
        self.table.redraw()

    def on_input_submitted(self) -> None:
        self._entered = self._items is None
        if self._shown and not self._entered:
            self.close(self._shown[self.table.cursor].value)


def _matches(item: Item[T], text: str) -> bool:
    shown = " ".join(span.text for cell in item.cells for span in cell).lower()
    return all(word in shown or word in shown.replace(",", "") for word in text.lower().split())
