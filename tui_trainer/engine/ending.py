"""The ways in which a launch ends."""

from typing import Any

from torch import Tensor

from tui_trainer.engine.build import Job
from tui_trainer.engine.checkpoints.checkpointer import Checkpointer, weights_are_finite
from tui_trainer.engine.checkpoints.snapshot import restored, snapshot
from tui_trainer.engine.checkpoints.store import Store
from tui_trainer.engine.health.guard import Divergence
from tui_trainer.errors import Refusal
from tui_trainer.run.commands import Command
from tui_trainer.run.outcome import Ending, failed, left_by


def leave(job: Job, checkpointer: Checkpointer, command: Command) -> Ending:
    job.env.reporter.activity = "saving"
    error = checkpointer.save_now()
    _leave_at_eval_point(job)  # for a caller of `fit`, who keeps the model
    return left(command, error)


def left(command: Command, save_error: str | None) -> Ending:
    if save_error is not None:
        return failed(f"left by {command.source}, but the last save failed: {save_error}")
    return left_by(command.source)


def finish(job: Job, checkpointer: Checkpointer, done: Ending) -> Ending:
    """The run is saved first, so all that follows is left out of the state that a later launch continues."""
    model, step, best_step = job.task.model, job.progress.step, job.monitor.best_step
    if not job.env.ranks.share(lambda: weights_are_finite(model.state_dict(), job.state.parameters)):
        raise Divergence("the last update left weights that are not finite", fatal=True)
    job.env.reporter.activity = "saving"
    error = checkpointer.save_now()
    _leave_at_eval_point(job)
    if job.epochs.after_training(job.settings):
        best_step = step
        checkpointer.with_store(lambda store: store.announce_all(step) if store.infos else None)
    if job.settings.ends_with_best and best_step is not None and best_step != step:
        step = _restore(job, checkpointer, best_step)
    job.hooks.finish()
    job.epochs.publish_logged()
    error = checkpointer.with_store(lambda store: _write_model(store, model.state_dict())) or error
    if error is None:
        job.env.reporter.say(
            f"model.pt holds the {'best' if step == best_step else 'last'} weights, of step {step}"
        )
    job.epochs.evaluate("test", job.data.test)
    return done if error is None else failed(f"{done.reason}, but the last save failed: {error}")


def _leave_at_eval_point(job: Job) -> None:
    for learner in job.step.learners:
        learner.eval()


def _restore(job: Job, checkpointer: Checkpointer, step: int) -> int:
    """Returns the step whose weights are then in the model."""
    try:
        job.state.load(checkpointer.read(step), only=("model", "loss", "step", "callbacks"))
    except Refusal as refusal:
        job.env.reporter.say(f"the best weights cannot be restored: {refusal}", "warning")
        return job.progress.step
    return step


def _write_model(store: Store, weights: dict[str, Any]) -> str | None:
    copy = snapshot(weights)
    # `load_state_dict` wants a tensor of a subclass in one piece.
    copy.update({name: restored(copy[name]) for name, value in weights.items() if isinstance(value, Tensor)})
    try:
        store.write_model(copy)
    except OSError as error:
        return error.strerror or str(error)
    return None
