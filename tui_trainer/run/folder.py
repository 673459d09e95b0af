"""The layout of a run folder, and the small file that says which run it holds."""

import contextlib
import hashlib
import os
import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from tui_trainer.errors import Refusal
from tui_trainer.run import strict_json
from tui_trainer.run.files import AppendOnlyFile, write_whole

T = TypeVar("T")

FORMAT = 1  # of the journal, the checkpoints, `run.json` and `status.json`
IDENTITY_FILE = "run.json"

_RETIRED = ".deleted-"  # and a number
_CHECKPOINT_NAME = re.compile(r"step-(\d+)\.pt")


class MemberKind(NamedTuple):
    whole: str  # what a group of them is
    digits: int  # of the number in its folder's name


MEMBER_KINDS = {"fold": MemberKind("a cross-validation", digits=1), "trial": MemberKind("a sweep", digits=3)}


class NewerFormat(Refusal):
    """A later release wrote the file."""


class Identity(msgspec.Struct, kw_only=True):
    """`run.json`: enough to match a command to the run, and to list it, without reading the journal."""

    format: int = FORMAT
    id: str
    name: str
    created: float
    seed: int
    fingerprint: str
    config: dict[str, Any]  # the latest launch's, by dotted key
    sources: dict[str, str] = {}  # digests of the user's Python files, by path
    slurm_task: str | None = None
    forked_from: str | None = None
    watched: bool = False  # a script's own loop, so `config` is only there to be shown

    @classmethod
    def new(cls, name: str, seed: int = 0) -> "Identity":
        return cls(id=uuid.uuid4().hex, name=name, created=time.time(), seed=seed, fingerprint="", config={})


class _Place:
    """A path inside a run folder."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, folder: "RunFolder", _: type) -> Path:
        return folder.path / self._name


class RunFolder:
    """At a fixed path. `TrackedFolder` and `OwnedFolder` follow a live run."""

    foreign = False  # whether another program wrote it, so that it has scalars and nothing else

    identity_file = _Place(IDENTITY_FILE)
    status_file = _Place("status.json")
    lock_file = _Place(".lock")
    config = _Place("config.yaml")
    source = _Place("source")
    journal = _Place("events.jsonl")
    summary = _Place("events.summary")
    epochs = _Place("epochs.csv")
    log = _Place("train.log")
    model = _Place("model.pt")
    replay = _Place("replay.json")
    tensorboard = _Place("tensorboard")
    mlflow = _Place("mlflow.json")
    tags = _Place("tags.json")
    checkpoints = _Place("checkpoints")
    last = _Place("checkpoints/last.pt")
    best = _Place("checkpoints/best.pt")
    ledger = _Place(".sweep.json")  # users have a `sweep.json` of their own, for Weights & Biases
    ranking = _Place("ranking.csv")

    def __init__(self, path: Path) -> None:
        self._path = path

    @property
    def path(self) -> Path:
        return self._path

    @property
    def last_seen(self) -> Path:
        """The path without a look at the disk, for what needs it at every step."""
        return self._path

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunFolder) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"RunFolder({self.path!r})"

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        """The run in `path`. For a folder of numbered runs, such as `runs/NAME`, the newest."""
        folder = cls(path.expanduser().absolute())
        if folder.holds_run():
            return folder
        if numbered := [run for run in numbered_runs(folder.path) if run.holds_run()]:
            return numbered[-1]
        if any(is_event_file(file) for top in ("", "*/") for file in folder.path.glob(f"{top}*tfevents*")):
            raise Refusal(
                f"{path} is not a run folder: it holds TensorBoard's files, which have no weights and take "
                "no commands. They work with attach, status, ls and export to a .csv file"
            )
        raise Refusal(f"{path} is not a run folder" if folder.path.exists() else f"{path} does not exist")

    @classmethod
    def around(cls, checkpoint: Path) -> "RunFolder | None":
        """The run that a checkpoint file lies in."""
        for parent in checkpoint.absolute().parents:
            if parent.name == "checkpoints" and (folder := cls(parent.parent)).holds_run():
                return folder
        return None

    def __str__(self) -> str:
        """The shortest path that leads here from the working directory."""
        path = self.path
        with contextlib.suppress(ValueError, FileNotFoundError):  # it lies elsewhere, or is deleted
            path = path.relative_to(Path.cwd())
        return str(path)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}.pt"

    def checkpoint_steps(self) -> list[int]:
        names = (_CHECKPOINT_NAME.fullmatch(path.name) for path in self.checkpoints.glob("step-*.pt"))
        return sorted(int(name[1]) for name in names if name)

    def member(self, kind: str, number: int) -> "RunFolder":
        return _Member(self, f"{kind}-{number:0{MEMBER_KINDS[kind].digits}d}")

    def members(self) -> list["RunFolder"]:
        """The runs of a group that have begun."""
        names = [path.name for kind in MEMBER_KINDS for path in self.path.glob(f"{kind}-*")]
        members = (_Member(self, name) for name in sorted(names, key=lambda name: (len(name), name)))
        return [member for member in members if member.holds_run()]

    def table(self, kind: str) -> Path:
        """A group's members side by side."""
        return self.path / f"{kind}s.csv"

    def single(self) -> "RunFolder":
        """For commands that need one model."""
        if members := self.members():
            kind = members[0].path.name.partition("-")[0]
            raise Refusal(
                f"{self} is {MEMBER_KINDS[kind].whole}; name one of its {kind}s, such as {members[0]}"
            )
        return self

    def own_config(self) -> Path:
        """For commands that build the job."""
        if self.ledger.exists():
            raise Refusal(
                f"{self} is a sweep, which its own sweep command continues; "
                f"for one run, name a trial, such as {self.member('trial', 1)}"
            )
        if not self.config.exists() and self.holds_run() and self.read_identity().watched:
            raise Refusal(f"{self} is a watched script, and has no config: only the script can build its job")
        return self.config

    def holds_run(self) -> bool:
        return self.identity_file.is_file()

    def read_identity(self) -> Identity:
        return read_versioned(self.identity_file, Identity)

    def write_identity(self, identity: Identity) -> None:
        write_whole(self.identity_file, msgspec.json.format(strict_json.encode(identity)) + b"\n")
        self.keep(self.identity_file)

    def keep(self, *files: Path) -> None:
        """In a live run, these files as they are now outlast a deletion of the folder."""

    def appending(self, path: Path, limit: int | None = None) -> AppendOnlyFile:
        """In a live run, the file outlasts a deletion of the folder."""
        return AppendOnlyFile(path, limit)


