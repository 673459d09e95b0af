"""Tells steps, losses, rates and gradient norms from the calls that every training loop makes to torch."""

from __future__ import annotations

import gc
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import gradients
from .patching import uncompiled
from .plain import PlainLoop, is_sharded, parameters_of
from .probe import Probe, place
from .rate import rate_of
from .values import number, total

_NORM_SECONDS = 0.05  # between two norms, since one costs a small model a tenth of a step
_LONGEST_FIRST_TURN, _LONGEST_TURN = 200, 5000  # updates of another optimizer between two steps

Values = dict[str, Any]


def watch_torch(probe: Probe, _: object) -> None:
    steps, patches = Steps(probe), probe.patches
    probe.steps = steps
    patches.replace(torch.autograd, "backward", uncompiled(steps.around_backward(torch.autograd.backward)))
    patches.undo.enter_context(register_optimizer_step_pre_hook(uncompiled(steps.before)))
    patches.undo.enter_context(register_optimizer_step_post_hook(uncompiled(steps.after)))
    scaler = torch.amp.GradScaler
    patches.replace(scaler, "step", steps.around_scaler_step(scaler.step))
    gradients.mark_scaled(probe, scaler)


class Steps:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.begin()

    def begin(self) -> None:
        self._loop = PlainLoop()
        self._loss: Any = None  # since the last update of any optimizer
        self._in_backward = False
        self._depth = 0  # of `step` calls: an optimizer may call its base class, or another optimizer
        self._updating: Any = None
        self._values: Values = {}  # of the update under way
        self._updates = 0
        self._next_norm = 0.0
        self._first: Callable[[], Any] = lambda: None
        self._first_since = 0
        self._last: Callable[[], Any] = lambda: None  # the optimizer that ends the script's round
        self._between: list[tuple[weakref.ref[Any], Values]] = []  # the others' updates since the last step
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # of those
        self._regulars: weakref.WeakSet[Any] = weakref.WeakSet()  # that have taken turns with the first
        self._reached = 0

    def forget_the_first(self) -> None:
        self._first, self._between = lambda: None, []

    def around_backward(self, backward: Callable[..., None]) -> Callable[..., None]:
        probe = self._probe

        def wrapper(tensors: Any, *arguments: Any, **keywords: Any) -> None:
            if self._in_backward or not (probe.records or (probe.is_on and not probe.step)):
                return backward(tensors, *arguments, **keywords)
            try:
                self._add_loss(tensors)
            except Exception as error:
                probe.give_up(error)
            self._in_backward = True  # activation checkpointing calls it again from within
            try:
                return backward(tensors, *arguments, **keywords)
            finally:
                self._in_backward = False

        return wrapper

    def _add_loss(self, tensors: Any) -> None:
        if self._loss is None and not self._probe.step:
            self._probe.origin = time.monotonic()
        if (
            self._loss is None
            and type(tensors) is torch.Tensor
            and tensors.is_cpu
            and not gradients.is_scaled
        ):
            self._loss = (
                tensors.item() if not tensors.ndim and tensors.is_floating_point() else number(tensors)
            )
            return  # the usual case, where each call counts
        for tensor in tensors if isinstance(tensors, (list, tuple)) else (tensors,):
            if isinstance(tensor, torch.Tensor) and tensor.numel() == 1:
                self._loss = total(
                    self._loss, gradients.unscaled(tensor) if gradients.is_scaled else number(tensor)
                )

    def around_scaler_step(self, step: Callable[..., Any]) -> Any:
        """An update that overflow leaves out is still a step, as it is to Lightning and Hugging Face."""

        def wrapper(scaler: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
            updates = self._updates
            result = step(scaler, optimizer, *arguments, **keywords)
            if self._updates == updates and scaler.is_enabled():
                self.before(optimizer, (), {}, overflowed=True)
                self.after()
            return result

        return uncompiled(wrapper)

    def before(self, optimizer: Any, arguments: Any, keywords: Any, overflowed: bool = False) -> Any:
        probe = self._probe
        if self._depth and not _is_inside_a_step():  # the last one raised, and the script went on
            self._depth = 0
            probe.rate.restore()
        self._depth += 1
        if self._depth > 1:
            return None
        try:
            if probe.is_on and self._reached < probe.step and optimizer is self._first():
                self._reach()  # the optimizer that usually ends the round has sat it out
        except BaseException:
            self._depth = 0
            raise
        self._updating, self._values = optimizer, {"overflow": 1.0} if overflowed else {}
        closure = keywords.get("closure") or (arguments[1] if len(arguments) > 1 else None)
        self._prepare(optimizer, has_gradients=not callable(closure))
        if not callable(closure):
            return None
        if "closure" in keywords:
            return arguments, {**keywords, "closure": self._around_closure(optimizer, closure)}
        return (optimizer, self._around_closure(optimizer, closure), *arguments[2:]), keywords

    def _around_closure(self, optimizer: Any, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Lightning's whole training step is one, and may read or write the rate."""
        prepare = uncompiled(lambda: self._prepare(optimizer, has_gradients=True))

        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            self._probe.rate.restore()
            result = closure(*arguments, **keywords)
            prepare()
            return result

        return wrapper

    def _prepare(self, optimizer: Any, *, has_gradients: bool) -> None:
        probe, values = self._probe, self._values
        try:
            if probe.rate.is_steered:  # also once the watching has ended, or the rate would jump back
                is_due = optimizer is self._first() and (has_gradients or not _calls_closure_first(optimizer))
                if is_due and probe.rate.settle(optimizer) and probe.records:
                    probe.tell("factors", probe.rate.factors)
                probe.rate.apply(optimizer)
            if not (probe.records or (probe.is_on and not probe.step)):
                return
            values["lr"] = rate_of(optimizer)
            if gradients.is_scaled and (found := getattr(optimizer, "found_inf", None)) is not None:
                values["overflow"] = number(found)  # a fused optimizer leaves the update out by itself
            if has_gradients and time.monotonic() >= self._next_norm and self._first() in (optimizer, None):
                values["grad_norm"] = gradients.norm_of(optimizer)
                self._next_norm = time.monotonic() + _NORM_SECONDS
        except Exception as error:
            probe.give_up(error)

    def after(self, *_: object) -> None:
        self._depth = max(self._depth - 1, 0)
        optimizer, probe = self._updating, self._probe
        if self._depth or optimizer is None:
            return
        self._updating, self._updates = None, self._updates + 1
        if probe.rate.is_steered:
            probe.rate.restore()
        if not probe.is_on:
            return
        try:
            self._values["train/loss"], self._loss = self._loss, None
            self._count(optimizer, self._values)
        except Exception as error:
            probe.give_up(error)
        if optimizer is self._last():
            self._reach()

    def _count(self, optimizer: Any, values: Values) -> None:
        probe = self._probe
        if optimizer is not self._first():
            self._loop.add(optimizer)
            self._between.append((weakref.ref(optimizer), values))
            self._counts[optimizer] = count = self._counts.get(optimizer, 0) + 1
            if self._has_replaced_the_first(optimizer, count):
                own = [earlier for other, earlier in self._between if other() is optimizer]
                self._take_over(optimizer)
                for earlier in own:
                    self._count(optimizer, earlier)
            return
        if self._between:
            for _, earlier in self._between:
                values["train/loss"] = total(earlier["train/loss"], values["train/loss"])
            self._regulars.update(self._counts)
            self._last, self._between = self._between[-1][0], []
            self._counts.clear()
        else:
            self._last = self._first
        probe.step += 1
        if probe.records:
            probe.record(["step", probe.step, time.monotonic() - probe.origin, values])

    def _has_replaced_the_first(self, optimizer: Any, count: int) -> bool:
        """As in a script's next stage or fold, but not where two take turns. It goes by counts alone, so
        that all ranks agree."""
        if (first := self._first()) is None:
            return True
        if optimizer in self._regulars or self._probe.step <= self._first_since + 1:
            return count >= _LONGEST_TURN
        if count != 2:
            return count >= _LONGEST_FIRST_TURN
        if not {*map(id, parameters_of(first))}.isdisjoint(map(id, parameters_of(optimizer))):
            return True
        del first
        gc.collect()  # its scheduler may be all that still holds it
        return self._first() is None

    def _take_over(self, optimizer: Any) -> None:
        probe, (rank, size) = self._probe, place()
        self._first = self._last = weakref.ref(optimizer)
        self._first_since, self._between, self._loop.first = probe.step, [], self._first
        self._counts.clear()
        if not probe.step:
            probe.records = rank == 0
            probe.tell("hello", rank, size, os.getpid())
        parameters = parameters_of(optimizer)
        is_whole = not (hasattr(optimizer, "consolidate_state_dict") or any(map(is_sharded, parameters)))
        can_save = probe.framework is not None or is_whole
        device = str(parameters[0].device) if parameters else ""
        probe.tell(
            "plan", {"device": device, "can_save": can_save, "has_rate": rate_of(optimizer) is not None}
        )

    def _reach(self) -> None:
        probe = self._probe
        self._reached = probe.step
        if probe.framework is None:
            probe.reach(self._loop)


def _is_inside_a_step() -> bool:
    """Whether torch's wrapper around `step`, which has called our hook, is on the stack twice."""
    frame: Any = sys._getframe()
    count = 0
    while frame is not None:
        count += (
            frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        )
        frame = frame.f_back
    return count > 1


def _calls_closure_first(optimizer: Any) -> bool:
    """LBFGS reads its rate before it calls the closure."""
    return not isinstance(optimizer, torch.optim.LBFGS)
