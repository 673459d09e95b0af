"""The commands that train."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from tui_trainer.cli.arguments import TrainFlags, split_words
from tui_trainer.cli.output import complain, show
from tui_trainer.errors import Refusal
from tui_trainer.launch.distributed.connection import Shutdown
from tui_trainer.launch.distributed.launcher import take_part
from tui_trainer.launch.headless import run_headless
from tui_trainer.launch.process import background
from tui_trainer.launch.process.background import Tether
from tui_trainer.launch.process.signals import SignalHandler
from tui_trainer.launch.resolve.choosing import DEMO, NothingToTrain, Request, choose
from tui_trainer.launch.resolve.claim import Claim
from tui_trainer.launch.resolve.replaying import claim_replay
from tui_trainer.launch.summary import summary
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.placement import launcher_placement
from tui_trainer.run.status import read_snapshot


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
    request = Request(resume=run, run_dir=run_dir)
    return _train(
        request, TrainFlags(headless=True), lambda _: claim_replay(RunFolder.existing(run), run_dir)
    )


def on_terminal() -> bool:
    return os.isatty(0) and os.isatty(1) and os.environ.get("TERM") != "dumb"


def _train(
    request: Request, flags: TrainFlags, choose_run: Callable[[Request], Claim | NothingToTrain] = choose
) -> int:
    def headless(while_training: Callable[[RunFolder], None] = lambda _: None) -> int:
        with SignalHandler(restore=False) as signals:
            chosen = choose_run(request)
            if isinstance(chosen, NothingToTrain):
                return _report_untrained(chosen)
            runner = run_headless(chosen, signals, while_training)
            if runner.accepted:
                show(summary(runner.folder, runner.status()))
            assert runner.ending is not None
            return runner.ending.exit_code

    if (place := launcher_placement()) is not None:
        if flags.detach:
            raise Refusal("--detach does not work under torchrun or srun, which wait for their ranks")
        # A launcher's ranks share its terminal, so they are headless. `attach` has the dashboard.
        return take_part(place, request, lambda: Shutdown(headless()), restore_signals=False).exit_code
    has_screen = not flags.headless and on_terminal()
    if flags.detach:
        return detach(headless, has_screen=has_screen, ascii_only=flags.ascii)
    return _with_dashboard(request, ascii_only=flags.ascii) if has_screen else headless()


def _with_dashboard(request: Request, *, ascii_only: bool) -> int:
    """An empty request opens the start screen."""
    from tui_trainer.cli.interactive import report, run_dashboard  # Textual takes a while to load

    tether = Tether()
    with SignalHandler(restore=False) as signals:
        chosen = None if request == Request([], []) else choose(request)
        if isinstance(chosen, NothingToTrain):
            return _report_untrained(chosen)
        code = report(run_dashboard(chosen, signals, tether, ascii_only=ascii_only), signals)
    if code or chosen is None:
        return code
    # Another run may have been opened and finished, but `train && deploy` means the one that it named.
    named = read_snapshot(chosen.folder)
    return Refusal.exit_code if named is None else named.exit_code or 0


def _report_untrained(run: NothingToTrain) -> int:
    words, code = run.outcome()
    (complain if code else show)(words)
    return code


def detach(train: background.Train, *, has_screen: bool, ascii_only: bool) -> int:
    if not isinstance(started := background.start(train), RunFolder):
        return started
    if not has_screen:
        show(str(started))
        return 0
    from tui_trainer.cli.interactive import attach_command

    return attach_command([started.path], read_only=False, ascii_only=ascii_only)
