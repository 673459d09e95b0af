"""The files of a launch's watchdogs, which tell what a stuck or dead trainer cannot.

Each rank has a watchdog, a process of its own (`launch/process/watchdog/`). They keep notes in the run folder
and answer questions that are left there, so all of it works from any host that has the folder. A launch that
ends properly removes these files.
"""

import contextlib
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from tui_trainer.run import stacks, text
from tui_trainer.run.events import Stack, StateChanged
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import stalled
from tui_trainer.run.status import STALL_ALERT, Status, read_snapshot

T = TypeVar("T")

PREFIX = ".watchdog-"

# A step has a pace. Other work, such as an evaluation, has none. Excused work may take as long as it likes.
Work = Literal["step", "other", "excused"]

_ANSWER_SECONDS = 15.0
_ROUND_SECONDS = 0.05
_FRESH_SECONDS = 3.0  # of a stack whose age is not worth telling
_WITH_WORKERS = "w"  # begins such a question


class Stall(Struct, frozen=True):
    text: str
    stacks: list[Stack]
    quits: bool


class Note(Struct, kw_only=True):
    """What a watchdog last knew of its rank."""

    beat: int = 0  # rises while the rank lives, whether or not its own threads get to run
    stack: Stack | None = None
    stack_age: float = 0.0  # in seconds; it grows while native code has the GIL
    memory: int | None = None  # of the process
    host_memory: tuple[int, int] | None = None  # in use, and granted
    out_of_memory: bool = False  # whether the system killed a process for it, just as this one went
    stall: Stall | None = None


class Answer(Struct, frozen=True):
    """To the question where a rank is."""

    ranks: int  # how many there are
    stacks: list[Stack]  # its own, and then those of its loader workers
    work: Work


