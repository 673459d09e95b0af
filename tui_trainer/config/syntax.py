"""Our dialect of YAML, as private subclasses that leave PyYAML's own loaders and dumpers alone."""

import re
from typing import Any

import yaml

from tui_trainer.config.scalars import read_scalar
from tui_trainer.config.tree import MAX_DEPTH, Live

UNQUOTED = "?"
LIVE_TAG = "!live"
STANDARD_TAG = "tag:yaml.org,2002:"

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
            raise yaml.MarkedYAMLError(problem=TAB_PROBLEM, problem_mark=self.get_mark())

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(
                problem=f"nested more than {MAX_DEPTH} deep", problem_mark=self.peek_event().start_mark
            )
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_unquoted = kind is yaml.ScalarNode and implicit[0]
        return UNQUOTED if is_unquoted else super().resolve(kind, value, implicit)


TAB_PROBLEM = "this line is indented with a tab; use spaces"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    # PyYAML quotes what YAML 1.1 would misread. This adds what 1.2 would, and unusual line breaks.
    is_plain = isinstance(read_scalar(text), str) and text.isprintable()
    return dumper.represent_scalar(STANDARD_TAG + "str", text, style=None if is_plain else '"')


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(Live, lambda dumper, live: dumper.represent_scalar(LIVE_TAG, live.label))


def dump(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1_000_000)
