"""The line that answers a key: first that something was asked for, and then what happened."""

import time

from tui_trainer.dashboard.lines import Line, Span
from tui_trainer.run.commands import Command
from tui_trainer.run.status import Status

_SHOWN_SECONDS = 6.0
_EAGER_SECONDS = 2.0


class Notices:
    def __init__(self) -> None:
        self.pending: dict[str, Command] = {}
        self._latest: Line = []
        self._until = self._asked = 0.0

    def ask(self, command: Command) -> None:
        self.pending[command.id] = command
        self._latest, self._asked = [], time.monotonic()

    def tell(self, text: str, seconds: float = _SHOWN_SECONDS) -> None:
        self._show([Span("• ", "accent"), Span(text)] if text else [], seconds)

    def refuse(self, text: str) -> None:
        self._show([Span("✗ ", "bold bad"), Span(text, "bad")])

    def settle(self, status: Status) -> None:
        for answer in status.answers:
            if self.pending.pop(answer.id, None) is None:
                continue
            if answer.ok:
                self._show([Span("✓ ", "bold good"), Span(answer.text or answer.command, "good")])
            else:
                self.refuse(f"{answer.command}: {answer.text}")
        if self.pending and not status.live:
            self.refuse(f"{self._waiting()}: not carried out, as the run is {status.state}")
            self.pending.clear()

    @property
    def eager(self) -> bool:
        """Whether an answer is likely at any moment, and worth looking for often."""
        return bool(self.pending) and time.monotonic() - self._asked < _EAGER_SECONDS

    def line(self) -> Line:
        if self._latest and time.monotonic() < self._until:
            return self._latest
        if self.pending:
            return [Span("○ ", "warning"), Span(f"asked: {self._waiting()} …", "warning")]
        return []

    def _waiting(self) -> str:
        return ", ".join(map(str, self.pending.values()))

    def _show(self, line: Line, seconds: float = _SHOWN_SECONDS) -> None:
        self._latest, self._until = line, time.monotonic() + seconds