class _Member(RunFolder):
    """A run inside another's folder, wherever that goes."""

    def __init__(self, group: RunFolder, name: str) -> None:
        super().__init__(group.path / name)
        self._group = group

    @property
    def path(self) -> Path:
        return self._group.path / self._path.name


class _Versioned(msgspec.Struct):
    format: int


def read_versioned(file: Path, kind: type[T]) -> T:
    """Raises `Refusal`."""
    try:
        return decode_versioned(file.read_bytes(), kind, file)
    except OSError as error:
        raise Refusal(f"cannot read {file}: {error.strerror}") from None
    except msgspec.DecodeError as error:
        raise Refusal(f"{file} is damaged: {error}") from None


def decode_versioned(data: bytes, kind: type[T], file: Path) -> T:
    """Look at the format number first: a newer file may not fit `kind` at all."""
    require_known_format(strict_json.decode(data, _Versioned).format, file)
    return strict_json.decode(data, kind)


def require_known_format(number: int, file: Path) -> None:
    if number > FORMAT:
        raise NewerFormat(
            f"{file} has format {number}, and this tui-trainer reads formats up to {FORMAT}: "
            "it was written by a newer version, so upgrade to open it"
        )


def is_event_file(file: "Path | os.DirEntry[str]") -> bool:
    """By TensorBoard's own rule."""
    return "tfevents" in file.name and not file.name.endswith(".profile-empty") and file.is_file()


def numbered_runs(directory: Path) -> list[RunFolder]:
    """The folders `001`, `002`, ... in a directory, oldest first, with the highest that `rm` has deleted."""
    names = {path.name.removeprefix(_RETIRED) for path in directory.glob("*")}
    return [RunFolder(directory / name) for name in sorted(filter(str.isdecimal, names), key=int)]


def retire_number(run: RunFolder) -> None:
    """Before a run is deleted: notes and links may name its number, and must never lead to another run."""
    if (number := run.path.name).isdecimal():
        run.path.with_name(f"{_RETIRED}{number}").touch()
        marks = (
            mark for mark in run.path.parent.glob(f"{_RETIRED}*") if mark.name[len(_RETIRED) :].isdecimal()
        )
        for lower in sorted(marks, key=lambda mark: int(mark.name[len(_RETIRED) :]))[:-1]:
            lower.unlink(missing_ok=True)


def find_runs(directory: Path, depth: int = 4) -> Iterator[RunFolder]:
    """The runs in or below a directory. Folders that we may not read are passed over."""
    try:
        if (folder := RunFolder(directory.absolute())).holds_run():
            yield folder
            return
        children = sorted(path for path in directory.iterdir() if path.is_dir()) if depth else []
    except OSError:
        return
    for child in children:
        if not child.name.startswith("."):
            yield from find_runs(child, depth - 1)


def source_digest(file: Path) -> str | None:
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    except OSError:
        return None


def differing_keys(configs: Sequence[Mapping[str, Any]]) -> list[str]:
    """The dotted keys that do not have the same value in all of these configs."""
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]
