"""Writes docs/config-reference.md from the schema."""

import json
from pathlib import Path
from typing import Any

from tui_trainer.config.editor_schema import EXTENDS
from tui_trainer.config.schema import Settings

_TYPE_WORDS = {"boolean": "flag", "integer": "whole number", "string": "text", "object": "mapping"}
_BOUND_WORDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_BY_NAME = {"EvalSet": "data.val, data.test", "GroupSettings": "groups.NAME", "TurnSettings": "turns.NAME"}
_INTRODUCTION = """\
# Config reference

Every key, with its type and default. [config.md](config.md) explains merging, `${...}` and components.
`scripts/config_reference.py` generates this page from the schema."""


def reference_markdown() -> str:
    schema = Settings.model_json_schema()
    sections = _sections("", schema, schema["$defs"])
    for name, key in _BY_NAME.items():
        sections.append(_table(f"`{key}` in full".replace(", ", "`, `"), "", schema["$defs"][name], ""))
    return "\n\n".join([_INTRODUCTION, *sections]) + "\n"


def _sections(key: str, schema: dict[str, Any], definitions: dict[str, Any], about: str = "") -> list[str]:
    prefix = f"{key}." if key else ""
    if not key:
        schema = schema | {"properties": {"extends": EXTENDS} | schema["properties"]}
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


if __name__ == "__main__":
    page = Path(__file__).parent.parent / "docs" / "config-reference.md"
    page.write_text(reference_markdown(), encoding="utf-8")
