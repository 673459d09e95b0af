"""The commands that train."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from tui_trainer.cli import background
from tui_trainer.cli.arguments import TrainFlags, split_words
from tui_trainer.cli.output import show
from tui_trainer.cli.reporting import report_launch, report_settled
from tui_trainer.errors import Refusal
from tui_trainer.launch.distributed.launcher import take_part
from tui_trainer.launch.distributed.lifeline import Dismissal
from tui_trainer.launch.headless import run_headless
from tui_trainer.launch.launch import Launch
from tui_trainer.launch.process.signals import Signals
from tui_trainer.launch.resolve.choosing import choose
from tui_trainer.launch.resolve.replaying import claim_replay
from tui_trainer.launch.resolve.request import DEMO, Claim, Request, Settled
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.placement import Placement, launcher_placement


def train_command(words: Sequence[str], flags: TrainFlags) -> int:
    sources, overrides = split_words(words)
    if len(sources) == 1 and not sources[0].suffix and not sources[0].exists():
        raise Refusal(f"{sources[0]} is neither a command nor a config file; see tui-trainer --help")
    return _train(Request(sources, overrides, flags.run_dir, flags.resume, flags.fresh), flags)


def demo_command(words: Sequence[str], flags: TrainFlags) -> int:
    sources, overrides = split_words(words)
    fresh = flags.fresh or (flags.resume is None and flags.run_dir is None)
    return _train(Request([DEMO, *sources], overrides, flags.run_dir, flags.resume, fresh), flags)


def replay_command(run: Path, run_dir: Path) -> int:
    def choose_run() -> Claim:
        return claim_replay(RunFolder.existing(run), run_dir)

    if (place := launcher_placement()) is not None:
        return _as_rank(place, Request(resume=run, run_dir=run_dir), choose_run)
    return _headless(choose_run)


def on_terminal() -> bool:
    return os.isatty(0) and os.isatty(1) and os.environ.get("TERM") != "dumb"


def _train(request: Request, flags: TrainFlags) -> int:
    if (place := launcher_placement()) is not None:
        if flags.detach:
            raise Refusal("--detach does not work under torchrun or srun, which wait for their ranks")
        return _as_rank(place, request, lambda: choose(request))
    has_screen = not flags.headless and on_terminal()
    if flags.detach:
        return _detached(request, has_screen=has_screen, ascii_only=flags.ascii)
    if not has_screen:
        return _headless(lambda: choose(request))
    from tui_trainer.cli.interactive import train_with_dashboard  # Textual takes a while to load

    return train_with_dashboard(None if request == Request([], []) else request, ascii_only=flags.ascii)


def _as_rank(place: Placement, request: Request, choose_run: Callable[[], Claim | Settled]) -> int:
    """A launcher's ranks share its terminal, so they are headless. `attach` has the dashboard."""
    return take_part(
        place, request, lambda: Dismissal(_headless(choose_run)), restore_signals=False
    ).exit_code


def _detached(request: Request, *, has_screen: bool, ascii_only: bool) -> int:
    started = background.start(lambda watch: _headless(lambda: choose(request), watch))
    if not isinstance(started, RunFolder):
        return started
    if not has_screen:
        show(str(started))
        return 0
    from tui_trainer.cli.interactive import attach_command

    return attach_command([started.path], read_only=False, ascii_only=ascii_only)


def _headless(
    choose_run: Callable[[], Claim | Settled], watch: Callable[[Launch], None] = lambda _: None
) -> int:
    with Signals(restore=False) as signals:
        chosen = choose_run()
        if isinstance(chosen, Settled):
            return report_settled(chosen)
        return report_launch(run_headless(chosen, signals, watch), cause_was_shown=True)
