"""Our dialect of YAML, as private subclasses that leave PyYAML's own loaders and dumpers alone."""

import re
from typing import Any

import yaml

from tui_trainer.config.reading.tree import MAX_DEPTH, Live
from tui_trainer.config.scalars import MISSING, read_scalar

UNQUOTED = "?"
LIVE_TAG = "!live"
STANDARD_TAG = "tag:yaml.org,2002:"
_TAB_PROBLEM = "this line is indented with a tab; use spaces"

# Word processors and web pages put these where YAML needs their plain twins. It would take them as text.
LOOKALIKES = re.compile("^[“”„‘’\u2212]|[\u00a0\u202f\u3000\u200b\ufeff]")

_INTERPOLATION = re.compile(r"""\$\{[^{}\n'"\\]*\}""")


class Composer(yaml.BaseLoader):
    """Parses text into PyYAML's nodes, leaving unquoted scalars for `read_scalar`.

    The scanner decides by `peek` and takes content by `prefix`. Peeking at a disguised copy lets a tab
    separate tokens, as YAML 1.2 allows, and `${a}` stand unquoted inside brackets, with content unchanged.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text = text
        self._disguised = (
            _INTERPOLATION.sub(lambda found: "_" * len(found[0]), text).replace("\t", " ") + "\0"
        )
        self._depth = 0

    def peek(self, index: int = 0) -> str:
        return self._disguised[self.pointer + index]

    def scan_to_next_token(self) -> None:
        super().scan_to_next_token()
        if self.flow_level or self.peek() == "\0":
            return
        before = self._text[self.pointer - self.column : self.pointer]
        if "\t" in before and before.isspace():
            raise yaml.MarkedYAMLError(problem=_TAB_PROBLEM, problem_mark=self.get_mark())

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(
                problem=f"nested more than {MAX_DEPTH} deep", problem_mark=self.get_mark()
            )
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode:
            return UNQUOTED if implicit[0] else self.DEFAULT_SCALAR_TAG
        return self.DEFAULT_MAPPING_TAG if kind is yaml.MappingNode else self.DEFAULT_SEQUENCE_TAG


def explain(error: yaml.YAMLError, text: str) -> tuple[int, str]:
    """The line, counted from 0, and the likely cause: PyYAML tells only where it had to give up."""
    if isinstance(error, yaml.reader.ReaderError):
        return text.count("\n", 0, error.position), f"it has the control character {error.character:#04x}"
    assert isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None
    line, start = error.problem_mark.line, error.context_mark
    lines = text.split("\n")[: line + 1]
    if re.match(r" *\t\s*\S", lines[-1]):
        return line, _TAB_PROBLEM
    if lines[-1].startswith("```"):
        return line, "this is Markdown's code fence; remove the lines with ```"
    for number in range(len(lines) - 1, max(len(lines) - 3, -1), -1):
        if found := LOOKALIKES.search(lines[number].partition("#")[0]):
            return number, f"it has the typographic character U+{ord(found[0]):04X}; type the line again"
    if start is not None and start.line != line:
        return line, f"{error.problem}, {error.context} from line {start.line + 1}"
    if str(error.problem).startswith("mapping values"):
        return line, f"{error.problem}; check the indentation, and that a space follows each key's colon"
    return line, str(error.problem)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    # PyYAML quotes what YAML 1.1 would misread. This adds what our own reader would.
    is_special = text == MISSING or LOOKALIKES.search(text) or not text.isprintable()
    is_plain = isinstance(read_scalar(text), str) and not is_special
    return dumper.represent_scalar(STANDARD_TAG + "str", text, style=None if is_plain else '"')


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(Live, lambda dumper, live: dumper.represent_scalar(LIVE_TAG, live.label))


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1_000_000)
