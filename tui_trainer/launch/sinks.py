"""Builds the sinks that a config asks for."""

from tui_trainer.config import Builder, Config
from tui_trainer.run.folder import RunFolder
from tui_trainer.sinks.epochs_csv import EpochsCsv
from tui_trainer.sinks.relay import Sink


def make_sinks(config: Config, builder: Builder, folder: RunFolder) -> dict[str, Sink]:
    """The launch may yet be refused, so a sink writes nothing before its first event."""
    return {"epochs.csv": EpochsCsv(folder)}
