"""Reads, merges and checks configs, and builds the components that they name."""

from tui_trainer.config.building.builder import Builder
from tui_trainer.config.changes import Change, Reach, diff, parse_settings, reach
from tui_trainer.config.config import Config, load_config, load_config_text
from tui_trainer.config.editor_schema import json_schema
from tui_trainer.config.errors import ConfigError
from tui_trainer.config.reading.interpolation import without_digests

__all__ = [
    "Builder",
    "Change",
    "Config",
    "ConfigError",
    "Reach",
    "diff",
    "json_schema",
    "load_config",
    "load_config_text",
    "parse_settings",
    "reach",
    "without_digests",
]
