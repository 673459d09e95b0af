"""The ways in which a launch ends."""

from typing import Any

from torch import Tensor

from tui_trainer.engine.build import Job
from tui_trainer.engine.checkpoints.checkpointer import Checkpointer, weights_are_finite
from tui_trainer.engine.checkpoints.snapshot import restored, snapshot, without
from tui_trainer.engine.checkpoints.store import Store
from tui_trainer.engine.compute.shards import is_sharded, whole_on_leader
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
    step, best_step = job.progress.step, job.monitor.best_step
    if not _is_finite(job):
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
    error = _save_model(job, checkpointer) or error
    if error is None:
        job.env.reporter.say(
            f"model.pt holds the {'best' if step == best_step else 'last'} weights, of step {step}"
        )
    job.epochs.evaluate("test", job.data.test)
    return done if error is None else failed(f"{done.reason}, but the last save failed: {error}")


def _leave_at_eval_point(job: Job) -> None:
    for learner in job.step.learners:
        learner.eval()


def _is_finite(job: Job) -> bool:
    """The leader's verdict, or with shards that of all."""
    ranks = job.env.ranks
    judges = ranks.leads or ranks.shards
    return all(
        ranks.gather(not judges or weights_are_finite(job.task.model.state_dict(), job.state.parameters))
    )


def _restore(job: Job, checkpointer: Checkpointer, step: int) -> int:
    """Returns the step whose weights are then in the model."""
    try:
        job.state.load(checkpointer.read(step), only=("model", "loss", "step", "callbacks"))
    except Refusal as refusal:
        job.env.reporter.say(f"the best weights cannot be restored: {refusal}", "warning")
        return job.progress.step
    return step


def _save_model(job: Job, checkpointer: Checkpointer) -> str | None:
    """A sharded one becomes whole in the leader's host memory, a tensor at a time."""
    model = job.task.model
    weights = without(model.state_dict(), job.task.frozen.to_leave_out())
    named = model.named_parameters(remove_duplicate=False)
    shards = {name: parameter for name, parameter in named if name in weights and is_sharded(parameter)}
    wholes = {parameter: whole_on_leader(parameter) for parameter in dict.fromkeys(shards.values())}
    weights.update(dict.fromkeys(shards))
    gathered = {name: wholes[parameter] for name, parameter in shards.items()}
    return checkpointer.with_store(lambda store: _write_model(store, weights, gathered))


def _write_model(store: Store, weights: dict[str, Any], gathered: dict[str, Any]) -> str | None:
    copy = snapshot(weights)
    # `load_state_dict` wants a tensor of a subclass in one piece.
    copy.update({name: restored(copy[name]) for name, value in weights.items() if isinstance(value, Tensor)})
    copy.update(gathered)
    try:
        store.write_model(copy)
    except OSError as error:
        return error.strerror or str(error)
    return None
