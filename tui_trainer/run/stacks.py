"""Where a process is in its code: from Python's frames or from `faulthandler`, and spelled for people."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tui_trainer.run.events import Stack

Frames = list[str]  # each as "PATH:LINE in FUNCTION", the outermost first

_OURS = f"{Path(__file__).parents[1]}/"
_OF_A_LIBRARY = re.compile(r"<|.*/(site-packages|dist-packages|lib(64)?/python3[.\dt]*|tui_trainer)/")
_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)
_THREAD = re.compile(r"^(Current thread|Thread|Stack) (0x[0-9a-f]+)?.*\n((?:  .*\n)*)", re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")
_SIGNALS = {"Segm": "SIGSEGV", "Abor": "SIGABRT", "Bus ": "SIGBUS", "Floa": "SIGFPE", "Ille": "SIGILL"}
_FORKED_AT = " in _worker_loop"  # a loader worker still has the frames of the thread that forked it
_MOST_FRAMES = 30
_MOST_NAMED = 3


class Dump(NamedTuple):
    """What `faulthandler` wrote."""

    signal: str | None  # if it was a crash
    threads: dict[int, Frames]
    current: Frames  # of the thread that got the signal, if that runs Python

    @classmethod
    def parse(cls, data: bytes) -> "Dump":
        words = data.decode(errors="replace")
        _, crashed, words = words.rpartition("Fatal Python error: ")
        threads: dict[int, Frames] = {}
        current: Frames = []
        for title, number, lines in _THREAD.findall(words):
            frames = [_unescaped(f"{path}:{line} in {name}") for path, line, name in _FRAME.findall(lines)]
            threads[int(number or "0", 16)] = frames[::-1]
            current = current if title == "Thread" else frames[::-1]
        return cls(_SIGNALS.get(words[:4], "SIGABRT") if crashed else None, threads, current)

    @property
    def culprit(self) -> Frames:
        """A native thread has no frames, and works for the engine's."""
        engines = (one for one in self.threads.values() if any("/tui_trainer/engine/" in at for at in one))
        return self.current or next(engines, [])


def _unescaped(words: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)), words)


def stack_of(who: str, frames: Frames) -> Stack:
    """From the user's outermost frame inwards, or else from our innermost."""
    frames = frames[max((at for at, frame in enumerate(frames) if frame.endswith(_FORKED_AT)), default=0) :]
    users = [at for at, frame in enumerate(frames) if not _OF_A_LIBRARY.match(frame)]
    ours = [at for at, frame in enumerate(frames) if frame.startswith(_OURS)]
    first = users[0] if users else ours[-1] if ours else 0
    return Stack(who, frames[users[-1]] if users else None, frames[first:][-_MOST_FRAMES:])


def place_of(stack: Stack) -> str:
    """Short, with the file's name alone."""
    path, _, rest = (stack.line or stack.frames[-1]).rpartition(":")
    return f"{Path(path).name}:{rest}"


def in_a_sentence(stacks: Sequence[Stack]) -> str:
    """The users' lines, the rarest first: where one rank holds up the others, it is alone."""
    known = [stack for stack in stacks if stack.frames]
    places: dict[str, list[str]] = {}
    for stack in [stack for stack in known if stack.line] or known[:1]:
        places.setdefault(place_of(stack), []).append(stack.who)
    rarest = sorted(places.items(), key=lambda item: len(item[1]))[:_MOST_NAMED]
    return "; ".join(
        f"{who[0]} is at {place}" if len(who) == 1 else f"{who[0]} and {len(who) - 1} more are at {place}"
        for place, who in rarest
    )


def report(stacks: Sequence[Stack]) -> list[str]:
    """Those that are alike come once. An arrow marks the user's innermost line."""
    alike: dict[tuple[str | None, tuple[str, ...]], list[str]] = {}
    for stack in stacks:
        alike.setdefault((stack.line, tuple(stack.frames)), []).append(stack.who)
    lines = []
    for (line, frames), who in alike.items():
        lines.append(f"{', '.join(dict.fromkeys(who))}:{'' if frames else ' no answer'}")
        shown = [line, "...", *frames] if line and line not in frames else frames
        lines += [f"  {'>' if frame == line else ' '} {_shortened(frame)}" for frame in shown]
    return lines


def _shortened(frame: str) -> str:
    found = _OF_A_LIBRARY.match(frame)
    if found is None or found[1] is None:
        return frame
    return frame[found.start(1) if found[1] == "tui_trainer" else found.end() :]
