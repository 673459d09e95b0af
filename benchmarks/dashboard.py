"""What the dashboard costs, and how fresh and quick it is meanwhile."""

import itertools
import json
import random
import re
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import percentile_95, report
from benchmarks.terminal import Terminal, headless, until, wait_until_training, write_job
from tui_trainer.run.commands import Action, Command
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.reader import FolderLink
from tui_trainer.run.status import Status

_TURN_SECONDS, _WATCH_SECONDS = 3.0, 20.0
# Each key, and text that only its answer has.
VIEW_KEYS = (("2", "grad_norm"), ("1", "samples/s"))
_KEYS = {
    "a steering key": (("s", "save"), ("l", "lr 0.5x")),
    "another view": VIEW_KEYS,
    "opening or closing help": (("?", "Pause or continue"), ("?", "samples/s")),
    "opening the palette, or Esc": (("\x10", "Save a checkpoint"), ("\x1b", "││")),
    "opening a prompt, or Esc": (("L", "Set the learning rate"), ("\x1b", "││")),
    "another theme": tuple(("t", f"theme: {name}") for name in ("light", "terminal", "dark")),
}


def beside_training(rounds: int) -> None:
    """The small job with the dashboard at 120x40. It takes turns with a headless run, by pausing."""
    job = write_job("shown", stamps_file=str(Path("stamps.json").absolute()))
    with Terminal(job, "--run-dir", "shown") as terminal:
        wait_until_training("shown")
        time.sleep(_TURN_SECONDS)
        _send("shown", "pause")
        with headless(write_job("unseen"), run_dir="unseen"):
            _send("unseen", "pause")
            marks, ratios = [_speed_in_a_turn("unseen")], []
            for _ in range(2 * rounds):
                speed = _speed_in_a_turn("shown")
                marks.append(_speed_in_a_turn("unseen"))
                ratios.append(2 * speed / (marks[-2] + marks[-1]))
        paused = _wait(_WATCH_SECONDS / 2)
        _send("shown", "continue")
        time.sleep(_TURN_SECONDS)
        watched = _wait(_WATCH_SECONDS)
        delays = {kind: key_delays(terminal, 4 * rounds, keys) for kind, keys in _KEYS.items()}
    frames = [(at, rows) for at, rows in terminal.frames() if watched[0] <= at < watched[1]]
    report("speed as a share of headless", ratios)
    report("output while training", terminal.bytes_per_second(*watched) / 1000, "KB/s")
    report("output while paused", terminal.bytes_per_second(*paused) / 1000, "KB/s")
    report("the oldest that the step count got", max(_ages(frames)), "s")
    for title in ("loss", "accuracy"):
        report(f"the longest that the {title} chart stood still", max(_standstills(frames, title)), "s")
    for kind, seconds in delays.items():
        report(f"{kind}, 95th percentile", 1000 * percentile_95(seconds), "ms", 0)


def attached(rounds: int) -> None:
    """A dashboard attached to a run of 100 steps a second."""
    job = write_job("slow", "Slow", in_features=784, out_features=10)
    with headless(job, "speed.threads=1", run_dir="run"), Terminal("attach", "run") as terminal:
        terminal.time_of("samples/s")
        time.sleep(_TURN_SECONDS)
        loads = [terminal.worker().cpu_percent(_TURN_SECONDS) for _ in range(rounds)]
        report("the run's speed", FolderLink(RunFolder(Path("run"))).status().steps_per_second or 0, "1/s", 0)
    report("the dashboard's share of a core", loads, "%", 1)


def key_delays(terminal: Terminal, count: int, keys: tuple[tuple[str, str], ...]) -> list[float]:
    delays, moments = [], random.Random(0)
    for key, answer in itertools.islice(itertools.cycle(keys), count):
        time.sleep(moments.uniform(0.2, 0.5))
        pressed = terminal.press(key)
        delays.append(terminal.time_of(answer, pressed) - pressed)
    return delays


def _send(run_dir: str, action: Action) -> Status:
    link, command = FolderLink(RunFolder(Path(run_dir))), Command(action, source="ctl")
    link.send(command)
    until(lambda: any(answer.id == command.id for answer in link.status().answers))
    return link.status()


def _speed_in_a_turn(run_dir: str) -> float:
    """By the run's own clock, which stands still in a pause."""
    before = FolderLink(RunFolder(Path(run_dir))).status()
    _send(run_dir, "continue")
    time.sleep(_TURN_SECONDS)
    after = _send(run_dir, "pause")
    return (after.step - before.step) / (after.seconds - before.seconds)


def _wait(seconds: float) -> tuple[float, float]:
    began = time.monotonic()
    time.sleep(seconds)
    return began, time.monotonic()


def _ages(frames: list[tuple[float, list[str]]]) -> Iterator[float]:
    """For each frame, how long the step that it showed had been over when the next frame came."""
    stamps = json.loads(Path("stamps.json").read_text())
    for (_, rows), (replaced, _) in itertools.pairwise(frames):
        if shown := re.search(r"step +([\d,]+)/", rows[0]):
            yield replaced - stamps[int(shown[1].replace(",", ""))]


def _standstills(frames: list[tuple[float, list[str]]], title: str) -> list[float]:
    screen = frames[-1][1]
    top, left = next((y, row.index(f"╭─ {title}")) for y, row in enumerate(screen) if f"╭─ {title}" in row)
    right = screen[top].index("╮", left)
    bottom = next(y for y in range(top, len(screen)) if screen[y][left] == "╰")
    pictures = [(at, [row[left:right] for row in rows[top:bottom]]) for at, rows in frames]
    changes = [at for (_, before), (at, now) in itertools.pairwise(pictures) if now != before]
    return [later - earlier for earlier, later in itertools.pairwise([frames[0][0], *changes, frames[-1][0]])]
