"""Reads, merges and checks configs, and builds the components that they name."""

from tui_trainer.config.builder import Builder
from tui_trainer.config.changes import Change, Reach, diff, parse_settings, reach
from tui_trainer.config.config import Config, load_config, load_config_text
from tui_trainer.config.errors import ConfigError
from tui_trainer.config.interpolation import without_digests
from tui_trainer.config.reference import json_schema, reference_markdown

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
    "reference_markdown",
    "without_digests",
]
