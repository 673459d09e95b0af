"""`run`: watches a script's own loop."""

import contextlib
import math
import os
import select
import shutil
import signal
import termios
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tui_trainer.cli.arguments import WatchFlags
from tui_trainer.cli.training import detach, on_terminal
from tui_trainer.errors import Refusal
from tui_trainer.launch.process.background import Tether
from tui_trainer.launch.process.signals import SignalHandler
from tui_trainer.launch.summary import summary
from tui_trainer.launch.watched.run import WatchedRun
from tui_trainer.run.folder import RunFolder
from tui_trainer.sinks.console import Console

_ROUND_SECONDS = 0.05
_STARTING_SECONDS = 20.0  # that `--detach` waits for a first step, to show a failure before it


def run_command(command: Sequence[str], flags: WatchFlags) -> int:
    if not command:
        raise Refusal("give the command that trains, as in: tui-trainer run python train.py")
    if shutil.which(command[0]) is None:
        hint = f"; try: tui-trainer run python {command[0]}" if Path(command[0]).is_file() else ""
        raise Refusal(f"{command[0]} is not a program{hint}")
    if flags.save_every is not None and not 0 < flags.save_every < math.inf:
        raise Refusal(f"--save-every takes minutes above 0, not {flags.save_every:g}")

    def headless(while_training: Callable[[RunFolder], None] = lambda _: None) -> int:
        began = time.monotonic()

        def each_round() -> None:
            if run.has_trained or time.monotonic() - began > _STARTING_SECONDS:
                while_training(run.folder)

        with SignalHandler(restore=False) as signals:
            run, console = _start(command, flags, signals, under_dashboard=False)
            signals.stop_together()
            run.supervise(signals, each_round)
            if run.has_trained:
                while_training(run.folder)
            return _report(run, console)

    has_screen = not flags.headless and on_terminal()
    if flags.detach:
        return detach(headless, has_screen=has_screen, ascii_only=flags.ascii)
    return _with_dashboard(command, flags) if has_screen else headless()


def _start(
    command: Sequence[str], flags: WatchFlags, signals: SignalHandler, *, under_dashboard: bool
) -> tuple[WatchedRun, Console]:
    console = Console(2, 2)  # the standard output is the script's alone

    def tell(words: str) -> None:
        console.write_line(f"{run.script.line_break() if run.script else ''}tui-trainer: {words}")

    run = WatchedRun(command, tell, flags.name, flags.run_dir, flags.save_every)
    signals.pass_to(run.pass_signal)
    run.start(under_dashboard=under_dashboard)
    if signals.leave is not None:  # it came before there was anyone to tell
        run.pass_signal(signal.Signals[signals.leave])
    return run, console


def _with_dashboard(command: Sequence[str], flags: WatchFlags) -> int:
    """Until its first step the script has the terminal, for its questions, its downloads and its errors."""
    tether = Tether()
    with SignalHandler(restore=False) as signals:
        run, console = _start(command, flags, signals, under_dashboard=True)
        from tui_trainer.cli.interactive import report, run_dashboard  # it loads while the script does

        settings = termios.tcgetattr(0)
        while run.ending is None and (not run.has_trained or signals.leave or signals.hung_up):
            _pass_on_typing(run, settings)
        _set_terminal(settings)
        if not run.has_trained or signals.leave or signals.hung_up:
            run.wait()
            return _report(run, console)
        assert run.script is not None
        run.script.leave_terminal()
        run.tell = lambda _: None
        console.close()
        code = report(run_dashboard(run, signals, tether, ascii_only=flags.ascii), signals)
    return code or (run.ending.exit_code if run.ending else 0)  # another run may have been opened since


def _pass_on_typing(run: WatchedRun, settings: list[Any]) -> None:
    if run.script is None or not _has_the_terminal():
        time.sleep(_ROUND_SECONDS)
        return
    with contextlib.suppress(OSError, termios.error):
        modes = settings[3] & ~termios.ECHO if run.script.hides_input else settings[3]
        _set_terminal([*settings[:3], modes, *settings[4:]])
        if select.select([0], [], [], _ROUND_SECONDS)[0]:
            run.script.type(os.read(0, 4096))


def _set_terminal(settings: list[Any]) -> None:
    with contextlib.suppress(termios.error):
        if termios.tcgetattr(0) != settings and _has_the_terminal():
            termios.tcsetattr(0, termios.TCSANOW, settings)


def _has_the_terminal() -> bool:
    """Reading it from the background would stop us."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return os.isatty(0)


def _report(run: WatchedRun, console: Console) -> int:
    assert run.ending is not None
    run.tell(summary(run.folder, run.status()))
    console.close()
    return run.ending.exit_code
