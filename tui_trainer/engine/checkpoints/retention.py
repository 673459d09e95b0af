"""Which checkpoints to keep."""

from collections.abc import Callable, Iterable

from tui_trainer.config.schema import CheckpointSettings
from tui_trainer.run.events import CheckpointInfo


def steps_to_keep(
    checkpoints: Iterable[CheckpointInfo], settings: CheckpointSettings, rolled_back_to: int | None = None
) -> set[int]:
    """After a rollback, the healthy checkpoint before its target is kept as the next resort."""
    infos = sorted(checkpoints, key=lambda info: info.step)
    healthy = [info for info in infos if info.healthy]
    kept = infos if settings.keep is None else infos[-settings.keep :]
    kept = [*kept, *healthy[-1:], *(info for info in infos if info.pinned)]
    if rolled_back_to is not None:
        kept += [info for info in healthy if info.step < rolled_back_to][-1:]
    if (epochs := settings.keep_every_epochs) is not None:
        kept += _first_of_each(infos, lambda info: info.epoch // epochs)
    if (hours := settings.keep_every_hours) is not None:
        kept += _first_of_each(infos, lambda info: int(info.seconds / (3600 * hours)))
    return {step for info in kept for step in (info.step, info.best_step) if step is not None}


def _first_of_each(
    infos: list[CheckpointInfo], period: Callable[[CheckpointInfo], int]
) -> list[CheckpointInfo]:
    firsts = {period(info): info for info in reversed(infos)}
    return [info for number, info in firsts.items() if number]
