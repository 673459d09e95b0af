"""Textual on a terminal that may stall, vanish or send garbage, while descriptors 0 to 2 lead elsewhere."""

import codecs
import contextlib
import os
import select
import signal
import sys
import termios
from typing import Any

from textual._xterm_parser import XTermParser
from textual.app import App
from textual.drivers.linux_driver import LinuxDriver

from tui_trainer.run.nonblocking import BackgroundWriter, write_unless_stalled

_BACKLOG_BYTES = 1 << 17
_LONGEST_MODE_SWITCH = 32  # characters; anything longer is drawing, which a repaint replaces
# Ends a half-sent sequence, and undoes colours, mouse and focus reports, paste, keyboard and screen modes.
RESTORE = (
    b"\x18\x1b[0m\x1b[?2026l\x1b[?1000l\x1b[?1003l\x1b[?1015l\x1b[?1006l\x1b[?1016l\x1b[?1004l\x1b[?2004l"
    b"\x1b[?2048l\x1b[?7h\x1b[<u\x1b[?1049l\x1b[?25h"
)
# A terminal sends a sequence in one piece, so a lone escape is the key. Textual would wait 100 ms for more.
_ESCAPE_SECONDS = 0.01  # as in tmux
_ESCAPE, _ESCAPE_KEY = b"\x1b", b"\x1b[27u"  # the key as kitty spells it, which begins no other sequence
_DRIVER_SIGNALS = (signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH)


class Terminal:
    """The file that Textual draws on. Writing never waits: on a stalled link frames are dropped."""

    def __init__(self, keys: int, screen: int) -> None:
        """Takes the descriptors to read from and to write to."""
        self.keys, self.screen = keys, screen
        self.gone = False
        self._writer = BackgroundWriter()
        self._dropped = False

    def write(self, text: str) -> None:
        if len(text) > _LONGEST_MODE_SWITCH and (self._dropped or self._writer.backlog > _BACKLOG_BYTES):
            self._dropped = True
        else:
            self._writer.write(self.screen, text.encode(errors="replace"))

    def flush(self) -> None:
        pass

    def needs_repaint(self) -> bool:
        """True once, when a stalled link has caught up."""
        caught_up = self._dropped and not self._writer.backlog
        self._dropped &= not caught_up
        return caught_up

    def close(self) -> bool:
        """False if the terminal is gone or stalled, so that printing to it is useless or would hang."""
        for number in _DRIVER_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        caught_up = self._writer.close()
        if not caught_up:
            # Frames that were never shown make room, so that the terminal is usable once the link is back.
            with contextlib.suppress(termios.error):
                termios.tcflush(self.screen, termios.TCOFLUSH)
                for action in (termios.TCOOFF, termios.TCOON):  # which wakes a write that is waiting
                    termios.tcflow(self.screen, action)
            write_unless_stalled(self.screen, RESTORE)
        return caught_up and not self.gone

    def driver_class(self) -> type[LinuxDriver]:
        return type("Driver", (_Driver,), {"terminal": self})


class _Driver(LinuxDriver):
    terminal: Terminal

    def __init__(self, app: App[Any], **options: Any) -> None:
        super().__init__(app, **options)
        self._file = self.terminal  # type: ignore[assignment]
        self.fileno, self.input_tty = self.terminal.keys, True
        # Textual would swap in streams that have no descriptor, which breaks child processes.
        app._capture_stdout, app._capture_stderr = sys.stdout, sys.stderr  # type: ignore[assignment]

    def _get_terminal_size(self) -> tuple[int, int]:
        try:
            columns, rows = os.get_terminal_size(self.terminal.screen)
        except OSError:
            columns = rows = 0
        return columns or 80, rows or 24

    def _sigcont_application(self, *_: object) -> None:
        """A hang-up sends SIGCONT too, and must not start the screen a second time."""
        if self._must_signal_resume:
            super()._sigcont_application()

    def run_input_thread(self) -> None:
        parser, decoder = XTermParser(), codecs.getincrementaldecoder("utf-8")("ignore")
        while not self.exit_event.is_set():
            if select.select([self.fileno], [], [], 0.1)[0]:
                try:
                    data = os.read(self.fileno, 4096)
                except BlockingIOError:
                    continue
                except OSError:
                    data = b""
                if not data:
                    self.terminal.gone = True
                    return
                if data == _ESCAPE and not select.select([self.fileno], [], [], _ESCAPE_SECONDS)[0]:
                    data = _ESCAPE_KEY
                for message in parser.feed(text) if (text := decoder.decode(data)) else ():
                    self.process_message(message)
            for message in parser.tick():
                self.process_message(message)
