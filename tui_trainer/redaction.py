"""Keeps secrets out of a text."""

import re
from collections.abc import Mapping


class Redactor:
    """Replaces each secret by its marker."""

    def __init__(self, markers: Mapping[str, str]) -> None:
        self.markers = dict(markers)
        self._all = self.markers | {marker: marker for marker in markers.values()}  # twice is as once
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._all, key=len, reverse=True))))

    def __call__(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._all[found[0]], text) if self._all else text