@dataclass
class Vitals:
    folder: RunFolder
    launch: str

    @classmethod
    def of(cls, folder: RunFolder, status: Status) -> "Vitals":
        """Folds train one by one in the group's process, and the one under way has the watchdog."""
        if (members := status.members) is not None and members.current is not None:
            member = folder.member(members.kind, members.current)
            if (theirs := read_snapshot(member)) is not None:
                return cls(member, theirs.launch)
        return cls(folder, status.launch)

    def file(self, name: str) -> Path:
        return self.folder.path / f"{PREFIX}{self.launch}-{name}"

    def files(self, pattern: str) -> list[Path]:
        with contextlib.suppress(OSError):
            return sorted(self.folder.path.glob(f"{PREFIX}{self.launch}-{pattern}"))
        return []

    def trace(self, rank: int) -> Path:
        """For `faulthandler`. A loader worker's has `-WORKER-PID` after this name."""
        return self.file(f"trace-{rank}")

    def write(self, name: str, content: object) -> None:
        """By way of a name that `clear` knows, since a watchdog may be ended at any moment."""
        if (status := read_snapshot(self.folder)) is None or status.launch != self.launch:
            return  # the folder is being deleted, or was emptied and is another run's now
        with contextlib.suppress(OSError):
            (aside := self.file(f"new-{name}")).write_bytes(msgspec.json.encode(content))
            aside.replace(self.file(name))

    def read(self, name: str, kind: type[T]) -> T | None:
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode(self.file(name).read_bytes(), type=kind)
        return None

    def note(self, rank: int = 0) -> Note | None:
        return self.read(f"note-{rank}", Note)

    def clear(self, *, of_others: bool = False) -> None:
        """This launch's files, or those that earlier ones left."""
        with contextlib.suppress(OSError):
            for file in self.folder.path.glob(f"{PREFIX}*"):
                if file.name.startswith(f"{PREFIX}{self.launch}-") != of_others:
                    file.unlink(missing_ok=True)

    def ask(self, *, with_workers: bool = True) -> list[Answer]:
        """Where each rank is, in their order. Raises OSError for those who may not steer the run."""
        question = (_WITH_WORKERS if with_workers else "") + uuid.uuid4().hex[:12]
        deadline = time.monotonic() + _ANSWER_SECONDS
        answers: dict[int, Answer] = {}
        ranks = 1
        (asked := self.file(f"ask-{question}")).touch()
        try:
            while (
                len(answers) < ranks and time.monotonic() < deadline and self.file(f"ask-{question}").exists()
            ):
                time.sleep(_ROUND_SECONDS)
                for file in self.files(f"answer-{question}-*"):  # NFS would remember that a name was missing
                    rank = int(file.name.rpartition("-")[2])
                    if rank not in answers and (answer := self.read(f"answer-{question}-{rank}", Answer)):
                        answers[rank], ranks = answer, answer.ranks
        finally:
            for file in (asked, *self.files(f"*-{question}*")):
                with contextlib.suppress(OSError):
                    file.unlink()
        silent = (Answer(ranks, [Stack(name_of(ranks, rank), None, [])], "other") for rank in range(ranks))
        return [answers.get(rank, otherwise) for rank, otherwise in enumerate(silent)]

    def questions(self) -> set[str]:
        return {file.name.rpartition("-")[2] for file in self.files("ask-*")}

    def crashes(self, ranks: int) -> Iterator[tuple[str, Stack]]:
        """The signal and the stack of each rank and loader worker that crashed in native code."""
        for file in self.files("trace-*"):
            with contextlib.suppress(OSError, ValueError):
                if (dump := stacks.Dump.parse(file.read_bytes())).signal is not None:
                    numbers = map(int, file.name.partition("-trace-")[2].split("-")[:2])
                    yield dump.signal, stacks.stack_of(name_of(ranks, *numbers), dump.culprit)

    def tell_of_stall(self, status: Status, note: Note | None) -> None:
        """Completes the status of a live launch, which cannot write it while native code has the GIL."""
        if note is not None and note.stall is not None:
            status.stalled, status.stacks = True, note.stall.stacks
            status.alerts[STALL_ALERT] = f"stalled: {note.stall.text}"
            status.forget_pace()

    def tell_of_death(self, status: Status) -> None:
        """Completes the status of a launch whose process has gone."""
        note = self.note() or Note()
        if note.stall is not None and note.stall.quits:
            status.apply(StateChanged(**stalled(note.stall.text)._asdict()))
            status.stacks = note.stall.stacks
            return
        dump = stacks.Dump(None, {}, [])
        with contextlib.suppress(OSError):
            dump = stacks.Dump.parse(self.trace(0).read_bytes())
        stack = note.stack
        if dump.signal is not None:
            fate = f"crashed with {dump.signal}"
            stack = stacks.stack_of(stack.who if stack else name_of(1, 0), dump.culprit)
        elif note.out_of_memory:
            fate = "was killed by SIGKILL for lack of memory"
        else:
            fate = "vanished, as after SIGKILL" if note.beat else "vanished"
        reason = f"its process on {status.host or 'its host'} {fate}{last_known(stack, note)}"
        status.apply(StateChanged(state="lost", reason=reason, ended_by="lost"))
        status.stacks = [stack] if stack and stack.frames else []


def is_for_workers(question: str) -> bool:
    return question.startswith(_WITH_WORKERS)


def name_of(ranks: int, rank: int, worker: int | None = None) -> str:
    if worker is None:
        return f"rank {rank}" if ranks > 1 or rank else "the trainer"
    return f"loader worker {worker}" + (f" of rank {rank}" if ranks > 1 else "")


def last_known(stack: Stack | None, note: Note) -> str:
    """To follow the words on a death."""
    words = f"; it was last at {stacks.place_of(stack)}" if stack and stack.frames else ""
    if words and stack is note.stack and note.stack_age >= _FRESH_SECONDS:
        words += f", {text.duration(note.stack_age)} before"
    if note.memory is not None:
        words += f"; it held {text.size(note.memory)} of memory"
        if note.host_memory is not None:
            words += ", with {} of {} in use".format(*map(text.size, note.host_memory))
    return words
