"""Commands travel as files in the run folder itself, so exactly those who may write it can steer.

A file names the launch that it is meant for. Removing it claims it, for the run or for a sender who gives up.
"""

import contextlib
import os
import time
from pathlib import Path

import msgspec

from tui_trainer.errors import Refusal
from tui_trainer.run import strict_json
from tui_trainer.run.commands import Command
from tui_trainer.run.files import replacing
from tui_trainer.run.folder import RunFolder

_PREFIX = ".command-"
_MAX_BYTES = 1 << 16
_TRIES = 3


def post(folder: RunFolder, launch: str, command: Command) -> Path:
    letter = folder.path / f"{_PREFIX}{launch}-{time.time_ns():020d}-{command.id}"
    for _ in range(_TRIES):
        try:
            with replacing(letter, durable=False) as file:
                file.write(strict_json.encode(command))
                with contextlib.suppress(OSError):  # the run may be another group member's
                    os.fchmod(file.fileno(), 0o644)
        except FileNotFoundError:
            continue  # a launch or a rewind clears away unfinished files, and may have taken ours
        except OSError as error:
            raise Refusal(f"cannot steer {folder}, as we cannot write to it: {error.strerror}") from None
        return letter
    raise Refusal(f"{folder} is gone")


def withdraw(letter: Path) -> bool:
    """True if the run had not taken the command, and now never will."""
    try:
        letter.unlink()
    except OSError:
        return False
    return True


def collect(folder: RunFolder, launch: str) -> list[Command]:
    """Take the commands for this launch, and throw away those for earlier ones."""
    commands = []
    with os.scandir(folder.path) as entries:
        names = sorted(entry.name for entry in entries if entry.name.startswith(_PREFIX) and entry.is_file())
    for name in names:
        letter = folder.path / name
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            with letter.open("rb") as file:
                data = file.read(_MAX_BYTES)
            if withdraw(letter) and name.startswith(f"{_PREFIX}{launch}-"):
                commands.append(strict_json.decode(data, Command))
    return commands
