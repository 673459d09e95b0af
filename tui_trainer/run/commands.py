"""What a run can be asked to do, and the mailbox through which another process asks it.

A command travels as a file in the run folder itself, so exactly those who may write there can steer. The file
names the launch that it is meant for. Removing it claims it, for the run or for a sender who gives up.
"""

import contextlib
import math
import os
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, cast, get_args

import msgspec
from msgspec import Struct, field

from tui_trainer.errors import Refusal
from tui_trainer.run import strict_json
from tui_trainer.run.files import replacing
from tui_trainer.run.folder import RunFolder

Action = Literal[
    "save",
    "lr",
    "pause",
    "continue",
    "eval",
    "stop",
    "quit",
    "rewind",
    "set",
    "pin",
    "unpin",
    "profile",
    "input",
    "drop",
]
_KNOWN: tuple[Action, ...] = get_args(Action)
ACTIONS = tuple(action for action in _KNOWN if action not in ("input", "drop"))  # of scripts, and of sweeps
PROFILED_STEPS = 10

_MOST_PROFILED_STEPS = 200  # the profiler keeps every operation in memory
_PREFIX = ".command-"
_MAX_BYTES = 1 << 16
_TRIES = 3
_ONE_ARGUMENT = {
    "lr": "a rate such as 1e-4, a factor such as 0.5x, or undo",
    "rewind": "the step of a checkpoint",
    "pin": "the step of a checkpoint",
    "unpin": "the step of a checkpoint",
    "drop": "the number of a sweep's trial",
}


class Command(Struct, frozen=True):
    action: Action
    arguments: tuple[str, ...] = ()
    source: str = "key"  # who asked: key, ctl, callback, the name of a signal, or a config key
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def __str__(self) -> str:
        return " ".join((self.action, *self.arguments))


def parse_command(words: Sequence[str], source: str) -> Command:
    """Check the form of a command, such as `["lr", "0.5x"]`. Raises `Refusal`."""
    if not words or words[0] not in _KNOWN:
        named = f"unknown action {words[0]!r}" if words else "no action given"
        raise Refusal(f"{named}; the actions are {', '.join(ACTIONS)}")
    action, *arguments = words
    if action in _ONE_ARGUMENT:
        names_a_turn = action == "lr" and len(arguments) == 2
        if len(arguments) != 1 + names_a_turn or not (action == "lr" or arguments[0].isdecimal()):
            raise Refusal(f"{action} takes {_ONE_ARGUMENT[action]}")
        if action == "lr" and arguments[-1] != "undo":
            parse_rate(arguments[-1])
    elif action == "set":
        if not arguments or not all("=" in argument for argument in arguments):
            raise Refusal("set takes KEY=VALUE")
        if any(argument.lstrip("+ ").startswith("notify") for argument in arguments):  # the log would show it
            raise Refusal("notify can change only at the run's next launch")
    elif action == "profile":
        if arguments and arguments not in ([str(steps + 1)] for steps in range(_MOST_PROFILED_STEPS)):
            raise Refusal(f"profile takes a number of steps from 1 to {_MOST_PROFILED_STEPS}, or nothing")
    elif arguments and action != "input":
        raise Refusal(f"{action} takes no argument")
    return Command(cast(Action, action), tuple(arguments), source)


def parse_rate(text: str) -> tuple[float, bool]:
    """The number in `1e-4` or `0.5x`, and whether it is a factor."""
    is_factor = text.endswith("x")
    try:
        number = float(text.removesuffix("x"))
    except ValueError:
        raise Refusal(f"lr takes {_ONE_ARGUMENT['lr']}, not {text!r}") from None
    if not 0 < number < math.inf:
        raise Refusal(f"a learning rate or a factor on it must be finite and above 0, not {text}")
    return number, is_factor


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
