"""Our driver against the installed Textual. `tests/faults/test_terminal.py` has the faults of a terminal."""

import fcntl
import inspect
import os
import struct
import sys
import termios
from pathlib import Path

import pytest
from textual.drivers.linux_driver import LinuxDriver
from textual.widgets import Static

from tui_trainer.dashboard.terminal.app import TerminalApp
from tui_trainer.dashboard.terminal.driver import Terminal, _Driver


@pytest.mark.parametrize("name", ["_get_terminal_size", "_sigcont_application", "run_input_thread"])
def test_what_we_override_is_still_called(name):
    assert name in vars(_Driver) and f"self.{name}" in inspect.getsource(LinuxDriver)


@pytest.mark.parametrize(
    ("pieces", "patience", "key"), [([b"\x1b"], 0, "escape"), ([b"\x1b", b"[A"], 600, "up")]
)
def test_a_lone_escape_need_not_wait_for_textual(monkeypatch, pieces, patience, key):
    user, ours = os.openpty()
    read, rest = os.read, pieces[1:]

    def read_and_send_the_rest(descriptor, size):
        data = read(descriptor, size)
        if descriptor == ours and rest:
            os.write(user, rest.pop())
        return data

    class Waiting(TerminalApp):
        def on_ready(self):
            os.write(user, pieces[0])
            self.set_timer(60, self.exit)

        def on_key(self, event):
            self.exit(event.key)

    monkeypatch.setattr(os, "read", read_and_send_the_rest)
    monkeypatch.setattr("textual.constants.ESCAPE_DELAY", 600)
    monkeypatch.setattr("tui_trainer.dashboard.terminal.driver._ESCAPE_SECONDS", patience)
    with Path(os.devnull).open("wb") as screen:
        terminal = Terminal(ours, screen.fileno())
        assert Waiting(driver_class=terminal.driver_class()).run() == key
        terminal.close()
    os.close(user)
    os.close(ours)


def test_an_app_runs_on_our_descriptors_and_sends_only_what_changed():
    user, ours = os.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 3, 21, 0, 0))
    stdout = sys.stdout

    class Counting(TerminalApp):
        def compose(self):
            yield Static("pressed: nothing")

        def on_ready(self):
            self.call_after_refresh(os.write, user, b"s")

        def on_key(self, event):
            self.query_one(Static).update(f"pressed: {event.key * 7}")
            self._driver._sigcont_application()  # as after a hang-up, which must start nothing again
            result = (tuple(self.size), sys.stdout is stdout)
            self.query_one(Static).call_after_refresh(self.exit, result)

    terminal = Terminal(ours, ours)
    assert Counting(driver_class=terminal.driver_class()).run() == ((21, 3), True)
    assert terminal.close()
    os.close(ours)
    with open(user, "rb", buffering=0) as screen:  # noqa: PTH123
        sent = b""
        while b"\x1b[?1049l" not in sent:  # back to the shell's screen
            sent += screen.read(1 << 16)
    assert (sent.count(b"\x1b[?1049h"), sent.count(b"pressed:"), sent.count(b"sssssss")) == (1, 1, 1)
