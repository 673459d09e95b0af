"""The closed set of things that a run can be asked to do."""

import math
import uuid
from collections.abc import Sequence
from typing import Literal, cast, get_args

from msgspec import Struct, field

from tui_trainer.errors import Refusal

Action = Literal["save", "lr", "pause", "continue", "eval", "stop", "quit", "rewind", "set", "pin", "unpin"]
ACTIONS: tuple[Action, ...] = get_args(Action)

_ONE_ARGUMENT = {
    "lr": "a rate such as 1e-4, a factor such as 0.5x, or undo",
    "rewind": "the step of a checkpoint",
    "pin": "the step of a checkpoint",
    "unpin": "the step of a checkpoint",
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
    if not words or words[0] not in ACTIONS:
        named = f"unknown action {words[0]!r}" if words else "no action given"
        raise Refusal(f"{named}; the actions are {', '.join(ACTIONS)}")
    action, *arguments = words
    if action in _ONE_ARGUMENT:
        if len(arguments) != 1 or not (action == "lr" or arguments[0].isdecimal()):
            raise Refusal(f"{action} takes {_ONE_ARGUMENT[action]}")
        if action == "lr" and arguments[0] != "undo":
            parse_rate(arguments[0])
    elif action == "set":
        if not arguments or not all("=" in argument for argument in arguments):
            raise Refusal("set takes KEY=VALUE")
    elif arguments:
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
