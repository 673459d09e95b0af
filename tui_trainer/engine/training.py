"""One launch of a run, from building the job to its ending."""

import contextlib
from collections.abc import Callable

import torch

from tui_trainer.config import Reach, diff, reach
from tui_trainer.engine.build import Site, built_job
from tui_trainer.engine.checkpoints.store import Store
from tui_trainer.engine.control.timeline import find_departure
from tui_trainer.engine.job import Job
from tui_trainer.engine.loop import Loop
from tui_trainer.engine.origin import Origin
from tui_trainer.engine.preflight import check_job
from tui_trainer.run import garbage
from tui_trainer.run.events import StateChanged
from tui_trainer.run.outcome import FAILED, Ending


def train(site: Site, origin: Origin, accept: Callable[[], None]) -> Ending:
    """`accept` is called once nothing more can refuse the launch. Until then the folder is only read."""
    reporter, ranks = site.reporter, site.ranks
    store = Store(site.folder, reporter) if ranks.leads else None
    reporter.activity = "reading the checkpoint"
    departure = ranks.share(lambda: None if store is None else find_departure(store, site.folder, origin))
    if departure is not None:
        _refuse_another_run(site, departure.checkpoint["flat_config"], origin)
    with built_job(site, fresh=departure is None) as job, contextlib.ExitStack() as cleanup:
        check_job(job)
        loop = Loop(job, store, origin.script)
        cleanup.callback(loop.keeper.close)
        if departure is None:
            accept()
            loop.timeline.begin()
        else:
            loop.timeline.load(departure)
            accept()
            loop.timeline.enter(departure.checkpoint, departure.path, departure.cause)
            reporter.say(f"continuing from step {job.progress.step} ({departure.path.name})")
            del departure
        reporter.activity = ""
        reporter.emit(StateChanged(state="running"))
        ending = Ending("failed", "the run failed", FAILED)
        try:
            job.inbox.exchange(None)
            with (
                torch.autograd.set_detect_anomaly(job.settings.nan.detect_anomaly),
                garbage.ignoring_what_exists(),
            ):
                ending = loop.run()
        finally:
            _answer_the_rest(job, loop, ending)
        return ending


def _refuse_another_run(site: Site, config_then: dict[str, object], origin: Origin) -> None:
    for change in diff(config_then, site.config.flat):
        if reach(change) is Reach.FIXED and change.key not in origin.tolerated:
            raise site.config.error(
                change.key, f"was {change.old} in the checkpoint, and cannot change within a run"
            )


def _answer_the_rest(job: Job, loop: Loop, ending: Ending) -> None:
    asked = [command for command in (loop.control.stop, loop.control.quit) if command is not None]
    for command in [*asked, *job.inbox.leftovers()]:
        if command.action == "quit" and ending.state != "failed":
            saved = "saved and left" if ending.state == "interrupted" else f"the run had {ending.state}"
            job.reporter.answer(command, f"{saved} at step {job.progress.step}")
        elif command.action == "stop" and ending.state == "finished":
            job.reporter.answer(command, f"finished at step {job.progress.step}")
        else:
            job.reporter.answer(command, f"not carried out: {ending.reason}", ok=False)
