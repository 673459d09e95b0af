"""Config values, spelled as one would type them."""

import json
import re
from typing import Any

_PLAIN = re.compile(r"(?!(null|true|false)$)[A-Za-z_/][\w./:@+-]*(?<!:)", re.IGNORECASE)


def as_yaml(value: Any) -> str:
    if isinstance(value, str) and _PLAIN.fullmatch(value):
        return value
    text = json.dumps(value, ensure_ascii=False, default=str)
    return {"Infinity": ".inf", "-Infinity": "-.inf", "NaN": ".nan"}.get(text, text)
