"""Which of the numbered runs a command without `--run-dir` or `--resume` means."""

import contextlib
import os
from pathlib import Path

from tui_trainer.config import Change, Config, diff, without_digests
from tui_trainer.errors import Refusal
from tui_trainer.launch.advice import failed_untrained, resume_command
from tui_trainer.launch.resolve.folders import slurm_task
from tui_trainer.launch.resolve.request import Note
from tui_trainer.run.folder import Identity, NewerFormat, RunFolder, numbered_runs, source_digest
from tui_trainer.run.read.reader import read_status
from tui_trainer.run.status import read_snapshot

_ENDED_FOR_GOOD = ("finished", "diverged")


def newest_first(directory: Path) -> list[tuple[RunFolder, Identity]]:
    """A folder that cannot be read is passed over, but one of a newer format may be the run that is meant."""
    runs = []
    for folder in reversed(numbered_runs(directory)):
        try:
            runs.append((folder, folder.read_identity()))
        except NewerFormat:
            raise
        except Refusal:
            pass
    return runs


def find_match(runs: list[tuple[RunFolder, Identity]], config: Config) -> RunFolder | None:
    if config.settings.seed is None or config.has_live_objects:
        return None
    matches = (
        run for run, known in runs if _has_config(run, known, config) and not edited_sources(known, config)
    )
    return next(matches, None)


def find_requeued(runs: list[tuple[RunFolder, Identity]], config: Config) -> RunFolder | None:
    """The run of this same SLURM task, even if its sources or its environment have changed since."""
    if os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return None
    for folder, identity in runs:
        if identity.slurm_task == slurm_task():
            own = config if config.settings.seed is not None else config.with_values({"seed": identity.seed})
            if _has_config(folder, identity, own):
                return folder
            # A script may run one config under several environments; those that ended are not this one.
            if all(map(is_of_environment, diff(identity.config, own.flat))) and _is_unfinished(folder):
                return folder
    return None


def passed_over(runs: list[tuple[RunFolder, Identity]], config: Config) -> list[Note]:
    """Names the newest unfinished run, and why a new one is started in spite of it."""
    for folder, identity in runs:
        if not _is_unfinished(folder) or failed_untrained(folder, status := read_status(folder)):
            continue
        if config.settings.seed is None:
            why = "seed is null"
        elif config.has_live_objects:
            why = "the config holds live objects"
        elif identity.fingerprint != config.fingerprint:
            keys = (change.key for change in diff(identity.config, config.flat))
            why = f"its config differs in {', '.join(keys)}"
        else:
            why = f"{', '.join(edited_sources(identity, config))} changed since"
        advice = "" if status.live else f"; {resume_command(folder)} continues it"
        return [("info", f"passed over the unfinished {folder}, as {why}{advice}")]
    return []


def edited_sources(identity: Identity, config: Config) -> list[str]:
    """A file that is gone is not edited: the run has a copy."""
    digests = {file: source_digest(config.source_names.file_of(file)) for file in identity.sources}
    return [Path(file).name for file, now in digests.items() if now not in (None, identity.sources[file])]


def is_of_environment(change: Change) -> bool:
    old, new = (without_digests(str(value)) for value in (change.old, change.new))
    return old == new


def _has_config(folder: RunFolder, identity: Identity, config: Config) -> bool:
    """An unfinished run may have a `monitor.mode` besides, which an older version took from another name."""
    monitor, mode = config.settings.monitor, identity.config.get("monitor.mode")
    if monitor and not monitor.mode and mode in ("min", "max") and _is_unfinished(folder):
        config = config.with_values({"monitor.mode": mode})
    return config.fingerprint == identity.fingerprint


def _is_unfinished(folder: RunFolder) -> bool:
    with contextlib.suppress(Refusal):
        status = read_snapshot(folder)
        return status is None or status.state not in _ENDED_FOR_GOOD
    return False
