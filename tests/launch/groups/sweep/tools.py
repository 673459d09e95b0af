import csv
from pathlib import Path

from tests.support.process import wait_for
from tests.support.training import Trained, small_job, write_config
from tui_trainer.run.events import Launched
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.sweep import is_sweep, read_sweep

PARTS = Path(__file__).with_name("parts.py")
SWEEP = ("sweep", "job.yaml", "--run-dir", "sweep")


def write_job(**keys):
    write_config(small_job(step={"_target_": f"{PARTS}:step"}, metrics=[]) | keys)


def rows(file):
    with Path(file).open(newline="") as table:
        return list(csv.DictReader(table))


def trial(number, sweep="sweep"):
    return Trained(f"{sweep}/trial-{number:03d}")


def launches(sweep="sweep"):
    return [len(Trained(one.path).events(Launched)) for one in RunFolder(Path(sweep)).members()]


def trials(sweep="sweep"):
    folder = RunFolder(Path(sweep).absolute())
    return read_sweep(folder).trials if is_sweep(folder) else []


def states(sweep="sweep"):
    return [one.state for one in trials(sweep)]


def wait_until_training(*numbers):
    def are_training():
        return set(numbers) <= {one.number for one in trials() if one.state == "running" and one.step >= 3}

    wait_for(are_training, f"the trials {numbers} to train")
