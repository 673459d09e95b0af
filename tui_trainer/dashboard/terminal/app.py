"""The base of our app, for what Textual offers no public way to do."""

from typing import Any, TypeVar

from textual._compositor import ChopsUpdate, LayoutUpdate
from textual.app import App
from textual.screen import Screen
from textual.widget import Widget
from textual.worker import WorkerFailed

from tui_trainer.dashboard.terminal.wire import Encoded, Wire

T = TypeVar("T")


class TerminalApp(App[T], inherit_bindings=False):
    def __init__(self, **options: Any) -> None:
        self._wire = Wire()
        super().__init__(**options)

    def _display(self, screen: Screen[Any], renderable: Any) -> None:
        if isinstance(renderable, ChopsUpdate | LayoutUpdate):
            renderable = Encoded(self._wire, renderable)
        super()._display(screen, renderable)

    def on_resize(self) -> None:
        """Also to the size that we had: the terminal may have shown something else in between."""
        self.action_repaint()

    def action_repaint(self) -> None:
        self._wire.forget()
        if self.screen_stack:
            self.screen.refresh()

    @property
    def awaits_layout(self) -> bool:
        """Whether the widgets' sizes may be out of date. A request for a layout travels as a message."""
        widgets = self.screen.walk_children(Widget, with_self=True)
        return self.screen.message_queue_size > 0 or any(widget._layout_required for widget in widgets)

    @property
    def crash(self) -> BaseException | None:
        """What ended the app, if anything did. Textual prints it rather than raising it."""
        return self._exception.error if isinstance(self._exception, WorkerFailed) else self._exception
