"""For terminals and fonts without Unicode: the last pass over everything that is drawn."""

from rich.cells import cell_len
from rich.segment import Segment
from textual.color import Color
from textual.filter import LineFilter

_STAND_INS = {
    "+": "╭╮╰╯┌┐└┘├┤┬┼✓",
    "-": "─▔▁–",
    "=": "━",
    "|": "│┊▏▕▎▊▌",
    "~": "…",
    ".": "·",
    "*": "●•★◆",
    "^": "▲↑┴",
    "v": "▼↓",
    "<": "←◀",
    ">": "→▶▸",
    "x": "✗×",
    "#": "█▀▄",
    " ": "°\xa0",
    "o": "○",
}


class _Table(dict[int, str]):
    def __missing__(self, code: int) -> str:
        if 0x2800 <= code <= 0x28FF:  # braille
            return ":"
        return chr(code) if code < 128 else "?" * cell_len(chr(code))


_TABLE = _Table({ord(symbol): plain for plain, symbols in _STAND_INS.items() for symbol in symbols})


class AsciiFilter(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(text.translate(_TABLE), style, control) for text, style, control in segments]
