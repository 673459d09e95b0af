"""Makes, locks and fills a run folder, and puts it back as it was if its launch is refused."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tui_trainer.config import Config
from tui_trainer.engine.start import Start
from tui_trainer.errors import LiveElsewhere, Refusal, refusing
from tui_trainer.launch.summary import attach_hint
from tui_trainer.run.events import Event, Level
from tui_trainer.run.files import FileLock, copy_whole, write_whole
from tui_trainer.run.folder import Identity, RunFolder, numbered_runs, source_digest
from tui_trainer.run.status import Status, write_status
from tui_trainer.run.write.writer import RunWriter

Note = tuple[Level, str]

RUNS = Path("runs")
_PROBE_SECONDS = 0.5  # `status` takes the lock for an instant to see whether it is free


@dataclass
class Claim:
    """A run folder that this process has locked, and what to train in it."""

    folder: RunFolder
    lock: FileLock
    config: Config
    identity: Identity
    start: Start = field(default_factory=Start)
    notes: list[Note] = field(default_factory=list)
    previous: Status | None = None  # None for a new run
    made: list[Path] = field(default_factory=list)  # directories, innermost first
    group: RunFolder | None = None  # the run that it is a member of
    on_event: Callable[[Event], None] = lambda _: None  # for its writer, and those of its members

    def open_writer(self) -> RunWriter:
        """From here on `folder` follows the run, if it is moved."""
        name, redact = self.config.settings.name, self.config.redact
        try:
            with writing_to(self.folder.log):
                writer = RunWriter(
                    self.folder, self.lock, name, previous=self.previous, group=self.group, redact=redact
                )
        except Refusal:
            self.lock.release()
            raise
        self.folder, writer.on_event = writer.folder, self.on_event
        return writer

    def record_config(self) -> None:
        identity, config = self.identity, self.config
        identity.name, identity.config, identity.slurm_task = config.settings.name, config.flat, slurm_task()
        # Live objects count only by their type, which says too little to match a later call by.
        identity.fingerprint = "" if config.has_live_objects else config.fingerprint
        self.folder.write_identity(identity)
        write_whole(self.folder.config, config.to_yaml().encode(errors="backslashreplace"))
        self.folder.keep(self.folder.config)

    def record_sources(self, files: Iterable[Path], *, only_new: bool = False) -> None:
        names = self.config.source_names
        for file in files:
            name, copy = names.name_of(file), names.copy_of(file, self.folder.source)
            if only_new and name in self.identity.sources:
                continue
            if copy != file and (digest := source_digest(file)) is not None:
                self.identity.sources[name] = digest
                if source_digest(copy) != digest:
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    copy_whole(file, copy)
                    self.folder.keep(copy)
        self.folder.write_identity(self.identity)

    def inherit_sources(self, parent: RunFolder) -> None:
        if parent.source.is_dir():
            with writing_to(self.folder.path):
                shutil.copytree(parent.source, self.folder.source)

    def undo(self) -> None:
        """Leaves the folder as it was before the claim, with whatever else it held."""
        with contextlib.suppress(OSError):
            if self.previous is not None:
                write_status(self.folder, self.previous)
                return
            for path in (*_own_paths(self.folder), self.folder.lock_file):
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)
            for directory in self.made:
                directory.rmdir()


def claim_new(config: Config, run_dir: Path | None, forked_from: Path | None = None) -> Claim:
    folder, lock, made = lock_new_run(config.folder_name, run_dir)
    with writing_to(folder.path):
        if config.settings.seed is None:
            config = config.with_values({"seed": secrets.randbits(31)})
        identity = Identity.new(config.settings.name, config.settings.seed or 0)
        identity.forked_from = None if forked_from is None else str(forked_from)
        claim = Claim(folder, lock, config, identity, notes=[("info", f"new run in {folder}")], made=made)
        try:
            # A fork shows its parent's history, and can run without the parent's folder.
            if parent := forked_from and RunFolder.around(forked_from):
                if parent.journal.exists():
                    copy_whole(parent.journal, folder.journal)
                claim.inherit_sources(parent)
            claim.record_config()
        except (OSError, Refusal):
            claim.undo()
            lock.release()
            raise
    return claim


def lock_new_run(name: str, run_dir: Path | None) -> tuple[RunFolder, FileLock, list[Path]]:
    """Without `run_dir`, the next number in `runs/NAME`. The list is of the directories that it has made."""
    path = (RUNS / name if run_dir is None else run_dir.expanduser()).absolute()
    with writing_to(path):
        made = make_directories(path)
        if run_dir is None:
            path = _make_numbered(path)
            made.insert(0, path)
        return RunFolder(path), _lock_unused(RunFolder(path)), made


def lock_run(folder: RunFolder, patience: float = _PROBE_SECONDS) -> FileLock:
    lock = FileLock(folder.lock_file)
    with writing_to(folder.path):
        if not lock.acquire(patience):
            attach = attach_hint(folder)
            raise LiveElsewhere(f"{folder} is training in another process; watch it with: {attach}")
    return lock


def _lock_unused(folder: RunFolder) -> FileLock:
    taken = [path.name for path in _own_paths(folder) if path.exists()]
    if taken and not folder.holds_run():
        raise Refusal(f"{folder} holds no run, but has {taken[0]}, which a run would overwrite")
    lock = lock_run(folder)
    if folder.holds_run():
        lock.release()
        raise Refusal(f"{folder} already holds a run, and nothing is ever overwritten; choose another folder")
    return lock


def _own_paths(folder: RunFolder) -> list[Path]:
    files = [folder.identity_file, folder.status_file, folder.config, folder.journal, folder.epochs]
    return [*files, folder.log, folder.model, folder.replay, folder.ledger, folder.checkpoints, folder.source]


def _make_numbered(directory: Path) -> Path:
    """`mkdir` claims a number atomically, also where locks do not work."""
    while True:
        number = max((int(run.path.name) for run in numbered_runs(directory)), default=0) + 1
        path = directory / f"{number:03d}"
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            return path


def make_directories(path: Path) -> list[Path]:
    missing = [directory for directory in (path, *path.parents) if not directory.exists()]
    path.mkdir(parents=True, exist_ok=True)
    return missing


def writing_to(path: Path) -> contextlib.AbstractContextManager[None]:
    return refusing(f"cannot write to {path}")


def slurm_task() -> str | None:
    job = os.environ.get("SLURM_JOB_ID")
    return job and "/".join(
        [job, *(os.environ.get(f"SLURM_{name}", "") for name in ("ARRAY_TASK_ID", "PROCID"))]
    )
