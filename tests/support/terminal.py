"""A shell in a real pseudo-terminal, and the screen that a person would see there."""

import contextlib
import fcntl
import os
import re
import select
import shlex
import struct
import termios
import threading

import psutil
import pyte

from tests.support.process import COMMAND, wait_for

PROMPT = "shell>"
# The alternate screen, and reports of the mouse, the focus and pasting.
_DASHBOARD_MODES = {1049, 1000, 1003, 1006, 1015, 1004, 2004}
_UNKNOWN_TO_PYTE = re.compile(rb"\x1b\[[<>=][0-9;]*[a-z]|\x1b\[\?[0-9]+\$p")


class _Screen(pyte.Screen):
    def set_mode(self, *modes, **options):
        self._switch(modes)
        super().set_mode(*modes, **options)

    def reset_mode(self, *modes, **options):
        self._switch(modes)
        super().reset_mode(*modes, **options)

    def _switch(self, modes):
        if 1049 in modes:  # pyte has no second screen
            self.erase_in_display(2)
            self.cursor_position()


class Terminal:
    def __init__(self, cli, columns=100, rows=30):
        """What it starts ends with `cli`."""
        self._master, self._slave = os.openpty()
        fcntl.ioctl(self._slave, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        self._settings = termios.tcgetattr(self._slave)
        self._screen = _Screen(columns, rows)
        self._stream = pyte.ByteStream(self._screen)
        self._reading = threading.Lock()
        self._closed = self._stalled = False
        self._commands = 0
        self.received = b""
        self.shell = cli.start(
            program=("bash", "--norc", "--noprofile", "--noediting", "-i"),
            env=os.environ | {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8", "PS1": PROMPT, "HISTFILE": ""},
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._slave),
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self.wait_for(PROMPT)

    def run(self, *words, program=(COMMAND,)):
        self._commands += 1
        line = shlex.join([*program, *map(str, words)])
        self.press(f'printf "\\033[H\\033[2J"; {line}; echo "exit code $? of command {self._commands}."\n')

    def press(self, keys):
        os.write(self._master, keys if isinstance(keys, bytes) else keys.encode())

    @property
    def text(self):
        with self._reading:
            return "\n".join(row.rstrip() for row in self._screen.display)

    def wait_for(self, pattern):
        """Returns the match of a regular expression on the screen."""
        looked_at = None

        def found():
            nonlocal looked_at
            if looked_at != (looked_at := len(self.received)):
                return re.search(pattern, self.text)
            return None

        try:
            return wait_for(found, repr(pattern))
        except AssertionError as error:
            raise AssertionError(f"{error} on this screen:\n{self.text}") from None

    def foreground(self):
        """The process that the shell is waiting for."""
        return psutil.Process(os.tcgetpgrp(self._master))

    def exit_code(self):
        """Waits until the shell is back."""
        return int(self.wait_for(rf"exit code (\d+) of command {self._commands}\.")[1])

    def assert_restored(self):
        assert termios.tcgetattr(self._slave) == self._settings
        assert not {mode << 5 for mode in _DASHBOARD_MODES} & self._screen.mode  # as pyte numbers them
        assert not self._screen.cursor.hidden

    def stall(self):
        """Nothing more is read, and the buffers are as full as they get after a while on a stalled link."""
        with self._reading:
            self._stalled = True
        filler = os.open(os.ttyname(self._slave), os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
        while select.select([], [filler], [], 0.3)[1]:
            with contextlib.suppress(BlockingIOError):
                os.write(filler, b"\0" * 256)
        os.close(filler)

    def recover(self):
        self._stalled = False

    def hang_up(self):
        """As when the window is closed."""
        if not self._closed:
            self._closed = True
            self._reader.join()
            os.close(self._master)
            os.close(self._slave)

    def _read(self):
        while not self._closed:
            if select.select([] if self._stalled else [self._master], [], [], 0.05)[0]:
                with self._reading:
                    if not self._stalled:
                        data = os.read(self._master, 1 << 16)
                        self._stream.feed(_UNKNOWN_TO_PYTE.sub(b"", data))
                        self.received += data
