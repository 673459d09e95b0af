"""Where a value was written, and the error that says so."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from tui_trainer.errors import Refusal


class ConfigError(Refusal):
    """A config that cannot be used. The text names the file, the line and the key."""


@dataclass(frozen=True, slots=True)
class Location:
    source: str  # a file's path, or words such as "override seed"
    folder: Path  # what relative paths start from
    line: int | None = None
    within: tuple[Path, ...] = ()  # its file, after those that extend or include it

    def at(self, line_from_zero: int) -> Self:
        """An override has no lines."""
        return self if self.line is None else replace(self, line=line_from_zero + 1)

    def error(self, key: str, message: str) -> ConfigError:
        place = self.source if self.line is None else f"{self.source}:{self.line}"
        return ConfigError(": ".join(part for part in (place, key, message) if part))


def nearest(name: object, known: Iterable[object]) -> str | None:
    by_folded = {str(candidate).lower(): str(candidate) for candidate in known}
    matches = difflib.get_close_matches(str(name).lower(), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def did_you_mean(name: object, known: Iterable[object]) -> str:
    """The end of a message, or nothing when no known name is close."""
    match = nearest(name, known)
    return f"; did you mean `{match}`?" if match else ""
