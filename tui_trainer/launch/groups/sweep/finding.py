"""Works out which sweep a command means, and makes or extends it."""

import contextlib
import os
import secrets
import socket
from collections.abc import Sequence
from pathlib import Path

from tui_trainer.config import diff
from tui_trainer.config.changes import changes_results
from tui_trainer.config.config import is_under
from tui_trainer.errors import Refusal
from tui_trainer.launch.groups.sweep.space import Space, grid, meaning
from tui_trainer.launch.resolve.choosing import edited_sources, is_of_environment
from tui_trainer.launch.resolve.claim import RUNS, Claim, Note, lock_new_run, writing_to
from tui_trainer.run.files import FileLock
from tui_trainer.run.folder import Identity, RunFolder, numbered_runs
from tui_trainer.run.ledger import (
    SEED,
    Axis,
    Entry,
    Ledger,
    editing,
    read_ledger,
    setting_of,
    taking_turns,
    write_ledger,
)
from tui_trainer.run.read.reader import read_status
from tui_trainer.run.read.sweep import is_sweep
from tui_trainer.run.status import Status, read_snapshot


def find_sweep(
    space: Space, files: Sequence[Path], run_dir: Path | None, *, fresh: bool, prune: bool
) -> tuple[RunFolder, list[Note]]:
    """`files` are the user's Python files."""
    name = f"{space.base(space.axes).folder_name}-sweep"
    directory = (RUNS / name if run_dir is None else run_dir.expanduser()).absolute()
    named = RunFolder(directory)
    if run_dir is not None and named.holds_run() and (fresh or not is_sweep(named)):
        raise Refusal(f"{named} already holds a run, and nothing is ever overwritten; choose another folder")
    notes: list[Note] = []
    with writing_to(directory):
        directory.mkdir(parents=True, exist_ok=True)
        with taking_turns(directory):  # the tasks of an array start at the same moment
            folder = named if named.holds_run() else None
            if run_dir is None:
                folder = None if fresh else _newest_match(directory, space, prune, notes)
            elif folder is not None and (why := _difference(folder, space, prune, may_move=True)):
                raise Refusal(f"{folder} holds another sweep ({why}), and nothing is ever overwritten")
            if folder is None:
                folder = _create(name, run_dir, space, files, prune)
                return folder, [*notes[:1], ("info", f"new sweep in {folder}")]
        with editing(folder) as ledger:
            _extend(ledger, space)
    return folder, [("info", f"continuing {folder}")]


def claim_sweep(folder: RunFolder, space: Space, patience: float = 0.0) -> Claim | None:
    """None while another command has the sweep's lock."""
    lock = FileLock(folder.lock_file)
    with writing_to(folder.path):
        if not lock.acquire(patience):
            return None
    previous = read_snapshot(folder) or Status(state="interrupted")  # so that nothing is ever undone
    if previous.live and _lives_despite(lock, folder, previous):
        lock.release()
        raise Refusal(
            f"{folder} is at work on {previous.host}, and cannot be shared: its file system has no locks "
            "that both commands see"
        )
    identity = folder.read_identity()
    return Claim(
        folder, lock, space.base(read_ledger(folder).axes, identity.seed), identity, previous=previous
    )


def _lives_despite(lock: FileLock, folder: RunFolder, status: Status) -> bool:
    is_judged_by_heartbeat = status.host != socket.gethostname() or not (lock.supported and status.locked)
    return is_judged_by_heartbeat and read_status(folder).live


def _newest_match(directory: Path, space: Space, prune: bool, notes: list[Note]) -> RunFolder | None:
    for folder in reversed(numbered_runs(directory)):
        if folder.holds_run() and is_sweep(folder):
            why, identity = _difference(folder, space, prune), folder.read_identity()
            # A requeued job means the sweep that it began, whatever was edited while it waited.
            if not why and os.environ.get("SLURM_RESTART_COUNT", "0") == "0":
                edited = edited_sources(identity, space.base(space.axes))
                why = f"{', '.join(edited)} changed since" if edited else None
            if not why:
                return folder
            notes.append(("info", f"passed over {folder}: {why}"))
    return None


