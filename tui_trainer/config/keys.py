"""The schema's keys by their dotted names."""

from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from tui_trainer.config.fields import Section
from tui_trainer.config.schema import EvalSet, Settings


def section_in(annotation: Any) -> type[Section] | None:
    """The section that a key of this type holds, unless it holds them by name."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    options = () if get_origin(annotation) is dict else get_args(annotation)
    return next(filter(None, map(section_in, options)), None)


def _own_section(field: FieldInfo) -> type[Section] | None:
    """The section that the key holds, if it can hold nothing else."""
    inner = section_in(field.annotation)
    return inner if inner is field.annotation else None


def _settings(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if (inner := section_in(field.annotation)) and inner is not EvalSet:
            yield from _settings(inner, f"{prefix}{name}.")


def _defaults(section: type[Section]) -> dict[str, Any]:
    defaults = {}
    for name, field in section.model_fields.items():
        if inner := _own_section(field):
            defaults[name] = _defaults(inner)
        elif not field.is_required():
            defaults[name] = field.default
    return defaults


SETTINGS_BY_KEY = dict(_settings(Settings))
DEFAULTS = _defaults(Settings)


def is_section(key: str) -> bool:
    """Whether the key holds a mapping that is always there."""
    field = SETTINGS_BY_KEY.get(key)
    return field is not None and (isinstance(field.default, dict) or _own_section(field) is not None)
