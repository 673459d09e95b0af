"""Whatever was done to a run, its replay is bit-identical."""

import contextlib
import itertools
import os
import random
from typing import NamedTuple
from unittest import mock

import pytest

from tests.engine.jobs import fault, replay, weighted
from tests.support.training import assert_identical, part, small_job, train
from tui_trainer.engine.control.timeline import Timeline
from tui_trainer.run.commands import parse_command
from tui_trainer.run.write.reporter import Recorder

STORIES = int(os.environ.get("REPLAY_STORIES", 70))
SETTINGS = {
    "optimizer.lr": [0.003, 0.02],
    "optimizer.weight_decay": [0, 0.3],
    "train.clip_norm": [0.1, "null"],
    "train.clip_value": [0.02, "null"],
    "train.epochs": [2, 4, 5],
    "train.steps": [9, 20, "null"],
    "train.warmup_steps": [0, 9],
    "evaluation.every_steps": [4, "null"],
    "evaluation.every_epochs": [2],
    "evaluation.quick_every_steps": [3],
    "stop.patience": [1, 2, "null"],
    "checkpoint.every_steps": [1, 5],
    "checkpoint.keep": [1, "null"],
    "loss.weights.fit": [0.5],
    "loss.weights.margin": [0, 2],
    "nan.max_grad_norm": [1.5, "null"],
    "nan.rollbacks": [0, 5],
    "nan.rollback_on_spike": ["true"],
}
SCHEDULERS = [
    (None, {}),
    ({"_target_": "CosineAnnealingLR"}, {"scheduler.eta_min": [0.002]}),
    ({"_target_": "OneCycleLR", "max_lr": 0.02}, {"scheduler.max_lr": [0.01], "scheduler.pct_start": [0.6]}),
    ({"_target_": "StepLR", "step_size": 1, "gamma": 0.8}, {"scheduler.gamma": [0.5]}),
    ({"_target_": "ReduceLROnPlateau", "patience": 0, "threshold": 0.2}, {"scheduler.factor": [0.5]}),
]
PLAIN_COMMANDS = ["lr 0.5x", "lr 3x", "lr 0.004", "lr undo", "eval", "save", "pause, lr 0.7x, eval, continue"]


class Session(NamedTuple):
    """One launch. Its steps are counted as they are taken, since a rewind repeats their numbers."""

    overrides: list[str]
    back: int  # how many checkpoints to go back at the start
    commands: list[tuple[int, str]]
    steps: int
    ending: str


class Crash(Exception):
    pass


def make_story(seed):
    """A config and its launches. Hypothesis would spend most of these costly examples on near copies."""
    dice = random.Random(seed)
    scheduler, own_settings = dice.choice(SCHEDULERS)
    pairs = [f"{key}={one}" for key, some in (SETTINGS | own_settings).items() for one in some]
    config = small_job(
        loss=weighted(fit=1.0),
        scheduler=scheduler,
        train={"epochs": 4, "accumulate": dice.choice([1, 1, 2])},
        evaluation={"at_start": dice.random() < 0.5},
        checkpoint={"every_steps": 2, "keep": 4},
        nan={"max_in_a_row": 2, "rollbacks": 3},
        callbacks={
            "nan": fault("Fragile", steps=dice.sample(range(2, 20), 2), limit=0.004),
            "spike": fault("Fragile", steps=dice.sample(range(6, 20), 1), limit=0.004, damage=300),
        },
    )
    config["data"]["train"] = dice.choice([part("Augmented"), fault("points", nan=[5])])

    def session():
        steps = dice.randint(1, 12)
        commands = [dice.choice(PLAIN_COMMANDS) for _ in range(3)]
        commands += [f"set {pair}" for pair in dice.sample(pairs, 3)]
        commands += [f"back {dice.randint(0, 3)}" for _ in range(2)]
        return Session(
            overrides=dice.sample(pairs, dice.randint(0, 2)),
            back=dice.choice([0, 0, 0, 1, 2]),
            commands=[(dice.randint(1, steps), one) for one in dice.sample(commands, dice.randint(1, 6))],
            steps=steps,
            ending=dice.choice(["quit", "quit", "crash", "stop", "none"]),
        )

    return config, [session() for _ in range(dice.randint(2, 4))]


@contextlib.contextmanager
def steered(session):
    log_step, taken = Recorder.log_step, itertools.count(1)

    def log_and_steer(recorder, step, *arguments):
        log_step(recorder, step, *arguments)
        count = next(taken)
        due = [command for when, command in session.commands if when == count]
        if count == session.steps and session.ending == "crash":
            raise Crash
        if count == session.steps and session.ending != "none":
            due.append(session.ending)
        for command in due:
            if command.startswith("back"):
                command = f"rewind {max(0, step // 2 - int(command.split()[1])) * 2}"
            for words in command.split(", "):
                recorder.commands.put(parse_command(words.split(), "ctl"))

    with mock.patch.object(Recorder, "log_step", log_and_steer):
        yield


@pytest.mark.parametrize(
    "seed", [seed if seed < 10 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(STORIES)]
)
def test_each_replay_is_bit_identical(seed):
    config, sessions = make_story(seed)
    run = None
    for session in sessions:
        resume = None if run is None else run.path
        if run is not None and session.back:
            resume = run.folder.checkpoint(run.folder.checkpoint_steps()[-1 - session.back :][0])
        with steered(session):
            run = train(config, *session.overrides, run_dir="run", resume=resume, code=None)
        if run.status.state == "failed":
            assert run.status.reason == "Crash", run.log
    if run.status.state == "failed":
        run = train(None, resume="run", code=None)
    again = replay(run, code=None)
    assert again.status.state == run.status.state, again.log
    assert again.status.step == run.status.step
    if run.status.state == "interrupted":  # then all else that it takes to go on must be equal too
        with mock.patch.object(Timeline, "roll_back", return_value=False):  # their checkpoints differ
            run, again = (train(None, resume=one.path, code=None) for one in (run, again))
    assert list(run.values("lr")) == list(range(1, run.status.step + 1))
    if run.status.state == "finished":
        assert_identical(run, again)
    assert list(map(repr, run.history())) == list(map(repr, again.history()))
