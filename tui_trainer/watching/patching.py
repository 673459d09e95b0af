"""Wraps other libraries' functions, once the script has imported them."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


class Patches:
    """While it is open it is one of Python's module finders."""

    def __init__(self) -> None:
        self.undo = contextlib.ExitStack()
        self._waiting: dict[str, Callable[[Any], None]] = {}
        sys.meta_path.insert(0, self)
        self.undo.callback(sys.meta_path.remove, self)

    def on_import(self, name: str, patch: Callable[[Any], None]) -> None:
        if name in sys.modules:
            patch(sys.modules[name])
        else:
            self._waiting[name] = patch

    def replace(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(function))
        self.undo.callback(setattr, owner, name, original)

    def before(self, owner: Any, name: str, listener: Callable[..., object]) -> None:
        original = getattr(owner, name)

        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            listener(*arguments, **keywords)
            return original(*arguments, **keywords)

        self.replace(owner, name, wrapper)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Finding a module is not yet importing it, so the patch waits for its loader."""
        if name not in self._waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                if patch := self._waiting.pop(module.__name__, None):
                    patch(module)

            loader.exec_module = execute_and_patch
        return spec


def uncompiled(function: Callable[..., Any]) -> Any:
    """`torch.compiler.disable` would import the compiler with torch, before the script has set it up."""
    # It sets an attribute, which a bound method does not take.
    return sys.modules["torch"]._disable_dynamo(lambda *given, **named: function(*given, **named))
