"""Calls the callbacks. A method that none of them defines costs nothing."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from tui_trainer.config import Config
from tui_trainer.engine.callbacks.protocol import Callback, Run
from tui_trainer.engine.checkpoints.snapshot import snapshot
from tui_trainer.engine.compute.seeding import Seeder
from tui_trainer.engine.data.sets import Data
from tui_trainer.engine.forward import BatchResult, Context, one_number
from tui_trainer.engine.task import Task
from tui_trainer.engine.timing import CALLBACK, RESTART, Timer
from tui_trainer.errors import Refusal

_METHODS = [name for name in vars(Callback) if not name.startswith("_")]
_NO_CONTEXT = contextlib.nullcontext()


class Hook:
    """One method of the protocol, on all callbacks that define it."""

    def __init__(self, name: str, callbacks: Sequence[tuple[Any, Run]], seeder: Seeder, timer: Timer) -> None:
        self._name, self._seeder, self._timer = name, seeder, timer
        self._methods = [
            (getattr(one, name), run, CALLBACK + run.callback_name)
            for one, run in callbacks
            if _defines(one, name)
        ]
        self.names = [run.callback_name for _, run, _ in self._methods]

    def __bool__(self) -> bool:
        return bool(self._methods)

    def __call__(self, *arguments: Any) -> None:
        for _ in self.results(*arguments):
            pass

    def results(self, *arguments: Any, place: tuple[object, ...] | None = None) -> Iterator[Any]:
        """The seed leaves out the rank, so that all ranks' weights change alike."""
        for method, run, phase in self._methods:
            before = self._timer.enter(phase)
            turn = () if run.turn is None else (run.turn,)
            self._seeder.reseed("callback", run.callback_name, self._name, *(place or (run.step,)), *turn)
            result = method(run, *arguments)
            self._timer.enter(before)
            yield result


class Hooks:
    def __init__(self, config: Config, callbacks: dict[str, Any], run: Run, task: Task, data: Data) -> None:
        for name, callback in callbacks.items():
            if (fault := _fault_of(callback)) is not None:
                raise config.error(f"callbacks.{name}", fault)
        self._config, self.callbacks, self._task, self._data = config, callbacks, task, data
        self._logged = run._logged
        self.models = run._models = functools.partial(_models_of, config, callbacks)
        named = [(callback, run._for(name)) for name, callback in callbacks.items()]
        hook = functools.partial(Hook, callbacks=named, seeder=task.env.seeder, timer=task.env.timer)
        self._setup, self._start, self._epoch_start = hook("setup"), hook("start"), hook("epoch_start")
        self._around_step, self._after_batch = hook("around_step"), hook("after_batch")
        self.before_update, self._step_end = hook("before_update"), hook("step_end")
        self._epoch_end, self.finish = hook("epoch_end"), hook("finish")
        self.begins_epochs, self.sees_batches = bool(self._epoch_start), bool(self._after_batch)

    def setup(self) -> None:
        self._in_training_mode(self._setup)
        self._task.take_stock()

    def check_states(self) -> None:
        """A state that is no data is refused now, and not at the first save."""
        for name, callback in self.callbacks.items():
            if hasattr(callback, "state_dict") and not _defines(callback, "models"):
                try:
                    snapshot(callback.state_dict())
                except Refusal as refusal:
                    fault = str(refusal).removeprefix("state.")
                    raise self._config.error(f"callbacks.{name}", fault) from None

    def start(self) -> None:
        self.take_logged()
        self._in_training_mode(self._start)

    def epoch_start(self) -> None:
        self._task.keep_training_mode()  # where a plain loop calls `model.train()`
        if self._epoch_start:
            self._renew_workers(self._epoch_start)
            self._epoch_start()

    def step_end(self, applied: bool) -> None:
        if self._step_end:
            self._in_training_mode(self._step_end, applied)

    def epoch_end(self) -> None:
        if self._epoch_end:
            self._renew_workers(self._epoch_end)
            self._in_training_mode(self._epoch_end)

    def _renew_workers(self, hook: Hook) -> None:
        names = ", ".join(hook.names)
        has_workers = any(feed.options.workers for feed in self._data.feeds())
        with self._task.env.timer.timing(RESTART + names) if has_workers else _NO_CONTEXT:
            self._data.renew_workers(names)

    def _in_training_mode(self, hook: Hook, *arguments: Any) -> None:
        """Code that samples from the model often leaves it to the loop to call `train` again."""
        if not self._task.model.training:  # `epoch_start` wanted it so
            hook(*arguments)
            return
        self._task.keep_training_mode()
        for _ in hook.results(*arguments):
            self._task.keep_training_mode()

    def take_logged(self) -> dict[str, float]:
        """What callbacks have logged since the last call."""
        logged = dict(self._logged)
        self._logged.clear()
        return logged

    @property
    def may_log(self) -> bool:
        """Whether a callback could log a name that no evaluation shows."""
        return any((self._epoch_start, self._step_end, self._epoch_end, self._after_batch))

    def around_step(self) -> AbstractContextManager[Any]:
        if not self._around_step:
            return _NO_CONTEXT
        enter = self._task.env.timer.enter
        with contextlib.ExitStack() as stack:
            stack.callback(enter, "backward")  # where the step is when the last of them has been left
            for name, manager in zip(self._around_step.names, self._around_step.results(), strict=True):
                before = enter(CALLBACK + name)
                stack.enter_context(manager)
                stack.callback(enter, CALLBACK + name)
                enter(before)
            return stack.pop_all()

    def after_batch(self, batch: Any, result: BatchResult, context: Context) -> None:
        if self._after_batch:
            place = (context.step if context.training else 0, context.split, context.batch_index)
            for scalars in self._after_batch.results(batch, result, context, place=place):
                result.scalars.update({key: one_number(key, value) for key, value in (scalars or {}).items()})


def _models_of(config: Config, callbacks: dict[str, Any]) -> dict[str, nn.Module]:
    models: dict[str, nn.Module] = {}
    for key, callback in callbacks.items():
        for name, model in callback.models().items() if _defines(callback, "models") else ():
            if name in models:
                raise config.error(f"callbacks.{key}", f"another model is already called {name}")
            models[name] = model
    return models


def _fault_of(callback: Any) -> str | None:
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        return "needs both state_dict and load_state_dict, or neither"
    defined = [method for method in _METHODS if _defines(callback, method)]
    if not defined and not hasattr(callback, "state_dict"):
        return f"has none of a callback's methods: {', '.join(_METHODS)}"
    for method in defined:
        names = list(inspect.signature(getattr(Callback, method)).parameters)[1:]
        try:
            inspect.signature(getattr(callback, method)).bind(*names)
        except TypeError:
            return f"its {method} must be {method}({', '.join(['self', *names])})"
        except ValueError:  # a function in C has no signature
            continue
    return None


def _defines(callback: Any, method: str) -> bool:
    """A callback may well keep data under a name such as `start`."""
    is_inherited = getattr(type(callback), method, None) is getattr(Callback, method)
    return callable(getattr(callback, method, None)) and not is_inherited
