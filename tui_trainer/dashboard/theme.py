"""Colours by role, and stand-ins for a terminal without Unicode.

The colours come from the 256 of every terminal, whose escape codes are half as long as RGB.
"""

import re
from functools import lru_cache

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from textual.filter import LineFilter

DARK, LIGHT, TERMINAL = THEME_NAMES = ("dark", "light", "terminal")

_COLOURS: dict[str, tuple[int, int, str]] = {
    # role: dark, light, and in the terminal's own 16 colours
    "background": (234, 231, "default"),
    "surface": (237, 254, "default"),
    "text": (253, 235, "default"),
    "muted": (246, 242, "dim"),
    "frame": (240, 249, "dim"),
    "accent": (75, 26, "cyan"),
    "good": (114, 28, "green"),
    "warning": (221, 130, "yellow"),
    "bad": (203, 160, "red"),
    "raw": (60, 153, "dim blue"),
    "abandoned": (242, 248, "dim"),
    "curve0": (75, 26, "cyan"),
    "curve1": (215, 166, "yellow"),
    "curve2": (176, 127, "magenta"),
    "curve3": (114, 28, "green"),
    "curve4": (210, 161, "red"),
    "curve5": (80, 30, "bright_blue"),
    "curve6": (186, 100, "bright_green"),
    "curve7": (141, 92, "bright_magenta"),
}
CURVE_COLOURS = 8
STATE_ROLES = {
    "starting": "accent",
    "running": "good",
    "paused": "warning",
    "finished": "accent",
    "interrupted": "warning",
    "diverged": "bad",
    "failed": "bad",
    "lost": "bad",
    "stalled": "bad",
    "active": "good",
    "idle": "accent",
    "waiting": "muted",  # these three are of a sweep's trials
    "pruned": "muted",
    "dropped": "muted",
}
_STAND_INS = str.maketrans(
    "╭╮╰╯┌┐└┘├┤┬┼✓─▔▁–━│┊▏▕▎▊▌…·●•★◆▲↑┴▼↓←◀→▶▸✗×█▀▄°\xa0○",
    "+++++++++++++----=|||||||~.****^^^vv<<>>>xx###  o",
) | dict.fromkeys(range(0x2800, 0x2900), ord(":"))  # braille
_STAND_INS |= str.maketrans("▂▃▅▆▇±", ".:=*#~")


def overlay_role(index: int) -> str:
    """The first two colours are our own run's."""
    return f"curve{2 + index % (CURVE_COLOURS - 2)}"


@lru_cache(maxsize=4096)
def style_of(role: str, theme: str) -> Style:
    """A role is a list of words: those of the table, `selected`, or Rich's own such as `bold`."""
    if theme == TERMINAL:
        words = (_COLOURS[word][2] if word in _COLOURS else word for word in role.split())
        return Style.parse(" ".join(words).replace("selected", "reverse") or "none")
    codes = {name: f"color({colours[THEME_NAMES.index(theme)]})" for name, colours in _COLOURS.items()}
    codes["selected"] = f"on {codes['surface']}"
    return Style.parse(" ".join(codes.get(word, word) for word in f"text on background {role}".split()))


class AsciiFilter(LineFilter):
    """The last pass over everything that is drawn."""

    def apply(self, segments: list[Segment], background: object) -> list[Segment]:
        return [Segment(_in_ascii(text), style, control) for text, style, control in segments]


def _in_ascii(text: str) -> str:
    return re.sub(r"[^\x00-\x7f]", lambda unknown: "?" * cell_len(unknown[0]), text.translate(_STAND_INS))
