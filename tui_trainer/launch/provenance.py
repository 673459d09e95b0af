"""What each launch records about itself."""

import contextlib
import platform
import subprocess
import sys
from importlib import metadata

import tui_trainer
from tui_trainer.config import Config
from tui_trainer.run.events import FORMAT, Launched
from tui_trainer.run.status import Status


def launched(config: Config, status: Status) -> Launched:
    versions = {"tui-trainer": tui_trainer.__version__, "python": platform.python_version()}
    for package in ("torch", "numpy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Launched(
        format=FORMAT,
        launch=status.launch,
        config=config.flat,
        config_text=config.to_yaml(),
        command=[config.redact(word) for word in sys.argv],
        host=status.host,
        pid=status.pid or 0,
        versions=versions,
        git=_git_commit(),
    )


def _git_commit() -> str | None:
    """Of the working directory, with `-dirty` for uncommitted changes."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
