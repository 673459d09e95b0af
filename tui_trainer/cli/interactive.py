"""Runs the dashboard in a real terminal. Whatever becomes of either, a run in this process goes on."""

from __future__ import annotations

import contextlib
import locale
import shlex
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tui_trainer.cli.output import complain, show
from tui_trainer.cli.reporting import report_launch, report_settled
from tui_trainer.dashboard.app import Dashboard
from tui_trainer.dashboard.terminal.driver import Terminal
from tui_trainer.errors import Refusal
from tui_trainer.launch.process.background import Tether
from tui_trainer.launch.process.capture import Capture, keep_copy, point_at_nothing
from tui_trainer.launch.process.signals import Signals
from tui_trainer.launch.resolve.request import DEMO, Claim, Request, Settled
from tui_trainer.launch.summary import summary
from tui_trainer.run import garbage
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import left_by
from tui_trainer.run.read.reader import FolderLink, Link
from tui_trainer.run.status import read_snapshot

# What only training needs is imported where it is used, so that `attach` starts sooner.
if TYPE_CHECKING:
    from tui_trainer.launch.launch import Launch

_ROUND_SECONDS = 0.1
_FIRST_FRAME_SECONDS = 1.0
_STARTING_SECONDS = 3.0


class LocalHost:
    """Launches runs in this process, for the dashboard."""

    def __init__(self, capture: Capture, signals: Signals, tether: Tether | None) -> None:
        self.current: Launch | None = None
        self.earlier: dict[RunFolder, str] = {}  # the summaries of runs that gave way to another
        self.signals, self.tether = signals, tether
        self.drawn = threading.Event()
        self._capture = capture

    def launch(self, target: Path | None, *, fresh: bool = False) -> Link:
        from tui_trainer.launch.resolve.choosing import choose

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
        return FolderLink(chosen.folder) if isinstance(chosen, Settled) else self.start(chosen)

    def start(self, claim: Claim) -> Launch:
        from tui_trainer.launch.headless import connect
        from tui_trainer.launch.launch import Launch

        self.current = Launch(claim, before_torch=self._wait_for_the_screen)
        connect(self.current, self._capture, self.signals)
        return self.current

    def _wait_for_the_screen(self) -> None:
        """Loading torch holds the GIL so much that the first frame would take twice as long."""
        self.drawn.wait(_FIRST_FRAME_SECONDS)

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
        self.set_timer(_STARTING_SECONDS, garbage.collect_as_usual)

    def _look_around(self) -> None:
        signals = self._local.signals
        self._terminal.gone |= signals.hung_up
        if self._terminal.gone or signals.leave is not None:
            self.exit()
        elif self._terminal.needs_repaint():
            self.action_repaint()


def train_with_dashboard(request: Request | None, *, ascii_only: bool) -> int:
    """None opens the start screen."""
    from tui_trainer.launch.resolve.choosing import choose

    tether = Tether()
    with Signals(restore=False) as signals:
        chosen = None if request is None else choose(request)
        if isinstance(chosen, Settled):
            return report_settled(chosen)
        code = _exit_code(run_dashboard(chosen, signals, tether, ascii_only=ascii_only), signals)
    if code or chosen is None:
        return code
    # Another run may have been opened and finished, but `train && deploy` means the one that it named.
    named = read_snapshot(chosen.folder)
    return Refusal.exit_code if named is None else named.exit_code or 0


def attach_command(runs: Sequence[Path], *, read_only: bool, ascii_only: bool) -> int:
    first, *others = map(RunFolder.existing, runs)
    link = FolderLink(first, read_only=read_only)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Refusal("attach needs a terminal; `tui-trainer status` works without one")
    tether = Tether()  # `o` may start a run here
    with Signals(restore=False) as signals:
        launch = run_dashboard(link, signals, tether, others, ascii_only=ascii_only)
        if launch is None:
            show(summary(link.folder, link.status()))
        return _exit_code(launch, signals)


def run_dashboard(
    subject: Claim | Link | None,
    signals: Signals,
    tether: Tether | None,
    others: Sequence[RunFolder] = (),
    *,
    ascii_only: bool = False,
) -> Launch | None:
    """Returns the last run that trained in this process, once it is over."""
    terminal, capture = Terminal(keep_copy(0), keep_copy(1)), Capture()
    point_at_nothing(0)  # the user's code must not take the dashboard's keys
    host = LocalHost(capture, signals, tether)
    ascii_only |= "utf" not in locale.getpreferredencoding(False).lower()
    with capture, _no_debugger():
        link = host.start(subject) if isinstance(subject, Claim) else subject
        choice, crash = _show(_WatchedDashboard(host, terminal, link, others, ascii_only=ascii_only))
        launch = host.current
        if not terminal.close():
            point_at_nothing(capture.out, capture.err)
        point_at_nothing(terminal.keys, terminal.screen)
        if launch is not None and launch.ending is None:
            _go_on_without(launch, host, capture, choice, crash)
        elif crash is not None:
            capture.tell(crash)
    capture.release()
    if launch is not None:
        launch.wait()
        for folder, words in host.earlier.items():
            if folder != launch.folder or not launch.accepted:
                show(words)
    return launch


def _show(app: Dashboard) -> tuple[str | None, str | None]:
    """How the user left it, and its traceback if it raised."""
    try:
        choice, error = app.run(), app.crash
    except Exception as raised:
        choice, error = None, raised
    return choice, None if error is None else "".join(traceback.format_exception(error)).rstrip()


def _go_on_without(
    launch: Launch, host: LocalHost, capture: Capture, choice: str | None, crash: str | None
) -> None:
    from tui_trainer.launch.headless import gave_up, see_through

    attach = f"tui-trainer attach {shlex.quote(str(launch.folder))}"
    if crash is not None:
        launch.say(f"the dashboard failed, and training goes on without it:\n{crash}")
        capture.tell(
            f"{crash}\nThe dashboard failed. Training goes on: Ctrl+C saves and quits, and {attach} shows it."
        )
    elif choice == "detach" and host.tether is not None:
        capture.tell(f"{launch.folder} goes on training. Watch it with: {attach}")
        point_at_nothing(capture.out, capture.err)
        host.tether.cut()
    elif choice == "quit":  # while it was starting, or stuck in a step
        launch.abandon(gave_up("key", launch))
    elif host.signals.leave is None:
        launch.say("the terminal has gone, and training goes on without it")
    see_through(launch, host.signals)


def _exit_code(launch: Launch | None, signals: Signals) -> int:
    if launch is None:
        return 0 if signals.leave is None else left_by(signals.leave).exit_code
    if launch.ending is not None and launch.ending.state == "interrupted" and not launch.accepted:
        show(launch.ending.reason)
        return launch.ending.exit_code
    return report_launch(launch, cause_was_shown=False)


@contextlib.contextmanager
def _no_debugger() -> Iterator[None]:
    """The dashboard has the keyboard."""
    previous = sys.breakpointhook
    sys.breakpointhook = lambda *_, **__: complain("breakpoint() was passed over: it works with --headless")
    try:
        yield
    finally:
        sys.breakpointhook = previous
