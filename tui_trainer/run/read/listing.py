"""Several runs side by side."""

from collections.abc import Mapping, Sequence
from typing import Any


def differing_keys(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """The dotted keys that do not have the same value in all of these configs."""
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]
