"""What the script gives to TensorBoard's writers and to Weights & Biases.

Their steps are the script's own, and may count epochs or samples, so each value goes to our last step.
"""

from __future__ import annotations

from typing import Any

from .probe import Probe


def watch_summary_writer(probe: Probe, module: Any) -> None:
    def add_scalar(_: object, tag: str = "", scalar_value: Any = None, *__: Any, **___: Any) -> None:
        probe.log({tag: scalar_value})

    def add_scalars(_: object, main_tag: str = "", tag_scalar_dict: Any = None, *__: Any, **___: Any) -> None:
        probe.log({main_tag: tag_scalar_dict})

    probe.patches.before(module.SummaryWriter, "add_scalar", probe.guarded(add_scalar))
    probe.patches.before(module.SummaryWriter, "add_scalars", probe.guarded(add_scalars))


def watch_wandb(probe: Probe, wandb: Any) -> None:
    def log(_: object, data: Any = None, *__: Any, **___: Any) -> None:
        if isinstance(data, dict):
            probe.log(data)

    if hasattr(wandb, "sdk"):  # and not the folder `wandb` that it leaves beside a script
        run = wandb.sdk.wandb_run.Run
        for kind in (run, *(disabled for disabled in run.__subclasses__() if "log" in vars(disabled))):
            probe.patches.before(kind, "log", probe.guarded(log))
        if wandb.run is not None:  # `watch` came after `init`, which has bound the method
            probe.patches.before(
                wandb, "log", probe.guarded(lambda *given, **named: log(None, *given, **named))
            )
