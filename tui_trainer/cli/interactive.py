"""Runs the dashboard in a real terminal. Whatever becomes of either, a run in this process goes on."""

from __future__ import annotations

import contextlib
import gc
import locale
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tui_trainer.cli.output import complain, show
from tui_trainer.dashboard.app import Dashboard
from tui_trainer.dashboard.terminal.driver import RESTORE, Terminal
from tui_trainer.errors import Refusal
from tui_trainer.launch.local import LocalRun
from tui_trainer.launch.process.background import Tether
from tui_trainer.launch.process.capture import OutputCapture, keep_copy, point_at_nothing
from tui_trainer.launch.process.signals import SignalHandler
from tui_trainer.launch.process.terminal import taking
from tui_trainer.launch.summary import attach_hint, summary
from tui_trainer.run import garbage
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import left_by
from tui_trainer.run.read.reader import FolderLink, Link
from tui_trainer.run.read.sources import link_to, runs_at

# What only training needs is imported where it is used, so that `attach` starts sooner.
if TYPE_CHECKING:
    from tui_trainer.launch.resolve.claim import Claim
    from tui_trainer.launch.runner import Runner

_ROUND_SECONDS = 0.1
_FIRST_FRAME_SECONDS = 1.0
_STARTING_SECONDS = 3.0
_MOST_FROM_A_FOLDER = 6


class LocalHost:
    """Launches runs in this process, for the dashboard."""

    def __init__(self, capture: OutputCapture, signals: SignalHandler, tether: Tether | None) -> None:
        self.current: LocalRun | None = None
        self.earlier: dict[RunFolder, str] = {}  # the summaries of runs that gave way to another
        self.signals, self.tether = signals, tether
        self.drawn = threading.Event()
        self._capture = capture

    def launch(self, target: Path | None, *, fresh: bool = False) -> Link:
        from tui_trainer.launch.resolve.choosing import DEMO, NothingToTrain, Request, choose

        if self.current is not None:
            self.current.wait()
            if self.current.accepted:
                self.earlier[self.current.folder] = summary(self.current.folder, self.current.status())
        if target is None:
            request = Request([DEMO], fresh=True)
        elif target.is_dir() or target.suffix == ".pt":
            request = Request(resume=target)
        else:
            request = Request([target], fresh=fresh)
        chosen = choose(request)
        return FolderLink(chosen.folder) if isinstance(chosen, NothingToTrain) else self.start(chosen)

    def start(self, claim: Claim) -> Runner:
        from tui_trainer.launch.groups.group import start_runner

        # Loading torch holds the GIL so much that the first frame would take twice as long.
        self.current = runner = start_runner(
            claim, before_torch=lambda: self.drawn.wait(_FIRST_FRAME_SECONDS)
        )
        runner.connect(self.signals, self._capture)
        return runner

    def detach_refusal(self) -> str | None:
        return (
            None if self.tether else "a run that fit() started lives in its program, and cannot be detached"
        )


class _WatchedDashboard(Dashboard):
    def __init__(self, host: LocalHost, terminal: Terminal, *arguments: Any, **options: Any) -> None:
        super().__init__(host, *arguments, driver_class=terminal.driver_class(), **options)
        self._local, self._terminal = host, terminal

    def on_mount(self) -> None:  # Textual calls the base class's too
        self.set_interval(_ROUND_SECONDS, self._look_around)

    def on_ready(self) -> None:
        self.screen.call_after_refresh(self._local.drawn.set)
        self.set_timer(_STARTING_SECONDS, self._settle)

    def _settle(self) -> None:
        if self._local.current is None:  # an engine does this itself, once its job is built
            gc.freeze()  # a full collection would hold a key up for 50 ms
        garbage.collect_as_usual()

    def _look_around(self) -> None:
        signals = self._local.signals
        self._terminal.gone |= signals.hung_up
        ending = None if self._local.current is None else self._local.current.ending
        is_stuck = ending is not None and ending.ended_by == "stall"  # and holds its memory until we exit
        if self._terminal.gone or signals.leave is not None or is_stuck:
            self.exit()
        elif self._terminal.needs_repaint():
            self.action_repaint()


