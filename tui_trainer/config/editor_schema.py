"""The schema as editors want it."""

import json
from typing import Any

from tui_trainer.config.schema import Settings
from tui_trainer.config.values import ARGS, PARTIAL, REF, TARGET, VALUE

_INTERPOLATED = {"type": "string", "pattern": r"\$\{"}
_COMPONENT = {
    "anyOf": [
        {"type": "string"},
        {
            "type": "object",
            "properties": {
                TARGET: {
                    "type": ["string", "object"],
                    "description": "file.py:name, a dotted path, a short name, or a _ref_ to call.",
                },
                ARGS: {"type": "array", "description": "Positional arguments."},
                PARTIAL: {"type": "boolean", "description": "Bind the arguments, and defer the call."},
                REF: {"type": "string", "description": "Something already built, or its attribute."},
                VALUE: {"type": "string", "description": "The named object itself, not called."},
            },
        },
    ]
}
EXTENDS = {
    "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}],
    "description": "Files whose keys this one starts from.",
}


def json_schema() -> dict[str, Any]:
    """A file may hold any part of a config, so nothing is required. `${...}` fits anywhere."""
    schema: dict[str, Any] = json.loads(json.dumps(Settings.model_json_schema()), object_hook=_for_editors)
    schema["properties"] = {"extends": EXTENDS} | schema["properties"]
    schema["$defs"]["Component"] = _COMPONENT
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "tui-trainer config"} | schema


def _for_editors(schema: dict[str, Any]) -> dict[str, Any]:
    result = {key: item for key, item in schema.items() if key not in ("title", "required")}
    if result.pop("$comment", None):
        result["$ref"] = "#/$defs/Component"
    if "properties" in result:
        result["properties"] = {key: _loosened(field) for key, field in result["properties"].items()}
    return result


def _loosened(field: dict[str, Any]) -> dict[str, Any]:
    notes = {key: field.pop(key) for key in ("description", "default") if key in field}
    options = field.get("anyOf", [field])
    may_be_empty = "$ref" in field or field.get("type") == "object"
    return notes | {"anyOf": [*options, *([{"type": "null"}] if may_be_empty else []), _INTERPOLATED]}
