"""What can be refused before any trial trains, beyond what a config refuses by itself."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from tui_trainer.config import Builder, Config
from tui_trainer.config.values import REF, TARGET, is_spec, walk
from tui_trainer.engine.compute.devices import choose_device
from tui_trainer.errors import Refusal
from tui_trainer.launch.builders import make_builder
from tui_trainer.launch.sinks import require_extras

_CLASSES = {REF: "data.train.num_classes"}


def check(configs: Sequence[Config]) -> list[Path]:
    """Returns the user's Python files."""
    files: dict[Path, None] = {}
    built: set[str] = set()
    if len({config.settings.data.val is None for config in configs if not config.settings.monitor}) > 1:
        raise Refusal("only some trials have data.val, so name a monitor by which all of them can be ranked")
    for config in configs:
        require_extras(config)
        (builder := make_builder(config)).check_targets()
        choose_device(config)  # after the user's imports, which may bring its backend
        files |= dict.fromkeys(builder.user_files())
        builder.provide("data.train", SimpleNamespace(num_classes=2))  # any count will do
        for key, spec in (("model", config.settings.model), ("optimizer", config.settings.optimizer)):
            if repr(spec) not in built and _is_harmless(builder, spec, key):
                built.add(repr(spec))
                if key == "optimizer":
                    builder.build(spec, key, [torch.zeros(2, 2, requires_grad=True)])
                else:
                    with torch.device("meta"):
                        builder.build(spec, key)
    return list(files)


def _is_harmless(builder: Builder, spec: Any, key: str) -> bool:
    """Our models and torch's optimizers judge their arguments when built. Other code may do anything then."""
    if not (is_spec(spec) and TARGET in spec):
        return False
    if any(path and is_spec(inner) and inner != _CLASSES for path, inner in walk(spec)):
        return False
    module = getattr(builder.resolve(spec, key), "__module__", None) or ""
    return module.startswith("torch.optim." if key == "optimizer" else "tui_trainer.builtin.models")
