"""The schema as editors want it."""

from typing import Any

from tui_trainer.config.fields import ARGS, PARTIAL, REF, TARGET
from tui_trainer.config.schema import Settings

_INTERPOLATED = {"type": "string", "pattern": r"\$\{"}
_COMPONENT = {
    "anyOf": [
        {"type": "string"},
        {
            "type": "object",
            "properties": {
                TARGET: {"type": "string", "description": "file.py:name, a dotted path or a short name."},
                ARGS: {"type": "array", "description": "Positional arguments."},
                PARTIAL: {"type": "boolean", "description": "Bind the arguments, and defer the call."},
                REF: {"type": "string", "description": "Something already built, or its attribute."},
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
    schema: dict[str, Any] = _for_editors(Settings.model_json_schema())
    schema["properties"] = {"extends": EXTENDS} | schema["properties"]
    schema["$defs"]["Component"] = _COMPONENT
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "tui-trainer config"} | schema


def _for_editors(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_for_editors(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: _for_editors(item) for key, item in schema.items() if key not in ("title", "required")}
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
