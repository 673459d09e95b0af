"""What happens in a slot's child: the check before a sweep, or one trial."""

import contextlib
import functools
import os
import signal
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from tui_trainer.config import Config
from tui_trainer.errors import LiveElsewhere
from tui_trainer.launch.failures import explain
from tui_trainer.launch.groups import group
from tui_trainer.launch.groups.sweep.space import Space
from tui_trainer.launch.process.capture import OutputCapture
from tui_trainer.launch.process.signals import SignalHandler
from tui_trainer.launch.resolve.choosing import NothingToTrain
from tui_trainer.launch.runner import Runner
from tui_trainer.run import garbage, linux
from tui_trainer.run.commands import Command
from tui_trainer.run.events import EpochEnded, Event, Plan, Scored
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.ledger import Goal, editing, read_ledger
from tui_trainer.run.outcome import Ending
from tui_trainer.run.signals import TO_THE_RUN
from tui_trainer.run.tracking import tracked

# Imported once for all trials. The first optimizer that is built imports the compiler, which takes seconds.
MODULES = ("tui_trainer.engine.training", "torch._dynamo", "tui_trainer.launch.process.system")
NOT_OURS = "it has ended meanwhile, or was resumed by hand"


class Assignment(NamedTuple):
    sweep: Path
    number: int
    slot: int


@dataclass
class Trainer:
    """The slots' `Work`."""

    space: Space
    to_check: list[Config]
    parallel: int
    began: float  # for `quit_after_minutes`, which is the whole sweep's

    def __call__(self, assignment: Assignment | None, line: Connection) -> object:
        garbage.collect_as_usual()
        if assignment is None:
            return self._check()
        with contextlib.suppress(LiveElsewhere):
            return self._train(assignment, line)
        return NOT_OURS

    def _check(self) -> list[Path] | str:
        """The user's files, or why the sweep is refused."""
        try:
            from tui_trainer.launch.groups.sweep.checking import check  # loads torch

            return check(self.to_check)
        except BaseException as error:
            ending, trace = explain(error)
            return functools.reduce(
                lambda words, config: config.redact(words), self.to_check, trace or ending.reason
            )

    def _train(self, assignment: Assignment, line: Connection) -> Ending | str | None:
        sweep, number = tracked(RunFolder(assignment.sweep)), assignment.number
        ledger = read_ledger(sweep)
        config = self.space.config(ledger.trials[number - 1].values, sweep.read_identity().seed)
        with SignalHandler(restore=False) as signals, OutputCapture() as capture:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, TO_THE_RUN)
            config = with_share(config, assignment.slot, self.parallel)
            claim = group.claim_member(sweep, sweep.member("trial", number), config)
            if isinstance(claim, NothingToTrain):
                return NOT_OURS

            def hear(event: Event) -> None:
                """On the engine's thread, so that pruning ends a trial at the same step on any machine."""
                if isinstance(event, Plan) and ledger.goal is None:
                    with editing(sweep) as now:
                        mode = event.modes[event.monitor.rpartition("/")[2]]
                        ledger.goal = now.goal = now.goal or Goal(event.monitor, mode)
                elif isinstance(event, EpochEnded | Scored) and ledger.prune:
                    from tui_trainer.launch.groups.sweep.search import prune_if_behind

                    if prune_if_behind(sweep, ledger, number, runner.status()):
                        runner.send(Command("stop", source="pruning"))

            claim.on_event = hear
            runner = group.make_runner(claim, (), self.began)
            runner.start(lambda: None)
            runner.connect(signals, capture)
            runner.supervise(signals, lambda: _obey(runner, line))
        return runner.ending


def _obey(runner: Runner, line: Connection) -> None:
    while line.poll():
        command = line.recv()  # it raises once the sweep has gone, and that ends the trial
        if command.action == "quit" and not runner.accepted:
            runner.quit_now(command.source)
        else:
            runner.writer.commands.put(command)


def with_share(config: Config, slot: int, parallel: int) -> Config:
    """The share goes into the config, so that the trial's `config.yaml` gives the same numbers alone."""
    if parallel == 1:
        return config
    import torch

    settings, share = config.settings, dict[str, object]()
    ranks = settings.device_count
    if settings.speed.threads is None:
        granted = linux.granted_cores(count := os.cpu_count() or 1)
        cores = min(torch.get_num_threads(), sum(core in granted for core in range(count)))
        share["speed.threads"] = max(1, cores // (parallel * ranks))
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    kind = found.type if found is not None and settings.device == "auto" else settings.device
    if found is not None and kind == found.type:
        gpus = torch.get_device_module(kind).device_count()
        if not isinstance(settings.devices, list) and gpus >= 2 * ranks:
            share["device"] = f"{kind}:{slot % (gpus // ranks) * ranks}"
    return config.with_values(share)
