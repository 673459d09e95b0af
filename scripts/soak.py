"""Kills a run again and again at random moments, and checks that it ends as an unbroken run does.

    python scripts/soak.py [--kills 200] [--seed 0] [--keep DIR] [--turns]

Each launch is the real command in a process group of its own, with loader workers. It is forked from this
script, which has torch loaded, so that the signals land in the trainer's work and not in Python's imports.
"""

import argparse
import contextlib
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from tui_trainer.cli.main import main as tui_trainer
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.status import Status, read_snapshot

PARTS = Path(__file__).resolve().parents[1] / "tests" / "support" / "parts.py"
CONFIG = f"""
device: cpu
data:
  train: {{_target_: "{PARTS}:Augmented", count: 46}}
  val: {{_target_: "{PARTS}:Augmented", count: 20, seed: 1}}
  test: {{_target_: "{PARTS}:points", seed: 2}}
  batch_size: 4
  workers: 2
model: {{_target_: "{PARTS}:net", dropout: 0.2, batch_norm: true}}
loss: CrossEntropyLoss
metrics: [accuracy]
optimizer: {{_target_: AdamW, lr: 0.01}}
scheduler: {{_target_: CosineAnnealingWarmRestarts, T_0: 50}}
train: {{steps: 1000000000, accumulate: 2}}
checkpoint: {{every_steps: 4}}
"""
GANS = PARTS.parents[1] / "engine" / "turns" / "gans.py"
TURNS = f"""
extends: plain.yaml
model: "{GANS}:Pair"
metrics: []
turns:
  d: {{match: d.*, step: "{GANS}:d_step", clip_norm: 1}}
  g: {{match: g.*, step: "{GANS}:g_step", every: 3}}
callbacks:
  ema: {{_target_: EMA, match: g.*, decay: 0.9}}
"""
KILL, TERM, INT, HUP, USR1 = (signal.Signals[f"SIG{name}"] for name in ("KILL", "TERM", "INT", "HUP", "USR1"))
VOLLEYS = [
    [KILL],
    [KILL],
    [KILL],
    [TERM],
    [INT],
    [TERM, TERM],
    [INT, INT],
    [TERM, KILL],
    [USR1, KILL],
    [HUP, TERM],
]
PATIENCE_SECONDS = 120


class SoakFailed(Exception):
    pass


def start(*words: str) -> int:
    sys.stdout.flush()
    if pid := os.fork():
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        return pid
    try:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        output = os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(output, 1)
        os.dup2(output, 2)
        signal.signal(INT, signal.SIG_DFL)
        sys.argv = ["tui-trainer", *words]
        tui_trainer()
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(1)


def wait_for(condition: Callable[[], object], pid: int, what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            os.killpg(pid, KILL)
            raise SoakFailed(f"gave up waiting for {what}")
        time.sleep(0.01)


def group_lives(group: int) -> bool:
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def exit_code(pid: int) -> int:
    """As a shell gives it, once the launch and all its workers are gone."""
    wait_for(lambda: not group_lives(pid), pid, "the launch and its workers to end")
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return code if code >= 0 else 128 - code


def run(*words: str) -> None:
    if code := os.waitstatus_to_exitcode(os.waitpid(start(*words), 0)[1]):
        raise SoakFailed(f"tui-trainer {' '.join(words)} exited with {code}")


def status_of(run_dir: str) -> Status:
    return read_snapshot(RunFolder(Path(run_dir).absolute())) or Status()


def newest_checkpoint() -> int:
    return max(RunFolder(Path("soaked")).checkpoint_steps(), default=0)


def launch_and_kill(chance: random.Random, start_seconds: float | None) -> tuple[str, float | None]:
    """Returns what was sent, and how long a launch takes to begin training."""
    newest = newest_checkpoint()
    began, pid = time.monotonic(), start("job.yaml", "--run-dir", "soaked")

    def has_reached(step: int) -> bool:
        status = status_of("soaked")
        trains = (status.pid, status.state) == (pid, "running") and status.step >= step
        return trains or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE

    if chance.random() < 0.25 and start_seconds is not None:
        time.sleep(chance.uniform(0, 1.5 * start_seconds))
    else:
        wait_for(lambda: has_reached(0), pid, "training to begin")
        start_seconds, goal = time.monotonic() - began, newest + chance.randrange(16)
        wait_for(lambda: has_reached(goal), pid, f"step {goal}")
        time.sleep(chance.uniform(0, 0.2))
    volley, send = chance.choice(VOLLEYS), chance.choice([os.kill, os.killpg])
    for number in volley:
        send(pid, number)
        time.sleep(chance.uniform(0, 0.03))
    sent = "+".join(number.name for number in volley)
    if (code := exit_code(pid)) - 128 not in volley:
        raise SoakFailed(f"a launch exited with {code} after {sent}")
    status, saved = status_of("soaked"), newest_checkpoint()
    has_left = (status.pid, status.state) == (pid, "interrupted") and "before training" not in status.reason
    if saved < newest or (has_left and saved != status.step):
        raise SoakFailed(f"after {sent} at step {status.step}, the newest checkpoint is of step {saved}")
    return sent, start_seconds


def soak(kills: int, seed: int, turns: bool) -> None:
    Path("plain.yaml").write_text(CONFIG, encoding="utf-8")
    Path("job.yaml").write_text(TURNS if turns else CONFIG, encoding="utf-8")
    chance, start_seconds, tally = random.Random(seed), None, Counter[str]()
    for count in range(1, kills + 1):
        sent, start_seconds = launch_and_kill(chance, start_seconds)
        tally[sent] += 1
        print(f"{count:4}  {sent:16} at step {status_of('soaked').step}")

    steps = newest_checkpoint() + 25
    for name, workers in (("soaked", 2), ("unbroken", 0)):
        run("job.yaml", "--run-dir", name, f"train.steps={steps}", f"data.workers={workers}")
        run("export", name, f"{name}.csv")
    soaked, unbroken = (torch.load(f"{name}/model.pt", weights_only=True) for name in ("soaked", "unbroken"))
    if soaked.keys() != unbroken.keys() or not all(torch.equal(soaked[key], unbroken[key]) for key in soaked):
        raise SoakFailed("the weights differ from the unbroken run's")
    for one, other in (("soaked.csv", "unbroken.csv"), ("soaked/epochs.csv", "unbroken/epochs.csv")):
        if Path(one).read_bytes() != Path(other).read_bytes():
            raise SoakFailed(f"{one} differs from {other}")
    print(", ".join(f"{count} {sent}" for sent, count in tally.most_common()))
    print(f"{kills} kills in {steps} steps: the weights and the history equal an unbroken run's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="work in this new folder, and leave it there")
    parser.add_argument("--turns", action="store_true", help="train a GAN")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1)])  # the first optimizer imports as much again as torch did
    scratch = tempfile.mkdtemp()  # each fork would remove a `TemporaryDirectory` as it exits
    os.environ["TMPDIR"] = tempfile.tempdir = scratch  # for what killed workers leave behind
    if options.keep is not None:
        options.keep.mkdir(parents=True)
    os.chdir(options.keep or scratch)
    try:
        soak(options.kills, options.seed, options.turns)
    except SoakFailed as failure:
        last_lines = Path("output.txt").read_text(errors="replace").splitlines()[-30:]
        sys.exit("\n".join([*last_lines, f"FAILED: {failure}"]))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
