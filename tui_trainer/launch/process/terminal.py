"""What a watchdog needs to give the terminal back, should its process die under the dashboard."""

import contextlib
import os
import termios
from collections.abc import Iterator

from msgspec import Struct

from tui_trainer.run.text import printable


class Taken(Struct, frozen=True):
    path: str  # an open descriptor would hold the terminal after a detach
    modes: list[int]  # as `termios` had them before, with `keys`
    keys: list[int]
    restore: bytes

    def give_back(self, words: str) -> None:
        """Never waits."""
        with contextlib.suppress(OSError, termios.error), contextlib.ExitStack() as stack:
            screen = os.open(self.path, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
            stack.callback(os.close, screen)
            settings: list[int | list[int]] = [*self.modes, self.keys]
            termios.tcsetattr(screen, termios.TCSANOW, settings)
            os.write(screen, self.restore + f"{printable(words)}\n".encode(errors="backslashreplace"))
            termios.tcflush(screen, termios.TCIFLUSH)  # reports of the mouse


_taken: list[Taken] = []


def taken() -> Taken | None:
    return next(iter(_taken), None)


@contextlib.contextmanager
def taking(screen: int, restore: bytes) -> Iterator[None]:
    """Enter it before the terminal's modes change. Writing `restore` undoes the dashboard's own."""
    with contextlib.suppress(OSError, termios.error):
        *modes, keys = termios.tcgetattr(screen)
        keys = [key if isinstance(key, int) else ord(key) for key in keys]
        _taken.append(Taken(os.ttyname(screen), modes, keys, restore))
    try:
        yield
    finally:
        _taken.clear()


os.register_at_fork(after_in_child=_taken.clear)
