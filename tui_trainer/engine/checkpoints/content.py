"""What a checkpoint holds: a job's state going in, and coming out again."""

import math
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tui_trainer.engine.checkpoints.file import Checkpoint
from tui_trainer.engine.checkpoints.snapshot import restored, snapshot
from tui_trainer.engine.checkpoints.spares import Form, Spares, form_of
from tui_trainer.engine.job import Job
from tui_trainer.errors import Refusal
from tui_trainer.run.events import FORMAT, CheckpointInfo, Steered


def capture(job: Job, steered: Steered, spares: Spares, *, pinned: bool) -> Checkpoint:
    """A consistent copy, taken between two steps. Its `healthy` does not yet look at the weights."""
    progress, monitor = job.progress, job.monitor
    job.refresh_data()
    segment, seq = job.reporter.mark()
    info = CheckpointInfo(
        step=progress.step,
        epoch=progress.epoch,
        time=time.time(),
        size=0,
        healthy=job.health.calm,
        pinned=pinned,
        best_step=monitor.best_step,
        value=monitor.latest if monitor.latest_step == progress.step else None,
        segment=segment,
        seq=seq,
        seconds=progress.seconds,
    )
    states = {name: part.state_dict() for name, part in job.stateful().items()}
    models = {name: model.state_dict() for name, model in job.hooks.models().items()}
    copied = snapshot(states | {"models": models}, spares)
    return {
        "format": FORMAT,
        "step": progress.step,
        "epoch": progress.epoch,
        "model": copied.pop("model"),
        "models": copied.pop("models"),
        "state": copied,
        "info": msgspec.structs.asdict(info),
        "steered": msgspec.to_builtins(steered),
        "config": job.launch_config.to_yaml(),
        "flat_config": job.launch_config.flat,
        "global_batch": _global_batch(job),
    }


def largest_forms(job: Job) -> list[Form]:
    """Of the tensors that make up the bulk of a checkpoint."""
    moments = (value for state in job.optimization.optimizer.state.values() for value in _values_of(state))
    weights = (parameter.detach() for parameter in job.model.parameters() if not is_lazy(parameter))
    return [form for tensor in (*weights, *moments) if (form := form_of(tensor)) is not None]


def _values_of(state: object) -> Iterable[object]:
    return state.values() if isinstance(state, Mapping) else ()


def load(job: Job, checkpoint: Checkpoint, only: Collection[str] | None = None) -> None:
    """`only` names parts by their first word, such as `model` and `callbacks`."""
    states = checkpoint["state"] | {"model": checkpoint["model"]}
    for name, part in job.stateful().items():
        if only is not None and name.partition("/")[0] not in only:
            continue
        if name not in states:
            raise Refusal(f"the checkpoint of step {checkpoint['step']} has no state for {name}")
        try:
            part.load_state_dict(restored(states[name]))
        except (RuntimeError, ValueError) as error:
            if name not in ("model", "optimizer") or isinstance(error, torch.OutOfMemoryError):
                raise
            raise job.config.error(name, f"does not fit the checkpoint: {error}") from None
    job.data_is_stale = False
    for feed in (job.data.val | job.data.test).values():
        feed.data_changed()


def check_fits(job: Job, checkpoint: Checkpoint) -> None:
    saved, now, ranks = checkpoint["global_batch"], _global_batch(job), job.ranks.size
    if saved != now and job.data.train.has_own_batches:
        raise job.config.error(
            "devices",
            f"the run took {saved} of data.train's own batches at a time, one for each rank, not {now}; "
            "data.batch_size does not form these, so the number of ranks must stay",
        )
    if saved != now:
        fitting = (
            f"data.batch_size={saved // ranks} fits"
            if saved % ranks == 0
            else f"no batch size fits {ranks} ranks"
        )
        raise job.config.error(
            "data.batch_size", f"the run trained on {saved} a batch over all ranks, not {now}; {fitting}"
        )


def weights_are_finite(weights: Mapping[str, Any], parameters: Collection[str]) -> bool:
    """A buffer may be infinite by design, as a mask is."""
    for name, tensor in weights.items():
        if (
            isinstance(tensor, Tensor)
            and tensor.is_floating_point()
            and tensor.numel()
            and not tensor.is_sparse
        ):
            ends = [float(end) for end in torch.aminmax(tensor.detach())]
            if any(map(math.isnan, ends)) or (name in parameters and any(map(math.isinf, ends))):
                return False
    return True


def _global_batch(job: Job) -> int:
    return (1 if job.data.train.has_own_batches else job.settings.data.batch_size or 1) * job.ranks.size
