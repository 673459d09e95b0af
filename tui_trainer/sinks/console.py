"""The lines of a headless run, and on a terminal its progress bar."""

import locale
import os
import threading
import time

from tui_trainer.run import text
from tui_trainer.run.events import Event
from tui_trainer.run.nonblocking import BackgroundWriter
from tui_trainer.run.status import Status
from tui_trainer.run.text import timestamp

_BACKLOG_BYTES = 8 << 20
_QUIET_SECONDS = 30.0  # after which a log file gets a line of progress
_ERASE_LINE = b"\r\x1b[K"
_BAR_CELLS = 20


class Console:
    """All its methods return at once, from any thread."""

    def __init__(self, out: int, err: int) -> None:
        self._out, self._err = out, err
        self._on_terminal = os.isatty(out) and os.environ.get("TERM") != "dumb"
        self._writer = BackgroundWriter()
        self._lock = threading.Lock()
        self._bar: str | None = None  # on the screen now
        self._mid_line = False  # the user's code has begun a line, such as a debugger's prompt
        self._last_line = time.monotonic()
        self._last_step: int | None = None
        self._narrator = text.Narrator()

    def write_events(self, batch: list[Event]) -> None:
        width = (self._columns() - 1 if os.isatty(self._out) else text.WIDTH_IN_A_FILE) - len("00:00:00 ")
        for event in batch:
            if (told := self._narrator.describe(event, width)) is not None:
                level, words = told
                label = "" if level == "info" else f"{level}: "
                self.write_line(f"{timestamp(event)[11:]} {label}{words}", error=level != "info")

    def write_line(self, line: str, *, error: bool = False) -> None:
        data = _encoded(("\n" if self._mid_line else "") + text.printable(line) + "\n")
        self.pass_on(data, error=error)
        self._last_line = time.monotonic()

    def pass_on(self, data: bytes, *, error: bool) -> None:
        """What does not fit while the reader is stalled is still in `train.log`."""
        with self._lock:
            if self._writer.backlog < _BACKLOG_BYTES:
                self._erase_bar()
                self._writer.write(self._err if error else self._out, data)
                self._mid_line = not data.endswith(b"\n")

    def show_progress(self, status: Status) -> None:
        if not self._on_terminal:
            if status.state == "running" and time.monotonic() - self._last_line >= _QUIET_SECONDS:
                self.write_line(f"{time.strftime('%H:%M:%S')} {_progress(status)}")
            return
        words, width = text.printable(_progress(status)), self._columns() - 1
        bar = f"{_meter(status, min(_BAR_CELLS, width - len(words) - 3))}{words}"[:width]
        with self._lock:
            is_stuck = status.step == self._last_step and self._bar is None and status.state == "running"
            if bar != self._bar and not (self._mid_line or is_stuck or self._writer.backlog):
                self._writer.write(self._out, _ERASE_LINE + _encoded(bar))
                self._bar, self._last_step = bar, status.step

    def close(self) -> bool:
        """False if the reader is stalled."""
        with self._lock:
            self._erase_bar()
        return self._writer.close()

    def _erase_bar(self) -> None:
        if self._bar is not None:
            self._writer.write(self._out, _ERASE_LINE)
            self._bar = None

    def _columns(self) -> int:
        try:
            return os.get_terminal_size(self._out).columns or 80
        except OSError:
            return 80


def _encoded(words: str) -> bytes:
    return words.encode(locale.getpreferredencoding(False), errors="backslashreplace")


def _meter(status: Status, room: int) -> str:
    """It gives way to the words, in jumps, so that it does not flutter."""
    if not status.total_steps or status.state == "starting" or (cells := room // 10 * 10) <= 0:
        return ""
    filled = min(cells, cells * status.step // status.total_steps)
    return f"[{'#' * filled}{'.' * (cells - filled)}] "


def _progress(status: Status) -> str:
    if status.state == "starting" or status.of_sweep:
        return status.activity or "starting"
    parts = [f"step {status.step}" + (f"/{status.total_steps}" if status.total_steps else "")]
    if status.state == "paused" or status.stalled or status.activity:
        parts.append("stalled" if status.stalled else status.activity or "paused")
    parts.append(f"loss {text.number(status.metrics.get('train/loss'))}")
    if status.seconds_left is not None:
        parts.append(f"{text.duration(status.seconds_left)} left")
    parts.append(text.speed(status.samples_per_second, status.tokens_per_second))
    return "  ".join(filter(None, parts))
