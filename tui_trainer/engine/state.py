"""The one list of what a checkpoint saves: a job's state going in, and coming out again."""

import contextlib
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor

from tui_trainer.engine.callbacks.hooks import Hooks
from tui_trainer.engine.checkpoints.file import PARTIAL_FORMAT, Checkpoint
from tui_trainer.engine.checkpoints.snapshot import (
    StagingPool,
    completed,
    device_paths,
    load_into,
    restored,
    snapshot,
    with_copies,
    without,
    without_copies,
)
from tui_trainer.engine.data.sets import Data
from tui_trainer.engine.environment import Environment
from tui_trainer.engine.epochs import Epochs, is_due
from tui_trainer.engine.evaluation.monitor import Monitor
from tui_trainer.engine.health.guard import Health
from tui_trainer.engine.optim.learner import Learner, at_eval_point
from tui_trainer.engine.overrides import Overrides
from tui_trainer.engine.progress import Progress
from tui_trainer.engine.task import Task
from tui_trainer.errors import Refusal
from tui_trainer.run.events import CheckpointInfo
from tui_trainer.run.folder import FORMAT


@dataclass(eq=False)
class JobState:
    env: Environment
    task: Task
    data: Data
    hooks: Hooks
    learners: list[Learner]
    health: Mapping[str | None, Health]  # by turn
    monitor: Monitor
    epochs: Epochs
    progress: Progress
    overrides: Overrides

    def __post_init__(self) -> None:
        self._names, self._tensors = set(self.task.model.state_dict()), set(self.task.model.parameters())
        self.parameters = {name for name, _ in self.task.model.named_parameters(remove_duplicate=False)}

    def _parts(self) -> dict[str, Any]:
        """In the order of loading. The learners come after them."""
        sets = self.data.stateful()
        feed = sets.pop("feed")  # it follows the data sets, which a callback's state may change
        callbacks = {f"callbacks/{name}": one for name, one in self.hooks.callbacks.items()}
        health = {f"health/{turn}" if turn else "health": one for turn, one in self.health.items()}
        own = {"feed": feed, **health, "monitor": self.monitor, "progress": self.epochs}
        parts = self.task.stateful() | sets | callbacks | own
        return {name: part for name, part in parts.items() if hasattr(part, "state_dict")}

    @property
    def position(self) -> tuple[int, ...]:
        return self.epochs.position

    @property
    def is_milestone(self) -> bool:
        """Whether the settings or a new best call for a checkpoint here."""
        progress, settings = self.progress, self.overrides.settings.checkpoint
        if progress.step in (0, self.monitor.best_step) or is_due(progress.step, settings.every_steps):
            return True
        periods = (settings.every_epochs, settings.keep_every_epochs)
        return not progress.epoch_steps and any(is_due(progress.epoch, every) for every in periods)

    def capture(self, pool: StagingPool) -> Checkpoint:
        """A consistent copy, taken between two steps. Its `healthy` does not yet look at the weights."""
        progress, monitor, config = self.progress, self.monitor, self.overrides.launch_config
        self.data.refresh()
        segment, seq = self.env.reporter.mark()
        info = CheckpointInfo(
            step=progress.step,
            epoch=progress.epoch,
            time=time.time(),
            size=0,
            healthy=all(health.calm for health in self.health.values()),
            pinned=False,
            best_step=monitor.best_step,
            value=monitor.latest if monitor.latest_step == progress.step else None,
            segment=segment,
            seq=seq,
            seconds=progress.seconds,
        )
        turns = {learner.turn: learner.state_dict() for learner in self.learners}
        learned = snapshot(turns.get(None) or {"turns": turns}, pool)
        with at_eval_point(self.learners):
            states = {name: part.state_dict() for name, part in self._parts().items()}
            left_out = self.task.frozen.to_leave_out()
            weights = without(states.pop("model"), left_out)
            models = {name: model.state_dict() for name, model in self.hooks.models().items()}
            copied = snapshot(
                {"model": weights} | without_copies(states | {"models": models}, left_out), pool
            )
        self._warn_of_new_form({*copied["model"], *left_out})
        movable = {} if self.env.hardware.is_cpu else states | {"model": weights}
        return {
            "format": PARTIAL_FORMAT if left_out or self.env.ranks.shards else FORMAT,
            "step": progress.step,
            "epoch": progress.epoch,
            "model": copied.pop("model"),
            "models": copied.pop("models"),
            "state": copied | learned,
            "released": self.task.frozen.released,
            "on_device": {name: device_paths(state) for name, state in movable.items()},
            "info": msgspec.structs.asdict(info),
            "steered": msgspec.to_builtins(self.overrides.as_event()),
            "config": config.to_yaml(),
            "flat_config": config.flat,
            "global_batch": self._global_batch(),
        }

    def _warn_of_new_form(self, names: set[str]) -> None:
        model = self.task.model
        new = {name for name, parameter in model.named_parameters() if parameter not in self._tensors}
        if changed := new or names - self._names or self._names - names:
            self._names, self._tensors = names, set(model.parameters())
            self.env.warn(
                f"the model has changed its form at {min(changed)}: new parameters do not train, and a "
                "resume may not fit. Add, replace or prune layers as it is built, or in a callback's `setup`"
            )

    def bulk(self) -> Iterator[Tensor]:
        """The tensors that make up most of a checkpoint."""
        yield from (
            parameter.detach()
            for parameter in self.task.model.parameters()
            if not torch.nn.parameter.is_lazy(parameter)
            and (parameter.requires_grad or not self.overrides.settings.checkpoint.trainable_only)
        )
        for learner in self.learners:
            for state in learner.optimizer.state.values():
                yield from state.values() if isinstance(state, Mapping) else ()

    def load(self, checkpoint: Checkpoint, only: Collection[str] | None = None) -> None:
        """`only` names parts by their first word, such as `model` and `callbacks`."""
        originals = self.task.frozen.before_loading(checkpoint.get("released", []))
        weights = completed(checkpoint["model"], self.task.model, originals)
        states = {"modes": {}} | with_copies(checkpoint["state"], weights) | {"model": weights}
        parts, on_device = self._parts(), checkpoint.get("on_device", {})
        for name, part in parts.items():
            if only is None or name.partition("/")[0] in only:
                if name not in states:
                    raise Refusal(f"the checkpoint of step {checkpoint['step']} has no state for {name}")
                with self._fitting(name):
                    load_into(part, states[name], self.env.hardware.device, on_device.get(name))
        if only is None:
            learned = restored({key: states[key] for key in states.keys() - parts.keys()})
            for learner in self.learners:
                with self._fitting("optimizer"):
                    learner.load_state_dict(learned["turns"][learner.turn] if learner.turn else learned)
                if "modes" not in checkpoint["state"]:  # older runs did not note what was frozen
                    learner.groups.freeze_for(self.progress.epoch + 1)
        self.data.after_loading()

    @contextlib.contextmanager
    def _fitting(self, name: str) -> Iterator[None]:
        # Torch loads what fits before it raises, which in mid-run would leave a mixture of two models.
        before = snapshot(self.task.model.state_dict()) if name == "model" and self.progress.step else None
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if name not in ("model", "optimizer") or isinstance(error, torch.OutOfMemoryError):
                raise
            if before is not None:
                load_into(self.task.model, before, self.env.hardware.device)
            raise self.overrides.config.error(name, f"does not fit the checkpoint: {error}") from None

    def check_batch_size(self, checkpoint: Checkpoint) -> None:
        saved, now, ranks = checkpoint["global_batch"], self._global_batch(), self.data.train.options.ranks
        if saved != now and self.data.train.has_own_batches:
            raise self.overrides.config.error(
                "devices",
                f"the run took {saved} of data.train's own batches at a time, one for each rank, not {now}; "
                "data.batch_size does not form these, so the number of ranks must stay",
            )
        if saved != now:
            fitting = (
                f"no batch size fits {ranks} ranks"
                if saved % ranks
                else f"data.batch_size={saved // ranks} fits"
            )
            raise self.overrides.config.error(
                "data.batch_size", f"the run trained on {saved} a batch over all ranks, not {now}; {fitting}"
            )

    def check_samples(self, loaded: Checkpoint) -> None:
        then, now = (feed.get("samples") for feed in (loaded["state"]["feed"], self.data.train.state_dict()))
        if then != now:
            self.env.reporter.say(
                f"data.train had {then} samples and now has {now}: this resume is not exact", "warning"
            )

    def _global_batch(self) -> int:
        feed = self.data.train
        return (1 if feed.has_own_batches else feed.options.batch_size or 1) * feed.options.ranks
