"""Moves a job along its history: to the start, to a checkpoint at launch, and back while it runs."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from tui_trainer.engine.adapting import adapt, adapt_checkpoints
from tui_trainer.engine.checkpoints import content
from tui_trainer.engine.checkpoints.checkpointer import Keeper
from tui_trainer.engine.checkpoints.file import Checkpoint, read_checkpoint
from tui_trainer.engine.checkpoints.store import Store
from tui_trainer.engine.control.steering import Steering
from tui_trainer.engine.health.guard import Trouble
from tui_trainer.engine.job import Job
from tui_trainer.engine.origin import Origin
from tui_trainer.errors import Refusal
from tui_trainer.run import text
from tui_trainer.run.events import Launched, Segment, SegmentCause, Steered
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import JournalReader


@dataclass(frozen=True)
class Departure:
    checkpoint: Checkpoint
    path: Path
    cause: SegmentCause
    steered: Steered
    config_then: dict[str, object]  # what `steered` lies on top of


def find_departure(store: Store, folder: RunFolder, origin: Origin) -> Departure | None:
    if origin.afresh:
        return None
    found = store.newest(healthy=origin.healthy) if origin.checkpoint is None else None
    if origin.checkpoint is not None:
        found = read_checkpoint(origin.checkpoint), origin.checkpoint
    if found is None:
        return None
    checkpoint, path = found
    steered, config_then = msgspec.convert(checkpoint["steered"], Steered), checkpoint["flat_config"]
    if origin.fork:
        return Departure(checkpoint, path, "fork", steered, config_then)
    launch_config = config_then
    for event in JournalReader(folder.journal, [Launched, Steered]):
        if isinstance(event, Launched):
            launch_config = event.config
        # A journal that was cut short knows less than the checkpoint, and a replay makes each change anew.
        elif isinstance(event, Steered) and event.seq > checkpoint["info"]["seq"] and origin.script is None:
            steered, config_then = event, launch_config
    newest = folder.checkpoint(max(folder.checkpoint_steps(), default=0))
    is_other = origin.checkpoint is not None and not (newest.exists() and newest.samefile(path))
    return Departure(checkpoint, path, "rewind" if is_other else "resume", steered, config_then)


class Timeline:
    def __init__(self, job: Job, keeper: Keeper, steering: Steering) -> None:
        self._job, self._keeper, self._steering = job, keeper, steering

    def begin(self) -> None:
        self._job.reporter.open_segment(Segment(cause="start", parent=None, inherited=0, epoch=0))
        self._job.progress.owed = ["start"] if self._job.settings.evaluation.at_start else []
        self._keeper.wanted = True
        self._go_on()

    def load(self, departure: Departure) -> None:
        """Changes nothing in the folder, so a refusal here leaves the run as it was."""
        job = self._job
        content.check_fits(job, departure.checkpoint)
        steered = departure.steered
        if steered.configured_lr is None:  # older runs did not note it
            at_start = departure.checkpoint["state"]["rate"]["configured_at_start"]
            steered = msgspec.structs.replace(steered, configured_lr=at_start * steered.in_scheduler)
        self._steering.take_over(steered, departure.config_then)
        self._load(departure.checkpoint)
        then, now = (
            feed.get("samples")
            for feed in (departure.checkpoint["state"]["feed"], job.data.train.state_dict())
        )
        if then != now:
            job.reporter.say(
                f"data.train had {then} samples and now has {now}: this resume is not exact", "warning"
            )

    def enter(self, checkpoint: Checkpoint, path: Path, cause: SegmentCause) -> None:
        """Make the loaded checkpoint the tip of the surviving line."""
        info = checkpoint["info"]
        self._keeper.with_store(lambda store: store.go_to(checkpoint, path))
        segment = Segment(
            cause=cause, parent=info["segment"], inherited=info["seq"], step=info["step"], epoch=info["epoch"]
        )
        self._job.reporter.open_segment(segment)
        self._keeper.with_store(lambda store: adapt_checkpoints(self._job, store, checkpoint["flat_config"]))
        self._keeper.with_store(Store.announce_all)
        self._keeper.went_back()
        self._go_on()

    def rewind(self, step: int) -> None:
        """Raises `Refusal` if the checkpoint cannot be read, and then nothing has changed."""
        checkpoint = self._keeper.read(step)
        self._load(checkpoint)
        self.enter(checkpoint, self._job.folder.checkpoint(step), "rewind")

    def roll_back(self, trouble: Trouble) -> bool:
        """False if there are no rollbacks left, or nowhere to go."""
        job, steering, settings = self._job, self._steering, self._job.settings.nan
        failed_at = job.progress.step
        for step in self._resorts() if steering.rollbacks < settings.rollbacks else ():
            try:
                checkpoint = self._keeper.read(step)
            except Refusal as refusal:  # damaged, or deleted by hand
                job.reporter.say(str(refusal), "warning")
                continue
            steering.rollbacks += 1
            steering.rolled_back_to, steering.rolled_back_from = step, failed_at
            steering.scale_rate(settings.rollback_lr_factor)
            self._load(checkpoint)
            self.enter(checkpoint, job.folder.checkpoint(step), "rollback")
            job.reporter.say(
                f"rollback {steering.rollbacks} of {settings.rollbacks}, from step {failed_at} "
                f"to step {step} and a rate of {text.rate(job.reporter.next_lr)}: {trouble}",
                "warning",
            )
            return True
        return False

    def _resorts(self) -> list[int]:
        """Healthy steps, in the order to try. A run failed again if it saved none past its last failure."""
        steering = self._steering
        steps = self._keeper.with_store(
            lambda store: [step for step, info in store.infos.items() if info.healthy]
        )
        steps.sort(reverse=True)
        if not steps or steering.rolled_back_to is None or steps[0] > (steering.rolled_back_from or 0):
            return steps
        return [step for step in steps if step < steering.rolled_back_to] or steps[-1:]

    def _load(self, checkpoint: Checkpoint) -> None:
        content.load(self._job, checkpoint)
        adapt(self._job, checkpoint["flat_config"])
        self._job.configure(self._job.config)  # live settings hold over the loaded ones

    def _go_on(self) -> None:
        job = self._job
        job.logged.clear()
        self._steering.publish()
        job.hooks.start()
        job.progress.restart_clock()