def _difference(folder: RunFolder, space: Space, prune: bool, *, may_move: bool = False) -> str | None:
    """None if the command is that of this sweep, or extends it. `may_move` allows other paths."""
    ledger, identity = read_ledger(folder), folder.read_identity()
    if ledger.axes.keys() != space.axes.keys():
        return f"it sweeps {', '.join(ledger.axes)}"
    for key, old in ledger.axes.items():
        new = space.axes[key]
        if (old.range, old.log) != (new.range, new.log) or _lacking(old, new):
            return f"it has other values of {key}"
    if ledger.prune != prune:
        return f"it was started {'with' if ledger.prune else 'without'} --prune"
    if variable := _with_other_variable(folder, space, ledger, identity.seed):
        return f"the environment gives {variable} another value"
    config = space.base(ledger.axes, identity.seed)
    keys = [change.key for change in diff(identity.config, config.flat) if changes_results(change)]
    if config.fingerprint == identity.fingerprint or (may_move and not keys):
        return None
    return f"its config differs in {', '.join(keys) or 'a path'}"


def _with_other_variable(folder: RunFolder, space: Space, ledger: Ledger, seed: int) -> str | None:
    """A choice such as `${env:LR}` keeps its spelling when its value changes. Only its trials can tell."""
    for number, entry in enumerate(ledger.trials, 1):
        keys = [key for key, value in entry.values.items() if "${env:" in value]
        if keys and (trial := folder.member("trial", number)).holds_run():
            for change in diff(trial.read_identity().config, space.config(entry.values, seed).flat):
                if is_under(change.key, keys) and is_of_environment(change) and changes_results(change):
                    return change.key
    return None


def _lacking(axis: Axis, other: Axis) -> list[str]:
    """The choices that `other` does not have."""
    known = set(map(meaning, other.choices))
    return [choice for choice in axis.choices if meaning(choice) not in known]


def _extend(ledger: Ledger, space: Space) -> None:
    """Trials keep their numbers, and choices their first spelling."""
    for key, old in ledger.axes.items():
        ledger.axes[key] = Axis((*old.choices, *_lacking(space.axes[key], old)), old.range, old.log)
    if space.is_search:  # another seed repeats the settings so far
        settings = [{key: Axis((value,)) for key, value in one.values.items()} for one in ledger.trials]
        seeds = {SEED: ledger.axes[SEED]} if SEED in ledger.axes else {}
        wanted = [values for setting in settings for values in grid(setting | seeds)]
    else:
        wanted = list(grid(ledger.axes))
    known = {tuple(entry.values.values()) for entry in ledger.trials}
    unique = {tuple(values.values()): values for values in wanted}
    pruned = {tuple(setting_of(one.values).values()): one for one in ledger.trials if one.verdict == "pruned"}
    for values in (values for name, values in unique.items() if name not in known):
        judged = pruned.get(tuple(setting_of(values).values()), Entry(values))  # its seeds share a verdict
        ledger.trials.append(Entry(values, judged.verdict, judged.cause))
    ledger.total = max(ledger.total, space.total, len(ledger.trials))


def _create(name: str, run_dir: Path | None, space: Space, files: Sequence[Path], prune: bool) -> RunFolder:
    for taken in ("trial-*", "trials.csv", "ranking.csv", "best"):
        if found := run_dir and next(run_dir.expanduser().glob(taken), None):
            raise Refusal(f"{run_dir} holds no sweep, but has {found.name}, which a sweep would overwrite")
    if run_dir is not None and is_sweep(begun := RunFolder(run_dir.expanduser())):
        begun.ledger.unlink()  # all that there is of a sweep which was killed while it was made
    folder, lock, _ = lock_new_run(name, run_dir)
    with contextlib.ExitStack() as stack:
        stack.callback(lock.release)
        ledger = Ledger(axes=dict(space.axes), total=0, prune=prune)
        _extend(ledger, space)
        write_ledger(folder, ledger)  # first, so that no kill leaves what looks like a single run
        config = space.base(space.axes, seed=secrets.randbits(31))
        claim = Claim(folder, lock, config, Identity.new(config.settings.name, config.settings.seed or 0))
        claim.record_config()
        claim.record_sources(files)
    return folder
