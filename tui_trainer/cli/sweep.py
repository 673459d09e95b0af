"""`sweep`: checks all that it can, finds the sweep, and then leads it or helps the command that does."""

import importlib.util
import queue
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tui_trainer.cli.arguments import SweepFlags, split_words
from tui_trainer.cli.output import complain, show
from tui_trainer.cli.training import detach, on_terminal
from tui_trainer.errors import Refusal
from tui_trainer.launch.groups.sweep import trial
from tui_trainer.launch.groups.sweep.finding import claim_sweep, find_sweep
from tui_trainer.launch.groups.sweep.runner import SweepRunner
from tui_trainer.launch.groups.sweep.slots import Slot, open_slots
from tui_trainer.launch.groups.sweep.space import Space
from tui_trainer.launch.groups.sweep.worker import Worker
from tui_trainer.launch.headless import run_headless
from tui_trainer.launch.process.background import Tether
from tui_trainer.launch.process.signals import SignalHandler
from tui_trainer.launch.resolve.claim import Claim, writing_to
from tui_trainer.launch.runner import Runner
from tui_trainer.launch.summary import summary
from tui_trainer.run.commands import Command
from tui_trainer.run.events import Level
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.ledger import read_ledger
from tui_trainer.run.placement import launcher_placement
from tui_trainer.run.tracking import tracked
from tui_trainer.run.write.writer import Listener

_PROBE_SECONDS = 0.2  # `status` takes the lock for an instant to see whether it is free


def sweep_command(words: Sequence[str], flags: SweepFlags) -> int:
    began = time.monotonic()
    if flags.parallel < 1:
        raise Refusal(f"--parallel must be at least 1, not {flags.parallel}")
    if launcher_placement() is not None:
        raise Refusal("a sweep does not run as the ranks of torchrun or srun; give its trials `devices: N`")
    space = Space(*split_words(words, needs_file=True), flags.trials)
    if (space.is_search or flags.prune) and importlib.util.find_spec("optuna") is None:
        raise Refusal(
            "--trials and --prune need an extra; install it with: pip install 'tui-trainer[optuna]'"
        )
    trainer = trial.Trainer(space, space.to_check(), min(flags.parallel, space.total), began)
    has_screen = not flags.headless and on_terminal()
    if flags.detach:
        return detach(partial(_sweep, trainer, flags, None), has_screen=has_screen, ascii_only=flags.ascii)
    return _sweep(trainer, flags, Tether() if has_screen else None)


def _sweep(
    trainer: trial.Trainer,
    flags: SweepFlags,
    tether: Tether | None,
    while_training: Callable[[RunFolder], None] = lambda _: None,
) -> int:
    """With a `tether` it shows the dashboard."""
    space, search = trainer.space, "tui_trainer.launch.groups.sweep.search"
    slots = open_slots(trainer.parallel, trainer, [*trial.MODULES, *([search] if flags.prune else [])])
    slots[0].send(None)
    if space.is_search:
        importlib.import_module(search)  # while the slots load torch
    folder, notes = find_sweep(space, _checked(slots[0]), flags.run_dir, fresh=flags.fresh, prune=flags.prune)
    worker = Worker(tracked(folder), space.base(read_ledger(folder).axes, folder.read_identity().seed), slots)

    def start(claim: Claim, listeners: Sequence[Listener] = ()) -> Runner:
        runner = SweepRunner(worker, claim, listeners, trainer.began)
        runner.start(lambda: None)
        return runner

    with SignalHandler(restore=False) as signals:
        if (claim := claim_sweep(folder, space, _PROBE_SECONDS)) is None:
            while_training(folder)
            if isinstance(helped := _help(worker, space, signals), int):
                return helped
            claim, notes, tether = helped, [("info", f"taking over {worker.folder}")], None
        else:
            worker.retry_failures()
        claim.notes = notes
        if tether is not None:
            from tui_trainer.cli.interactive import report, run_dashboard  # Textual takes a while to load

            (runner := start(claim)).connect(signals)
            return report(run_dashboard(runner, signals, tether, ascii_only=flags.ascii), signals)
        runner = run_headless(claim, signals, while_training, start)
        show(summary(runner.folder, runner.status()))
        assert runner.ending is not None
        return runner.ending.exit_code


def _checked(slot: Slot) -> list[Path]:
    exited = slot.poll(None)
    assert exited is not None
    if not isinstance(exited.result, list):
        raise Refusal(
            exited.result or f"importing the config's parts ended the process, with code {exited.code}"
        )
    return exited.result


def _help(worker: Worker, space: Space, signals: SignalHandler) -> Claim | int:
    """Returns the exit code, or the sweep's claim if the command that had it has gone."""

    def say(words: str, level: Level) -> None:
        line = f"{time.strftime('%H:%M:%S')} {'' if level == 'info' else f'{level}: '}{words}"
        (show if level == "info" else complain)(line)

    commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
    worker.say, signals.send = say, commands.put
    if signals.leave is not None:
        commands.put(Command("quit", source=signals.leave))
    say(f"joining {worker.folder}, which another command leads", "info")
    worker.share_pause()
    with writing_to(worker.folder.path):
        while worker.has_work():
            while not commands.empty():
                worker.obey(commands.get())
            worker.round()
            if worker.leaving is None and (claim := claim_sweep(worker.folder, space)):
                return claim
    if worker.leaving is None and worker.others_are_busy():
        say("no trial is left to take, and other commands are finishing theirs", "info")
        return 0
    ending = worker.ending()
    say(f"{ending.state}: {ending.reason}", "error" if ending.state == "failed" else "info")
    return ending.exit_code
