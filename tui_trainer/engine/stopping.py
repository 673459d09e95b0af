"""Why a run should end. It follows from the state and the settings alone, so a raised limit just works."""

from tui_trainer.engine.job import Job, epoch_limit
from tui_trainer.run import text

_ROUNDING = 1 + 1e-9  # 0.1 x 0.1 x 0.1 is a little more than 0.001


def reason_to_stop(job: Job) -> str | None:
    progress, monitor, stop = job.progress, job.monitor, job.settings.stop
    if progress.epoch >= stop.min_epochs:
        if stop.target is not None and monitor.has_reached(stop.target):
            return f"{monitor.name} reached its target of {stop.target:g}"
        if stop.patience is not None and monitor.waited >= stop.patience:
            waited = text.plural(monitor.waited, "evaluation")
            return f"stopped early: no better {monitor.name} in {waited} (stop.patience)"
        rate = job.schedule.rates[0]
        if stop.min_lr is not None and rate <= stop.min_lr * _ROUNDING and rate < job.schedule.peak:
            return f"the scheduler's rate fell to {text.rate(rate)} (stop.min_lr)"
    if (steps := job.settings.train.steps) is not None and progress.step >= steps:
        return f"reached the limit of {text.plural(steps, 'step')}"
    if (epochs := epoch_limit(job.settings)) is not None and progress.epoch >= epochs:
        return f"reached the limit of {text.plural(epochs, 'epoch')}"
    return None
