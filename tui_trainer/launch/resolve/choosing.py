"""Works out which run a command means, and claims its folder."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tui_trainer import builtin
from tui_trainer.config import (
    Change,
    Config,
    Reach,
    diff,
    load_config,
    load_config_text,
    reach,
    without_digests,
)
from tui_trainer.engine.start import Start
from tui_trainer.errors import LiveElsewhere, Refusal
from tui_trainer.launch.resolve.claim import (
    RUNS,
    Claim,
    Note,
    claim_new,
    lock_run,
    make_directories,
    slurm_task,
    writing_to,
)
from tui_trainer.launch.summary import failed_untrained, resume_hint, summary
from tui_trainer.run.files import FileLock
from tui_trainer.run.folder import Identity, NewerFormat, RunFolder, numbered_runs, source_digest
from tui_trainer.run.outcome import DIVERGED
from tui_trainer.run.read.history import gap_warnings
from tui_trainer.run.read.reader import read_status
from tui_trainer.run.status import Status, read_snapshot

DEMO = Path(builtin.__file__).with_name("demo.yaml")

_QUEUE_SECONDS = 120.0
_ENDING_SECONDS = 5.0  # a process that has just written its last status still holds the lock
_REOPENING_KEYS = ("train.epochs", "train.steps", "stop.", "final_weights", "data.test", "folds.only")

Runs = dict[RunFolder, Identity]


@dataclass(frozen=True)
class Request:
    """What a command or a call of `fit` asks for."""

    sources: Sequence[Path | Mapping[str, Any]] = ()
    overrides: Sequence[str] = ()
    run_dir: Path | None = None
    resume: Path | None = None
    fresh: bool = False


@dataclass
class NothingToTrain:
    """A run that has ended for good, or is live elsewhere."""

    folder: RunFolder
    status: Status
    notes: list[Note] = field(default_factory=list)

    def outcome(self, *, in_python: bool = False) -> tuple[str, int]:
        """What to say, and the exit code."""
        words = summary(self.folder, self.status, in_python=in_python)
        if self.status.live:
            return f"This run is already training, on {self.status.host}.\n{words}", LiveElsewhere.exit_code
        notes = "\n".join(note for _, note in self.notes)
        if in_python:
            notes = notes.replace("--fresh", "fresh=True").replace("--run-dir", "run_dir")
            notes = notes.replace("--resume", "resume")
        return f"{words}\n{notes}", DIVERGED if self.status.state == "diverged" else 0


def choose(request: Request) -> Claim | NothingToTrain:
    """Raises `Refusal`."""
    if request.resume is not None:
        if request.fresh:
            raise Refusal("--fresh never continues a run, and --resume does: give one of them")
        chosen = _resume(request, request.resume.expanduser().absolute())
        anew = "Its config with --fresh, in place of --resume,"
    elif request.sources:
        chosen = choose_for(load_config(request.sources, request.overrides), request.run_dir, request.fresh)
        anew = "--fresh"
    else:
        raise Refusal("give a config file, or --resume with a run")
    if isinstance(chosen, NothingToTrain):
        anew = anew if request.run_dir is None else "Another --run-dir"
        chosen.notes.append(("info", f"Nothing was trained now. {anew} starts a new run."))
    return chosen


def choose_for(config: Config, run_dir: Path | None, fresh: bool = False) -> Claim | NothingToTrain:
    if run_dir is None:
        return _by_name(config, fresh)
    folder = RunFolder(run_dir.expanduser().absolute())
    if folder.holds_run() and not fresh:
        return continue_run(folder, config, Start())
    return claim_new(config, run_dir)


def _by_name(config: Config, fresh: bool) -> Claim | NothingToTrain:
    directory = (RUNS / config.folder_name).absolute()
    with writing_to(directory):
        made = make_directories(directory)
        # Two equal commands at one moment must not both start a new run.
        with FileLock(directory).held(_QUEUE_SECONDS):
            runs = {} if fresh else _newest_first(directory)
            if folder := _find_match(runs, config):
                return continue_run(folder, config, Start())
            if folder := _find_requeued(runs, config):
                changes = filter(is_of_environment, diff(runs[folder].config, config.flat))
                return continue_run(folder, config, Start(tolerated=frozenset(one.key for one in changes)))
            claim = claim_new(config, None)
    claim.made += made
    claim.notes += _passed_over(runs, config)
    return claim


def _newest_first(directory: Path) -> Runs:
    """A folder that cannot be read is passed over, but one of a newer format may be the run that is meant."""
    runs = {}
    for folder in reversed(numbered_runs(directory)):
        try:
            runs[folder] = folder.read_identity()
        except NewerFormat:
            raise
        except Refusal:
            pass
    return {folder: identity for folder, identity in runs.items() if not identity.watched}


def _find_match(runs: Runs, config: Config) -> RunFolder | None:
    if config.settings.seed is not None and not config.has_live_objects:
        for folder, identity in runs.items():
            if _has_config(folder, identity, config) and not edited_sources(identity, config):
                return folder
    return None


def _find_requeued(runs: Runs, config: Config) -> RunFolder | None:
    """The run of this same SLURM task, even if its sources or its environment have changed since."""
    if os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
        return None
    for folder, identity in runs.items():
        if identity.slurm_task == slurm_task():
            own = _with_seed_of(identity, config)
            if _has_config(folder, identity, own):
                return folder
            # A script may run one config under several environments; those that ended are not this one.
            if all(map(is_of_environment, diff(identity.config, own.flat))) and _is_unfinished(folder):
                return folder
    return None


def _has_config(folder: RunFolder, identity: Identity, config: Config) -> bool:
    """An unfinished run may have a `monitor.mode` besides, which an older version took from another name."""
    monitor, mode = config.settings.monitor, identity.config.get("monitor.mode")
    if monitor and not monitor.mode and mode in ("min", "max") and _is_unfinished(folder):
        config = config.with_values({"monitor.mode": mode})
    return config.fingerprint == identity.fingerprint


def _passed_over(runs: Runs, config: Config) -> list[Note]:
    """Names the newest unfinished run, and why a new one is started in spite of it."""
    for folder, identity in runs.items():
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
        advice = "" if status.live else f"; {resume_hint(folder)} continues it"
        return [("info", f"passed over the unfinished {folder}, as {why}{advice}")]
    return []


def _is_unfinished(folder: RunFolder) -> bool:
    with contextlib.suppress(Refusal):
        status = read_snapshot(folder)
        return status is None or status.state not in ("finished", "diverged")
    return False


def _resume(request: Request, target: Path) -> Claim | NothingToTrain:
    checkpoint = target if target.is_file() else None
    source = RunFolder.existing(target) if checkpoint is None else RunFolder.around(checkpoint)
    if request.sources:
        config = load_config(request.sources, request.overrides)
    elif source is not None:
        config = load_config([source.own_config()], request.overrides)
    else:
        from tui_trainer.engine.checkpoints.file import read_checkpoint  # loads torch

        config = load_config_text(read_checkpoint(target)["config"], target).with_overrides(request.overrides)
    destination = source if request.run_dir is None else RunFolder(request.run_dir.expanduser().absolute())
    if source is not None and destination is not None and destination.path.resolve() == source.path.resolve():
        is_newest = checkpoint is None or checkpoint.resolve() == source.last.resolve()
        return continue_run(source, config, Start(checkpoint), by_resume=True, goes_back=not is_newest)

    if source is not None:
        config = _with_seed_of(source.single().read_identity(), config)
        checkpoint = checkpoint or source.checkpoint(max(source.checkpoint_steps(), default=0))
    assert checkpoint is not None
    checkpoint = checkpoint.resolve()
    if destination is not None and destination.holds_run():
        if destination.read_identity().forked_from != str(checkpoint):
            raise Refusal(f"{destination} already holds another run, and nothing is ever overwritten")
        return continue_run(destination, config, Start())  # the same command again
    changes = [] if source is None else diff(source.read_identity().config, config.flat)
    _refuse_fixed(changes, config, Start())
    claim = claim_new(config, request.run_dir, forked_from=checkpoint)
    claim.start = Start(checkpoint, fork=True)
    claim.notes += [("info", f"forked from {checkpoint}"), *(("info", _words_of(one)) for one in changes)]
    return claim


def _with_seed_of(identity: Identity, config: Config) -> Config:
    return config.with_values({"seed": identity.seed}) if config.settings.seed is None else config


def continue_run(
    folder: RunFolder, config: Config, start: Start, *, by_resume: bool = False, goes_back: bool = False
) -> Claim | NothingToTrain:
    folder.own_config()
    identity, status = folder.read_identity(), read_status(folder)
    if status.live:
        return NothingToTrain(folder, status)
    config = _with_seed_of(identity, config)
    changes = diff(identity.config, config.flat)
    has_saved = bool(folder.checkpoint_steps() or folder.members())
    afresh = failed_untrained(folder, status) and start.checkpoint is None and identity.forked_from is None
    if has_saved and not afresh:
        _refuse_fixed(changes, config, start)
    if not goes_back and not _has_more_to_do(status, changes, by_resume):
        warnings = [*gap_warnings(folder), *(f"not applied: {_words_of(change)}" for change in changes)]
        return NothingToTrain(folder, status, [("warning", words) for words in warnings])

    lock = lock_run(folder, _ENDING_SECONDS)
    if (now := read_snapshot(folder)) is not None and now.launch != status.launch:
        lock.release()  # another launch came and went while we waited
        return continue_run(folder, config, start, by_resume=by_resume, goes_back=goes_back)
    if not has_saved and identity.forked_from is not None:
        start = Start(Path(identity.forked_from), fork=True)
    identity.seed = config.settings.seed or 0
    notes: list[Note] = [("info", f"continuing {folder}, which was {status.state} at step {status.step}")]
    for change in changes:
        if change.key in start.tolerated:
            notes.append(("warning", f"the environment has changed {change.key} since this job was requeued"))
        else:
            notes.append(("info", _words_of(change)))
    if edited := edited_sources(identity, config):
        notes.append(("warning", f"{', '.join(edited)} changed since this run's last launch"))
    start = replace(start, afresh=afresh, healthy=status.state == "diverged")
    return Claim(folder, lock, config, identity, start, notes, previous=status)


def _has_more_to_do(status: Status, changes: list[Change], by_resume: bool) -> bool:
    if status.state == "diverged":
        return by_resume or any(
            reach(change) is Reach.LIVE and not change.key.startswith(("checkpoint.", "quit_"))
            for change in changes
        )
    if status.state == "finished":
        was_stopped = by_resume and status.ended_by == "stop"
        # A new monitor takes back an early stop. At the run's limit it would only lose the best weights.
        may_be_early = status.members or status.ended_by in ("patience", "target")
        keys = (*_REOPENING_KEYS, "monitor") if may_be_early else _REOPENING_KEYS
        return was_stopped or any(change.key.startswith(keys) for change in changes)
    return True


def _refuse_fixed(changes: list[Change], config: Config, start: Start) -> None:
    fixed = [one for one in changes if reach(one) is Reach.FIXED and one.key not in start.tolerated]
    if fixed:
        first, others = fixed[0], "".join(f", nor can {change.key}" for change in fixed[1:])
        reason = f"was {first.old!r} in this run, and cannot change within a run{others}"
        raise config.error(first.key, f"{reason}. Start a new run for that.")


def _words_of(change: Change) -> str:
    old, new = ("unset" if value is None else value for value in (change.old, change.new))
    return f"{change.key} changes from {old} to {new}"


def edited_sources(identity: Identity, config: Config) -> list[str]:
    """A file that is gone is not edited: the run has a copy."""
    digests = {file: source_digest(config.source_names.file_of(file)) for file in identity.sources}
    return [Path(file).name for file, now in digests.items() if now not in (None, identity.sources[file])]


def is_of_environment(change: Change) -> bool:
    old, new = (without_digests(str(value)) for value in (change.old, change.new))
    return old == new
