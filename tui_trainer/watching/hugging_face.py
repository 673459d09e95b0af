"""The Hugging Face Trainer saves and stops by its own means, at the end of a step, and tells its log.

We wrap the handler of its callbacks, and so have the last word and leave the script's list of them alone.
"""

from __future__ import annotations

import os
import shutil
from typing import Any

from .probe import Probe

_COPIES = 4  # of the weights that a checkpoint may need room for: themselves, Adam's state, and a margin


def watch_trainer(probe: Probe, module: Any) -> None:
    call_event, loop = module.CallbackHandler.call_event, _TrainerLoop(probe)
    log = probe.guarded(probe.log)

    def wrapper(handler: Any, event: str, args: Any, state: Any, control: Any, **keywords: Any) -> Any:
        if event == "on_log":
            log(keywords.get("logs") or {})
        probe.is_muted = event == "on_log"
        try:
            control = call_event(handler, event, args, state, control, **keywords)
        finally:
            probe.is_muted = False
        if probe.is_on:
            loop.after(event, handler, args, state, control)
        return control

    probe.patches.replace(module.CallbackHandler, "call_event", wrapper)


class _TrainerLoop:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._model = self._args = self._control = None  # these three only during a meeting
        self._is_saving = False

    def after(self, event: str, handler: Any, args: Any, state: Any, control: Any) -> None:
        probe = self._probe
        self._model, self._args, self._control = handler.model, args, control
        try:
            if event == "on_train_begin":
                probe.hand_to(self)
                probe.guarded(self._tell_plan)(state)
            elif event == "on_step_end":
                probe.reach(self)
            elif self._is_saving and event in ("on_save", "on_step_begin", "on_epoch_end"):
                self._is_saving = False
                path = os.path.abspath(os.path.join(args.output_dir, f"checkpoint-{state.global_step}"))
                probe.serve(self, path if event == "on_save" else RuntimeError("the Trainer did not save"))
            elif event == "on_train_end":
                probe.framework = None
        finally:
            self._model = self._args = self._control = None

    def _tell_plan(self, state: Any) -> None:
        total = self._probe.step + state.max_steps - state.global_step
        self._probe.tell("plan", {"total_steps": total})

    def prepare_save(self) -> None:
        """The Trainer's own save would end the script if it failed."""
        model: Any = self._model
        args: Any = self._args
        needed = _COPIES * sum(
            one.numel() * one.element_size() for one in model.parameters() if one.requires_grad
        )
        os.makedirs(args.output_dir, exist_ok=True)
        if shutil.disk_usage(args.output_dir).free < needed:
            raise OSError(f"the disk has too little room in {args.output_dir}")

    def save(self, stem: str, step: int) -> None:
        control: Any = self._control
        control.should_save = self._is_saving = True

    def stop(self) -> bool:
        control: Any = self._control
        control.should_training_stop = True
        return True
