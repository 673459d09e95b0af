import collections
import sys
from pathlib import Path

from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.history import history
from tui_trainer.run.read.reader import read_status

SCRIPTS = Path(__file__).with_name("scripts")
WATCH = ("run", "--run-dir", "run")
PYTHON = sys.executable


def curves(run="run"):
    """By name and step."""
    found = collections.defaultdict(dict)
    for step, _, name, value in history(Path(run, "events.jsonl")):
        found[name][step] = value
    return found


def by_step(values):
    return dict(enumerate(values, 1))


def status(run="run"):
    return read_status(RunFolder(Path(run).absolute()))
