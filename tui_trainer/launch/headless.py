"""Sees a launch through without a dashboard."""

from collections.abc import Callable

from tui_trainer.launch.launch import Launch
from tui_trainer.launch.process.capture import Capture, point_at_nothing
from tui_trainer.launch.process.signals import Signals
from tui_trainer.launch.resolve.request import Claim
from tui_trainer.run.commands import Command
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import Ending, left_by
from tui_trainer.sinks.console import Console

_ROUND_SECONDS = 0.1


def run_headless(
    claim: Claim, signals: Signals, while_training: Callable[[RunFolder], None] = lambda _: None
) -> Launch:
    """Returns when the launch is over. `while_training` is called again and again once it is accepted."""
    capture = Capture()
    console = Console(capture.out, capture.err)
    capture.on_bytes = lambda data, is_error: console.pass_on(data, error=is_error)

    def watch(launch: Launch) -> None:
        if launch.accepted and launch.error is None:
            while_training(launch.folder)

    def show(launch: Launch) -> None:
        console.show_progress(launch.status())
        watch(launch)

    try:
        with capture:
            launch = Launch(claim, (console.write_events,))
            connect(launch, capture, signals)
            see_through(launch, signals, show)
            watch(launch)
    finally:
        if not console.close() and signals.end_with_process:
            point_at_nothing(1, 2)  # the summary would wait for the stalled reader, and the process with it
        capture.release()
    return launch


def connect(launch: Launch, capture: Capture, signals: Signals) -> None:
    capture.on_lines, capture.on_redraw = launch.write_output, launch.show_bar
    pass_signals_to(launch, signals)


def pass_signals_to(launch: Launch, signals: Signals) -> None:
    signals.send = launch.send
    if signals.leave is not None and launch.ending is None:  # it came before there was anyone to tell
        launch.send(Command("quit", source=signals.leave))


def see_through(
    launch: Launch, signals: Signals, each_round: Callable[[Launch], None] = lambda _: None
) -> None:
    while not launch.wait(_ROUND_SECONDS):
        if signals.leave is not None and (signals.force or not launch.accepted):
            launch.abandon(gave_up(signals.leave, launch))
        each_round(launch)


def gave_up(source: str, launch: Launch) -> Ending:
    ending = left_by(source)
    when = "and did not wait for the step to end" if launch.accepted else "before training began"
    return ending._replace(reason=f"{ending.reason} {when}")
