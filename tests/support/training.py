"""Whole launches in the test's own process, which take a fraction of a second."""

from pathlib import Path

import torch
import yaml

from tui_trainer.launch.groups.group import start_runner
from tui_trainer.launch.resolve.choosing import NothingToTrain, Request, choose
from tui_trainer.run import events
from tui_trainer.run.commands import parse_command
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import read_events
from tui_trainer.run.read.history import history
from tui_trainer.run.read.reader import read_status
from tui_trainer.run.write.reporter import Recorder

PARTS = Path(__file__).with_name("parts.py")


def part(name, **arguments):
    return {"_target_": f"{PARTS}:{name}", **arguments}


def small_job(**keys):
    """Three epochs of six steps, with augmentation, dropout and BatchNorm."""
    return {
        "name": "small",
        "device": "cpu",
        "data": {"train": part("Augmented"), "val": part("points", count=10, seed=1), "batch_size": 4},
        "model": part("net", dropout=0.2, batch_norm=True),
        "loss": "CrossEntropyLoss",
        "metrics": ["accuracy"],
        "optimizer": {"_target_": "AdamW", "lr": 0.01},
        "train": {"epochs": 3},
        "log": {"system": False},
    } | keys


def scripted(values, **keys):
    """A job of one step an epoch, whose `val/score` follows the list."""
    config = small_job(step=part("scored", scores=values), monitor={"name": "val/score", "mode": "max"})
    config["data"] |= {"batch_size": 22}
    return config | {"metrics": [], "train": {"epochs": len(values)}} | keys


def write_config(config, path="job.yaml"):
    Path(path).write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
    return Path(path).absolute()


class Trained:
    """A run folder. After `train` it also has the launch's `ending`, which is None if nothing was trained."""

    def __init__(self, run_dir, ending=None):
        self.folder, self.ending = RunFolder(Path(run_dir).absolute()), ending
        self.path = self.folder.path

    @property
    def status(self):
        return read_status(self.folder)

    @property
    def log(self):
        return self.folder.log.read_text(encoding="utf-8")

    def weights(self):
        return torch.load(self.folder.model, weights_only=True)

    def checkpoint(self, step=None):
        return torch.load(
            self.folder.last if step is None else self.folder.checkpoint(step), weights_only=True
        )

    def history(self):
        return list(history(self.folder.journal))

    def values(self, name):
        """By step, along the surviving line."""
        return {row.step: row.value for row in self.history() if row.name == name}

    def events(self, kind):
        """Of all lines."""
        return list(read_events(self.folder.journal, kind))

    def answers(self):
        return [(answer.command, answer.ok, answer.text) for answer in self.events(events.Answered)]


def train(config, *overrides, run_dir=None, resume=None, fresh=False, at=None, code=0):
    """`config` is a mapping, a path or None. `at` sends commands after steps: `{3: ["lr 0.5x", "quit"]}`."""
    sources = [] if config is None else [config if isinstance(config, dict) else Path(config)]
    chosen = choose(Request(sources, overrides, run_dir and Path(run_dir), resume and Path(resume), fresh))
    if isinstance(chosen, NothingToTrain):
        return Trained(chosen.folder.path)
    return see_to_the_end(chosen, at, code)


def see_to_the_end(claim, at=None, code=0):
    due, log_step = dict(at or {}), Recorder.log_step

    def log_and_send(recorder, step, *arguments):
        log_step(recorder, step, *arguments)
        commands = due.pop(step, [])
        for words in [commands] if isinstance(commands, str) else commands:
            recorder.commands.put(parse_command(words.split(), "ctl"))

    Recorder.log_step = log_and_send
    try:
        launch = start_runner(claim)
        assert launch.wait(240), "the launch hangs"
    finally:
        Recorder.log_step = log_step
    assert code in (None, launch.ending.exit_code), launch.trace or launch.ending
    return Trained(launch.folder.path, launch.ending)


def assert_identical(one, other):
    """Bit for bit, in the final weights and in the whole history."""
    torch.testing.assert_close(one.weights(), other.weights(), rtol=0, atol=0)
    assert list(map(repr, one.history())) == list(map(repr, other.history()))  # NaN equals NaN as text
