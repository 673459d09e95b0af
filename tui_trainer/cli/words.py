"""Tells config files from overrides on the command line."""

import re
from collections.abc import Sequence
from pathlib import Path

_OVERRIDE = re.compile(r"[^=/]+=|~[^/]+$")


def split_words(words: Sequence[str]) -> tuple[list[Path], list[str]]:
    """A file may have `=` in its name, as sweeps write them."""
    overrides = [word for word in words if _OVERRIDE.match(word) and not _is_file(word)]
    return [Path(word) for word in words if word not in overrides], overrides


def _is_file(word: str) -> bool:
    try:
        return Path(word).is_file()
    except (OSError, ValueError):  # too long to be a name
        return False
