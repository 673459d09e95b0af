"""Deletes a run, or its spare checkpoints.

A run folder may be any folder, even the user's project. So only files with the names that a run gives them
are deleted, and no link is followed.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tui_trainer.errors import LiveElsewhere, Refusal, refusing
from tui_trainer.run import text
from tui_trainer.run.events import Checkpoints
from tui_trainer.run.files import FileLock, is_locked
from tui_trainer.run.folder import RunFolder, find_runs, numbered_runs, retire_number
from tui_trainer.run.journal import encode_events, last_event, open_journal
from tui_trainer.run.read.reader import read_statuses
from tui_trainer.run.read.sweep import is_sweep
from tui_trainer.run.status import read_snapshot

_PROBE_SECONDS = 0.5  # `status` takes the lock for an instant to see whether it is free
_CHECKPOINT = r"checkpoints/(abandoned[/-]segment-\d+[/-])?step-\d{8,}(-\d+)?\.(pt|ckpt|shards/.+)"
# A watched script may write its own `config.yaml` or `model.pt` into the folder.
_OF_ANY_RUN = [
    r"(run|status|mlflow|tags)\.json|events\.(jsonl|summary)|train\.log",
    r"\.lock|\.(command|watchdog)-[^/]+|(checkpoints/)?\.\w+\.unfinished",
    r"tensorboard/(events\.out\.tfevents\.\d+\.tui-trainer|written\.json)",
    rf"{_CHECKPOINT}|checkpoints/(last|best)\.pt",
]
_OF_THE_ENGINE = [
    r"config\.yaml|model\.pt|replay\.json|(epochs|folds)\.csv|source/.+\.pyc?",
    r"images/[^/]+-\d{8,}\.png|nan/batch-\d{8,}\.pt|(curves|probes)/[^/]+\.pt|profiles/[^/]+\.json",
]
_OF_A_SWEEP = [r"\.sweep\.json|(trials|ranking)\.csv|best|\.sweep-lock|\.trials/\d+"]
_OWN_FOLDER = r"(checkpoints|source)(/.+)?|tensorboard|images|nan|curves|probes|profiles|\.trials"  # if empty


class Removal:
    """Making one checks and counts, for the question to the user. Only `carry_out` deletes."""

    def __init__(self, path: Path, *, only_checkpoints: bool = False) -> None:
        """Raises `Refusal`."""
        self.folder, self._only_checkpoints = _exactly(path), only_checkpoints
        self._groups = _groups_around(self.folder)
        if self._groups and not only_checkpoints:
            group = self._groups[-1]
            raise Refusal(f"{self.folder} is a part of {group}, which needs it: delete the whole, or neither")
        self._runs = _with_members(self.folder)
        everyone = [*self._groups[::-1], *self._runs[::-1]]  # the whole first, which is the one to end
        self._launches = {run: _launch_in(run) for run in everyone}
        statuses = dict(zip(everyone, read_statuses(everyone), strict=True))
        for run, status in statuses.items():
            if status.live or any(map(is_locked, [run.lock_file, *run.path.glob(".trials/*")])):
                raise LiveElsewhere(f"{run} is live. End it first, with: tui-trainer ctl {run} quit")
        self.left: list[str] = []  # once the run is deleted, the files that were not its own
        self.state = statuses[self.folder].state
        self.size = sum(file.lstat().st_size for run in self._runs for file in self._files_of(run))

    def carry_out(self) -> str:
        """Returns what to tell the user. Raises `Refusal`."""
        try:
            with contextlib.ExitStack() as locks:
                for run in [*self._groups, self.folder]:
                    locks.enter_context(self._holding(run))
                for member in self._runs[:-1]:  # before anything is gone
                    self._require_unchanged(member)
                for member in self._runs[:-1]:  # one by one: there may be more of them than descriptors
                    with self._holding(member):
                        self._clear(member)
                if not self._only_checkpoints:
                    retire_number(self.folder)
                self._clear(self.folder)
            if self._only_checkpoints:
                return f"{self.folder}: deleted {text.size(self.size)} of checkpoints"
            for run in self._runs:  # NFS keeps a folder for as long as its deleted lock is open
                with contextlib.suppress(OSError):
                    run.path.rmdir()
        except OSError as error:
            raise Refusal(f"cannot delete {error.filename or self.folder}: {error.strerror}") from None
        self.left = sorted(str(file.relative_to(self.folder.path)) for file in _files_below(self.folder.path))
        kept = f", and kept what else its folder holds: {text.some_of(self.left, 4)}" if self.left else ""
        return f"deleted {self.folder}{kept}"

    @contextlib.contextmanager
    def _holding(self, run: RunFolder) -> Iterator[None]:
        """No launch can begin meanwhile, and none may have begun since the user was asked."""
        self._require_unchanged(run)  # first, since locking makes a file
        with FileLock(run.lock_file).held(_PROBE_SECONDS) as is_ours:
            if not is_ours:
                raise LiveElsewhere(f"{run} has been started meanwhile, and is not deleted")
            self._require_unchanged(run)
            yield

    def _require_unchanged(self, run: RunFolder) -> None:
        if _launch_in(run) != self._launches[run]:
            raise LiveElsewhere(f"{run} has been started meanwhile, and is not deleted")

    def _files_of(self, run: RunFolder) -> list[Path]:
        names = {file: file.relative_to(run.path).as_posix() for file in _files_below(run.path)}
        if self._only_checkpoints:
            kept = _kept_checkpoints(run)
            spare = (file for file, name in names.items() if re.fullmatch(_CHECKPOINT, name))
            return [file for file in spare if names[file].partition(".")[0] not in kept]
        further = (
            [] if run.read_identity().watched else _OF_THE_ENGINE + (_OF_A_SWEEP if is_sweep(run) else [])
        )
        pattern = "|".join(_OF_ANY_RUN + further)
        own = (file for file, name in names.items() if re.fullmatch(pattern, name))
        # What makes it a run goes last, so that a deletion which broke off can be repeated.
        return sorted(
            own, key=lambda file: (file == run.lock_file, file == run.identity_file, file == run.ledger)
        )

    def _clear(self, run: RunFolder) -> None:
        steps = run.checkpoint_steps()
        for file in self._files_of(run):
            file.unlink(missing_ok=True)
        for directory, _, _ in os.walk(run.path, topdown=False):
            if re.fullmatch(_OWN_FOLDER, os.path.relpath(directory, run.path)):
                with contextlib.suppress(OSError):  # it holds something else
                    Path(directory).rmdir()
        if self._only_checkpoints:
            _record_removed(run, sorted(set(steps) - set(run.checkpoint_steps())))


def notes_on_forks(removals: Sequence[Removal]) -> Iterator[str]:
    """Of the runs in `runs` and beside these. A fork has its own copy of all that it needs."""
    places = {Path("runs").resolve(), *(one.folder.path.parent for one in removals)}
    places |= {one.folder.path.parent.parent for one in removals if one.folder.path.name.isdecimal()}
    origins: dict[RunFolder, Path] = {}
    for run in {run for place in places for run in find_runs(place)}:
        with contextlib.suppress(Refusal):
            if checkpoint := run.read_identity().forked_from:
                origins[run] = Path(checkpoint)
    for folder in (one.folder for one in removals):
        if forks := sorted(str(run) for run, origin in origins.items() if origin.is_relative_to(folder.path)):
            yield f"forked from {folder}: {', '.join(forks)}"


def _exactly(path: Path) -> RunFolder:
    """Other commands take `runs/NAME` for its newest run, and follow links. This one guesses nothing."""
    path = path.expanduser()
    with refusing(f"cannot read {path}"):
        if path.is_symlink():
            raise Refusal(f"{path} is a link; to delete what it leads to, name {os.path.realpath(path)}")
        if (folder := RunFolder(path.resolve())).holds_run():
            return folder
        if runs := [run for run in numbered_runs(path) if run.holds_run()]:
            count = text.plural(len(runs), "run")
            raise Refusal(f"{path} is not a run, but holds {count}: name each, such as {runs[-1]}")
        raise Refusal(f"{path} is not a tui-trainer run" if path.exists() else f"{path} does not exist")


def _groups_around(folder: RunFolder) -> list[RunFolder]:
    group = RunFolder(folder.path.parent)
    return [group, *_groups_around(group)] if group.holds_run() and folder in group.members() else []


def _with_members(folder: RunFolder) -> list[RunFolder]:
    """Each group comes after its members."""
    members = (member for member in folder.members() if not member.path.is_symlink())
    return [*(run for member in members for run in _with_members(member)), folder]


def _launch_in(run: RunFolder) -> tuple[str, str | None]:
    status = read_snapshot(run)
    return run.read_identity().id, None if status is None else status.launch


def _files_below(directory: Path) -> Iterable[Path]:
    """A link counts as a file, wherever it leads."""
    for parent, folders, files in os.walk(directory):
        yield from (Path(parent, name) for name in files)
        yield from (link for name in folders if (link := Path(parent, name)).is_symlink())


def _best_step(run: RunFolder) -> int | None:
    status = read_snapshot(run)
    return status.best.step if status and status.best else None


def _kept_checkpoints(run: RunFolder) -> set[str]:
    """The best, and the newest: `eval` needs it beside the final weights, and a resume goes on from it."""
    stems = sorted(path.stem for path in run.checkpoints.glob("step-*") if path.stem[5:].isdecimal())[-1:]
    stems += [link.resolve().stem for link in (run.best, run.last)]
    if (best := _best_step(run)) is not None:  # `best.pt` may be a copy
        stems.append(run.checkpoint(best).stem)
    return {f"{run.checkpoints.name}/{stem}" for stem in stems}


def _record_removed(run: RunFolder, steps: list[int]) -> None:
    """The dashboard lists the checkpoints that the journal tells of."""
    if steps and (last := last_event(run.journal)) is not None:
        event = Checkpoints(saved=[], removed=steps, best_step=_best_step(run))
        event.seq, event.time, event.segment, event.step = last.seq + 1, last.time, last.segment, last.step
        with contextlib.closing(open_journal(run)) as journal:
            journal.append(encode_events([event]))