def attach_command(runs: Sequence[Path], *, read_only: bool, ascii_only: bool) -> int:
    first, *others = (folder for path in runs for folder in runs_at(path)[:_MOST_FROM_A_FOLDER])
    link = link_to(first, read_only=read_only)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Refusal("attach needs a terminal; `tui-trainer status` works without one")
    tether = Tether()  # `o` may start a run here
    with SignalHandler(restore=False) as signals:
        runner = run_dashboard(link, signals, tether, others, ascii_only=ascii_only)
        if runner is None:
            show(summary(link.folder, link.status()))
        return report(runner, signals)


def run_dashboard(
    subject: Claim | Link | None,
    signals: SignalHandler,
    tether: Tether | None,
    others: Sequence[RunFolder] = (),
    *,
    ascii_only: bool = False,
) -> LocalRun | None:
    """Returns the last run that trained in this process, once it is over."""
    terminal, capture = Terminal(keep_copy(0), keep_copy(1)), OutputCapture()
    point_at_nothing(0)  # the user's code must not take the dashboard's keys
    host = LocalHost(capture, signals, tether)
    host.current = subject if isinstance(subject, LocalRun) else None
    ascii_only |= "utf" not in locale.getpreferredencoding(False).lower()
    with capture, _no_debugger():
        with taking(terminal.screen, RESTORE):
            link = subject if isinstance(subject, Link | None) else host.start(subject)
            choice, crash = _show(_WatchedDashboard(host, terminal, link, others, ascii_only=ascii_only))
        runner = host.current
        if not terminal.close():
            point_at_nothing(capture.out, capture.err)
        point_at_nothing(terminal.keys, terminal.screen)
        if runner is not None and runner.ending is None:
            _go_on_without(runner, host, capture, choice, crash)
        elif crash is not None:
            capture.tell(crash)
    capture.release()
    if runner is not None:
        runner.wait()
        for folder, words in host.earlier.items():
            if folder != runner.folder or not runner.accepted:
                show(words)
    return runner


def _show(app: Dashboard) -> tuple[str | None, str | None]:
    """How the user left it, and its traceback if it raised."""
    try:
        choice, error = app.run(), app.crash
    except Exception as raised:
        choice, error = None, raised
    return choice, None if error is None else "".join(traceback.format_exception(error)).rstrip()


def _go_on_without(
    runner: LocalRun, host: LocalHost, capture: OutputCapture, choice: str | None, crash: str | None
) -> None:
    attach = attach_hint(runner.folder)
    if crash is not None:
        runner.warn(f"the dashboard failed, and training goes on without it:\n{crash}")
        capture.tell(
            f"{crash}\nThe dashboard failed. Training goes on: Ctrl+C saves and quits, and {attach} shows it."
        )
    elif choice == "detach" and host.tether is not None:
        capture.tell(f"{runner.folder} goes on training. Watch it with: {attach}")
        point_at_nothing(capture.out, capture.err)
        host.tether.cut()
    elif choice == "quit":  # while it was starting, or stuck in a step
        runner.quit_now("key")
    elif host.signals.leave is None:
        runner.warn("the terminal has gone, and training goes on without it")
    runner.supervise(host.signals)


def report(runner: LocalRun | None, signals: SignalHandler) -> int:
    """What the closed dashboard no longer shows. Returns the exit code."""
    if runner is None or runner.ending is None:
        return 0 if signals.leave is None else left_by(signals.leave).exit_code
    ending = runner.ending
    if runner.trace is not None:
        complain(runner.trace)
    if runner.accepted:
        show(summary(runner.folder, runner.status()))
    elif ending.state == "interrupted":
        show(ending.reason)
    if ending.state == "failed":
        complain(f"error: {ending.reason}")
    return ending.exit_code


@contextlib.contextmanager
def _no_debugger() -> Iterator[None]:
    """The dashboard has the keyboard."""
    previous = sys.breakpointhook
    sys.breakpointhook = lambda *_, **__: complain("breakpoint() was passed over: it works with --headless")
    try:
        yield
    finally:
        sys.breakpointhook = previous
