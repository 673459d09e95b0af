"""Makes, locks and fills a run folder, and puts it back as it was if its launch is refused."""

import contextlib
import os
import secrets
import shlex
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from tui_trainer.config import Config
from tui_trainer.errors import LiveElsewhere, Refusal
from tui_trainer.launch.resolve.request import Claim
from tui_trainer.run.files import FileLock, copy_whole, write_whole
from tui_trainer.run.folder import Identity, RunFolder, numbered_runs, source_digest
from tui_trainer.run.status import write_status
from tui_trainer.run.write.writer import RunWriter

_PROBE_SECONDS = 0.5  # `status` takes the lock for an instant to see whether it is free
_QUEUE_SECONDS = 120.0


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(f"cannot write to {path}: {error.strerror}") from None


def make_directories(path: Path) -> list[Path]:
    missing = [directory for directory in (path, *path.parents) if not directory.exists()]
    path.mkdir(parents=True, exist_ok=True)
    return missing


@contextlib.contextmanager
def one_at_a_time(directory: Path) -> Iterator[None]:
    """Two equal commands at one moment must not both find that there is no such run yet."""
    lock = FileLock(directory)
    lock.acquire(_QUEUE_SECONDS)
    try:
        yield
    finally:
        lock.release()


def next_numbered(directory: Path) -> RunFolder:
    """`mkdir` claims a number atomically, also where locks do not work."""
    while True:
        number = max((int(run.path.name) for run in numbered_runs(directory)), default=0) + 1
        with contextlib.suppress(FileExistsError):
            (path := directory / f"{number:03d}").mkdir(parents=True)
            return RunFolder(path)


def lock_run(folder: RunFolder, patience: float = _PROBE_SECONDS) -> FileLock:
    lock = FileLock(folder.lock_file)
    if not lock.acquire(patience):
        attach = f"tui-trainer attach {shlex.quote(str(folder))}"
        raise LiveElsewhere(f"{folder} is training in another process; watch it with: {attach}")
    return lock


def claim_new(folder: RunFolder, config: Config, made: list[Path], forked_from: Path | None = None) -> Claim:
    taken = [path.name for path in _own_paths(folder) if path.exists() and path != folder.lock_file]
    if taken and not folder.holds_run():
        raise Refusal(f"{folder} holds no run, but has {taken[0]}, which a run would overwrite")
    lock = lock_run(folder)
    if folder.holds_run():
        lock.release()
        raise Refusal(f"{folder} already holds a run, and nothing is ever overwritten; choose another folder")
    if config.settings.seed is None:
        config = config.with_values({"seed": secrets.randbits(31)})
    identity = Identity.new(config.settings.name, config.settings.seed or 0)
    identity.forked_from = None if forked_from is None else str(forked_from)
    claim = Claim(folder, lock, config, identity, made=made)
    try:
        if forked_from is not None:
            _inherit(RunFolder.around(forked_from), folder)
        record_config(claim)
    except OSError:
        _discard(claim)
        lock.release()
        raise
    return claim


def record_config(claim: Claim) -> None:
    identity, config = claim.identity, claim.config
    identity.name, identity.config, identity.slurm_task = config.settings.name, config.flat, slurm_task()
    # Live objects count only by their type, which says too little to match a later call by.
    identity.fingerprint = "" if config.has_live_objects else config.fingerprint
    claim.folder.write_identity(identity)
    write_whole(claim.folder.config, config.to_yaml().encode(errors="backslashreplace"))
    claim.folder.keep(claim.folder.config)


def record_sources(claim: Claim, files: Iterable[Path], *, only_new: bool = False) -> None:
    folder, names = claim.folder, claim.config.source_names
    for file in files:
        name, copy = names.name_of(file), names.copy_of(file, folder.source)
        if only_new and name in claim.identity.sources:
            continue
        if copy != file and (digest := source_digest(file)) is not None:
            claim.identity.sources[name] = digest
            if source_digest(copy) != digest:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy_whole(file, copy)
                folder.keep(copy)
    folder.write_identity(claim.identity)


def open_writer(claim: Claim) -> RunWriter:
    """From here on the claim's folder follows the run."""
    name, redact = claim.config.settings.name, claim.config.redact
    try:
        with writing_to(claim.folder.log):
            writer = RunWriter(
                claim.folder, claim.lock, name, previous=claim.previous, group=claim.group, redact=redact
            )
    except Refusal:
        claim.lock.release()
        raise
    claim.folder = writer.folder
    return writer


def undo(claim: Claim) -> None:
    """Leaves the folder as it was before a launch that was refused."""
    with contextlib.suppress(OSError):
        if claim.previous is None:
            _discard(claim)
        else:
            write_status(claim.folder, claim.previous)


def _discard(claim: Claim) -> None:
    """For a new run only. It leaves whatever else the folder held."""
    for path in _own_paths(claim.folder):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
    for directory in claim.made:
        with contextlib.suppress(OSError):
            directory.rmdir()


def slurm_task() -> str | None:
    job = os.environ.get("SLURM_JOB_ID")
    return job and "/".join(
        [job, *(os.environ.get(f"SLURM_{name}", "") for name in ("ARRAY_TASK_ID", "PROCID"))]
    )


def _own_paths(folder: RunFolder) -> list[Path]:
    files = [folder.identity_file, folder.status_file, folder.config, folder.journal, folder.epochs]
    return [
        *files,
        folder.log,
        folder.model,
        folder.replay,
        folder.checkpoints,
        folder.source,
        folder.lock_file,
    ]


def _inherit(parent: RunFolder | None, folder: RunFolder) -> None:
    """A fork shows its parent's history, and can run without the parent's folder."""
    if parent is None:
        return
    if parent.journal.exists():
        copy_whole(parent.journal, folder.journal)
    inherit_sources(parent, folder)


def inherit_sources(parent: RunFolder, folder: RunFolder) -> None:
    if parent.source.is_dir():
        shutil.copytree(parent.source, folder.source)
