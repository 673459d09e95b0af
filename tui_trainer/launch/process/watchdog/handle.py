"""A rank's end of its watchdog."""

import contextlib
import gc
import os
import select
import socket
import sys
import threading
import traceback
from collections.abc import Callable

import msgspec

from tui_trainer.config import Config
from tui_trainer.launch.process import background, terminal
from tui_trainer.launch.process.children import start_python
from tui_trainer.launch.process.watchdog.judge import work_of
from tui_trainer.launch.process.watchdog.messages import PULSE_SECONDS, Orders, Pulse
from tui_trainer.run import linux, traces
from tui_trainer.run.outcome import LEFT
from tui_trainer.run.stacks import Frames
from tui_trainer.run.vitals import Stall, Vitals

_IDLE_SECONDS = 2.0  # before the process loads anything, so that a short launch hardly pays for it


class Watchdog:
    """Make it on the engine's thread. It raises OSError if the process cannot be started."""

    def __init__(
        self,
        vitals: Vitals,
        config: Config,
        rank: int,
        read: Callable[[], Pulse],
        *,
        events: list[str],
        on_stall: Callable[[Stall | None], None] | None = None,
    ) -> None:
        """It sends word of these `events`. With `on_stall` it judges, and gives None when one ends."""
        self.vitals, self._read, self._on_stall = vitals, read, on_stall
        self._engine, self._unsent = threading.get_ident(), b""
        self._sending, self._is_closed = threading.Lock(), False
        settings = config.settings
        quits = settings.stall.action == "quit"
        with contextlib.ExitStack() as undo:
            trace = undo.enter_context(traces.tracing(lambda: vitals.trace(rank)))
            tripwire = undo.enter_context(linux.tripwire(LEFT)) if quits else None
            self._line, theirs = socket.socketpair()
            undo.enter_context(self._line)
            with theirs:
                shared = [descriptor for descriptor in (trace, tripwire) if descriptor is not None]
                shared += background.tethers  # so that the shell waits until it has its terminal back
                process = start_python(f"{__package__}.process", theirs.fileno(), shared, _IDLE_SECONDS)
            undo.callback(process.wait)
            undo.callback(process.kill)
            orders = Orders(
                launch=vitals.launch,
                rank=rank,
                pid=os.getpid(),
                engine=self._engine,
                trace=trace,
                tripwire=tripwire,
                judges=on_stall is not None,
                after_seconds=None if (after := settings.stall.after_minutes) == "auto" else 60 * after,
                quits=quits,
                urls=settings.notify.urls,
                events=events,
                secrets={_valid(value): marker for value, marker in config.redact.markers.items()},
            )
            self._line.sendall(msgspec.json.encode(orders) + b"\n")
            self.pulse()
            self._thread = threading.Thread(target=self._work, name="pulse", daemon=True)
            self._thread.start()
            self._undo = undo.pop_all()

    def pulse(self) -> None:
        """Never waits. Call it when the state changes, as the GIL may be gone before the next one is due."""
        with self._sending, contextlib.suppress(OSError):
            pulse, threads = self._read(), _threads()
            pulse.folder = os.fsencode(self.vitals.folder.last_seen)
            pulse.terminal = terminal.taken()
            pulse.frames = threads.get(self._engine, [])
            pulse.work = work_of(pulse.frames, threads.values())
            if self._unsent:
                self._send()
            self._unsent = self._unsent or msgspec.json.encode(pulse) + b"\n"
            self._send()

    def close(self) -> None:
        with self._sending:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            with contextlib.suppress(OSError):
                self._line.shutdown(socket.SHUT_RD)  # which wakes the thread, and tells the process nothing
            self._thread.join()
            self._undo.close()
            self._read, self._on_stall = Pulse, None  # or a closed dashboard would keep the model

    def _send(self) -> None:
        self._unsent = self._unsent[self._line.send(self._unsent, socket.MSG_DONTWAIT) :]

    def _work(self) -> None:
        waiting, heard = select.poll(), b""
        waiting.register(self._line, select.POLLIN)
        with contextlib.suppress(OSError):
            while not self._is_closed:
                if not waiting.poll(1000 * PULSE_SECONDS):
                    self.pulse()
                elif data := self._line.recv(1 << 16):
                    *lines, heard = (heard + data).split(b"\n")
                    for line in lines:
                        self._tell(msgspec.json.decode(line, type=Stall | None))
                else:
                    break
        if not self._is_closed:  # someone has killed the watchdog, so nobody would take back its word
            with contextlib.suppress(OSError):
                self.vitals.file("note-0").unlink()
            self._tell(None)

    def _tell(self, stall: Stall | None) -> None:
        if self._on_stall is not None:
            self._on_stall(stall)


def _threads() -> dict[int, Frames]:
    # Python before 3.12 can deadlock if it collects garbage within this call.
    if holds_back := sys.version_info < (3, 12) and gc.isenabled():
        gc.disable()
    innermost = sys._current_frames()
    if holds_back:
        gc.enable()
    del innermost[threading.get_ident()]  # this frame would hold itself, and with it the engine's tensors
    return {
        thread: [
            _valid(f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}")
            for frame, line in traceback.walk_stack(last)
        ][::-1]
        for thread, last in innermost.items()
    }


def _valid(words: str) -> str:
    """A path may have bytes that are no text, which JSON cannot hold."""
    return words.encode(errors="backslashreplace").decode()
