"""The ways in which a launch ends."""

from tui_trainer.engine.checkpoints import content
from tui_trainer.engine.checkpoints.checkpointer import Keeper
from tui_trainer.engine.checkpoints.file import write_model
from tui_trainer.engine.checkpoints.snapshot import snapshot
from tui_trainer.engine.epochs import Epochs
from tui_trainer.engine.health.guard import Trouble
from tui_trainer.engine.job import Job
from tui_trainer.errors import Refusal
from tui_trainer.run.commands import Command
from tui_trainer.run.events import EpochEnded, NewBest
from tui_trainer.run.outcome import FAILED, Ending, left_by


def leave(job: Job, keeper: Keeper, command: Command) -> Ending:
    job.reporter.activity = "saving"
    return left(command, keeper.save_now())


def left(command: Command, save_error: str | None) -> Ending:
    if save_error is not None:
        return Ending("failed", f"left by {command.source}, but the last save failed: {save_error}", FAILED)
    return left_by(command.source)


def finish(job: Job, keeper: Keeper, epochs: Epochs, reason: str) -> Ending:
    """The run is saved first, so all that follows is left out of the state that a later launch continues."""
    parameters = {name for name, _ in job.model.named_parameters(remove_duplicate=False)}
    if not job.ranks.share(lambda: content.weights_are_finite(job.model.state_dict(), parameters)):
        raise Trouble("the last update left weights that are not finite", fatal=True)
    job.reporter.activity = "saving"
    error = keeper.save_now()
    best_step = _evaluate_last(job, keeper, epochs)
    wants_best = job.settings.ends_with_best
    step = _restore(job, keeper, best_step) if wants_best and best_step is not None else job.progress.step
    job.hooks.finish()
    epochs.publish_logged()
    error = job.ranks.share(lambda: _write_model(job)) or error
    if error is None:
        job.reporter.say(
            f"model.pt holds the {'best' if step == best_step else 'last'} weights, of step {step}"
        )
    epochs.evaluate("test", job.data.test)
    return (
        Ending("finished", reason, 0)
        if error is None
        else Ending("failed", f"{reason}, but the last save failed: {error}", FAILED)
    )


def _evaluate_last(job: Job, keeper: Keeper, epochs: Epochs) -> int | None:
    """Returns the best step, this last evaluation included."""
    progress, monitor = job.progress, job.monitor
    best_step, row = monitor.best_step, epochs.row()
    if progress.evaluated_at != progress.step:
        row |= epochs.evaluate("end", job.data.val)
        if monitor.is_better(value := job.ranks.share(lambda: row.get(monitor.name, float("nan")))):
            best_step = progress.step
            job.reporter.emit(NewBest(epoch=progress.current_epoch, name=monitor.name, value=value))
            keeper.with_store(lambda store: store.announce_all(progress.step) if store.infos else None)
    if progress.epoch_steps:
        job.reporter.emit(
            EpochEnded(epoch=progress.epoch + 1, values=row, seconds=progress.clock(), complete=False)
        )
    return best_step


def _restore(job: Job, keeper: Keeper, step: int) -> int:
    """Returns the step whose weights are then in the model."""
    if step != job.progress.step:
        try:
            content.load(job, keeper.read(step), only=("model", "loss", "step", "callbacks"))
        except Refusal as refusal:
            job.reporter.say(f"the best weights cannot be restored: {refusal}", "warning")
            return job.progress.step
    return step


def _write_model(job: Job) -> str | None:
    try:
        write_model(job.folder, snapshot(job.model.state_dict()))
    except OSError as error:
        return error.strerror or str(error)
    return None
