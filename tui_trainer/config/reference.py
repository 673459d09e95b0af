"""The schema as editors and readers want it: JSON Schema, and a page of tables."""

import json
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
_EXTENDS = {
    "anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}],
    "description": "Files whose keys this one starts from.",
}
_TYPE_WORDS = {"boolean": "flag", "integer": "whole number", "string": "text", "object": "mapping"}
_BOUND_WORDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_BY_NAME = {"EvalSet": "data.val, data.test", "GroupSettings": "groups.NAME"}
_INTRODUCTION = """\
# Config reference

Every key, with its type and default. [config.md](config.md) explains merging, `${...}` and components.
`scripts/config_reference.py` generates this page from the schema."""


def json_schema() -> dict[str, Any]:
    """A file may hold any part of a config, so nothing is required. `${...}` fits anywhere."""
    schema: dict[str, Any] = _for_editors(Settings.model_json_schema())
    schema["properties"] = {"extends": _EXTENDS} | schema["properties"]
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


def reference_markdown() -> str:
    schema = Settings.model_json_schema()
    sections = _sections("", schema, schema["$defs"])
    for name, key in _BY_NAME.items():
        sections.append(_table(f"`{key}` in full".replace(", ", "`, `"), "", schema["$defs"][name], ""))
    return "\n\n".join([_INTRODUCTION, *sections]) + "\n"


def _sections(key: str, schema: dict[str, Any], definitions: dict[str, Any], about: str = "") -> list[str]:
    prefix = f"{key}." if key else ""
    if not key:
        schema = schema | {"properties": {"extends": _EXTENDS} | schema["properties"]}
    sections = [_table(f"`{key}`" if key else "Top level", prefix, schema, about)]
    for name, field in schema["properties"].items():
        for option in field.get("anyOf", [field]):
            inner = option.get("$ref", "").rpartition("/")[2]
            if inner and inner not in _BY_NAME:
                sections += _sections(prefix + name, definitions[inner], definitions, field["description"])
    return sections


def _table(title: str, prefix: str, schema: dict[str, Any], about: str) -> str:
    lines = [f"## {title}", "", *([about, ""] if about else []), "| Key | Type | Default | Meaning |"]
    lines.append("|---|---|---|---|")
    for name, field in schema["properties"].items():
        default = f"`{json.dumps(field['default'])}`" if "default" in field else ""
        default = "required" if name in schema.get("required", ()) else default
        lines.append(f"| `{prefix}{name}` | {_type(field)} | {default} | {field['description']} |")
    return "\n".join(lines)


def _type(field: dict[str, Any]) -> str:
    if "anyOf" in field:
        return " or ".join(dict.fromkeys(map(_type, field["anyOf"])))
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    if "$comment" in field:
        return "component"
    kind = field.get("type", "object")
    if kind == "array":
        return "list"
    bounds = " and ".join(f"{sign} {field[key]}" for key, sign in _BOUND_WORDS.items() if key in field)
    return f"{_TYPE_WORDS.get(kind, kind)} {bounds}".strip()
