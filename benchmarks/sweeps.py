"""What a sweep costs between two trials, and what pruning saves."""

import itertools
import statistics
import subprocess
from pathlib import Path

from benchmarks.figures import report
from benchmarks.terminal import COMMAND
from tui_trainer.launch.resolve.choosing import DEMO
from tui_trainer.run.events import Scalars, StateChanged
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import read_events
from tui_trainer.run.read.sweep import Sweep, read_sweep

# The demo, cut down to seconds a trial.
DIGITS = (DEMO, "model.channels=[8,16]", "model.hidden=32", "train.epochs=10", "train.warmup_steps=0")
SEARCH = (
    "optimizer.lr=log(1e-4,1e-1)",
    "optimizer.weight_decay=log(1e-4,1)",
    "model.dropout=interval(0,0.6)",
)
_TRIALS, _SEEDS = 24, 5


def between_trials(rounds: int) -> None:
    """From one trial's end to the end of the next one's first step, on the digits, by their journals."""
    trials = _sweep("gaps", f"seed=range({rounds + 1})", "train.steps=1").trials
    ends = [read_events(trial.folder.journal, StateChanged)[-1].time for trial in trials]
    firsts = [read_events(trial.folder.journal, Scalars)[0].time for trial in trials]
    report("between two trials", [first - end for end, first in zip(ends, firsts[1:], strict=False)], "s")


def pruning(rounds: int) -> None:
    """The same search on the digits with and without --prune, for five seeds, however many rounds."""
    scores: dict[bool, list[float]] = {False: [], True: []}
    steps = {False: 0, True: 0}
    for seed, prune in itertools.product(range(_SEEDS), (False, True)):
        flags = ["--trials", _TRIALS, *(["--prune"] if prune else [])]
        sweep = _sweep(f"{seed}-{prune}", *SEARCH, f"seed={seed}", *flags)
        scores[prune].append(sweep.ranking[0].mean)
        steps[prune] += sum(trial.step for trial in sweep.trials)
    for prune, name in ((False, "unpruned"), (True, "pruned")):
        print(f"  {name}: best val/loss by seed: {' '.join(f'{score:.4f}' for score in scores[prune])}")
        report(f"{name}: their mean", statistics.fmean(scores[prune]), digits=4)
        report(f"{name}: their standard deviation", statistics.stdev(scores[prune]), digits=4)
        report(f"{name}: steps a search", steps[prune] / _SEEDS, digits=0)
    report("pruned steps as a share of unpruned", steps[True] / steps[False])


def _sweep(folder: str, *words: object) -> Sweep:
    command = [COMMAND, "sweep", *DIGITS, *words, "--run-dir", folder, "--headless"]
    subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)
    return read_sweep(RunFolder(Path(folder)))
