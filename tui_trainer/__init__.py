"""A PyTorch trainer with a terminal dashboard. These names are its whole Python interface."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "BatchResult",
    "Callback",
    "Context",
    "FitResult",
    "Refusal",
    "Run",
    "TrainingFailed",
    "fit",
    "load",
    "log",
    "watch",
]

if TYPE_CHECKING:
    from tui_trainer.api.fitting import FitResult, TrainingFailed, fit
    from tui_trainer.api.loading import load
    from tui_trainer.api.watching import log, watch
    from tui_trainer.engine.callbacks.protocol import Callback, Run
    from tui_trainer.engine.forward import BatchResult, Context
    from tui_trainer.errors import Refusal
else:
    # Each is imported when first used, since most commands need no torch and must start at once.
    _MODULES = {
        "Callback": "engine.callbacks.protocol",
        "Context": "engine.forward",
        "FitResult": "api.fitting",
        "Refusal": "errors",
        "BatchResult": "engine.forward",
        "Run": "engine.callbacks.protocol",
        "TrainingFailed": "api.fitting",
        "fit": "api.fitting",
        "load": "api.loading",
        "log": "api.watching",
        "watch": "api.watching",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
