"""What a sink is told about its run."""

from typing import Any

import msgspec


class About(msgspec.Struct, kw_only=True):
    """Apart from `name` and `seed`, nothing here holds a value from the environment, or its digest."""

    id: str
    name: str
    config: dict[str, Any]  # by dotted key
    config_text: str
