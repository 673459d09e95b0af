"""Optuna's part: which setting to try next, and which trial to give up.

Each question gets a new study, filled from the sweep's folder. So a kill has no second store to damage, and
the same trials always lead to the same answer.
"""

import random
from typing import Any, Literal

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import TrialState, create_trial

from tui_trainer.launch.groups.sweep.space import grid, spell
from tui_trainer.run import text
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.ledger import SEED, Axis, Entry, Goal, Ledger, editing, setting_of
from tui_trainer.run.read.sweep import Sweep, Trial
from tui_trainer.run.status import Status

RUNGS = (0.1, 0.2, 0.4)  # the shares of a trial's length at which pruning looks
_KEPT_PERCENT = 33.0
_FEWEST_RIVALS = 2
_TRIES = 20  # to get from the sampler a setting that is new

optuna.logging.set_verbosity(optuna.logging.ERROR)


def propose(ledger: Ledger, sweep: Sweep, seed: int) -> list[Entry]:
    """A setting that has not been tried, with a trial for each seed."""
    axes = {key: axis for key, axis in ledger.axes.items() if key != SEED}
    distributions = {key: _distribution(axis) for key, axis in axes.items()}
    # With one seed for all questions, each new sampler would begin with the same draws.
    draws = random.Random(f"{seed} {len(ledger.trials)}")
    sampler = optuna.samplers.TPESampler(seed=draws.getrandbits(32))
    study = optuna.create_study(direction=_direction(ledger.goal), sampler=sampler)
    settings: dict[tuple[str, ...], list[Trial]] = {}
    for trial in sweep.trials:
        settings.setdefault(tuple(setting_of(trial.values).values()), []).append(trial)
    for trials in settings.values():
        values = trials[0].values
        params = {key: float(values[key]) if axis.range else values[key] for key, axis in axes.items()}
        params |= {key: _within(params[key], axis.range) for key, axis in axes.items() if axis.range}
        study.add_trial(create_trial(params=params, distributions=distributions, **_outcome(ledger, trials)))
    for attempt in range(100 * (len(settings) + _TRIES)):
        if attempt == _TRIES:  # among few choices it keeps coming back to its favourite
            study.sampler = optuna.samplers.RandomSampler(draws.getrandbits(32))
        asked = study.ask(distributions).params
        setting = {key: spell(asked[key]) if axis.range else asked[key] for key, axis in axes.items()}
        if tuple(setting.values()) not in settings:
            break
    seeds = {SEED: ledger.axes[SEED]} if SEED in ledger.axes else {}
    return [Entry(setting | repeat) for repeat in grid(seeds)]


def prune_if_behind(folder: RunFolder, known: Ledger, number: int, status: Status) -> bool:
    """Judges a setting by the first fold of its first seed. `known` spares most calls a look at the disk."""
    entry, members = known.trials[number - 1], status.members
    done = (
        status.step / status.total_steps if status.total_steps else status.epoch / (status.total_epochs or 1)
    )
    reached = sum(done >= share for share in RUNGS)
    is_first_seed = SEED not in known.axes or entry.values[SEED] == known.axes[SEED].choices[0]
    is_first_fold = members is None or members.current == members.numbers[0]
    if not (is_first_seed and is_first_fold and status.best and len(entry.rungs) < reached and done < 1):
        return False
    entry.rungs = entry.rungs + [status.best.value] * (reached - len(entry.rungs))
    with editing(folder) as ledger:
        rivals = [other.rungs[reached - 1] for other in ledger.trials if len(other.rungs) >= reached]
        ledger.trials[number - 1].rungs = entry.rungs
        if not _is_behind(status.best.value, rivals, ledger.goal):
            return False
        cause = f"behind {text.plural(len(rivals), 'other')} at step {status.step}"
        for other in ledger.trials:
            if setting_of(other.values) == setting_of(entry.values) and other.verdict is None:
                other.verdict, other.cause = "pruned", cause
    return True


def _is_behind(score: float, rivals: list[float], goal: Goal | None) -> bool:
    """The rivals are all that came as far, also those that were pruned there: successive halving."""
    pruner = optuna.pruners.PercentilePruner(_KEPT_PERCENT, n_startup_trials=_FEWEST_RIVALS)
    study = optuna.create_study(direction=_direction(goal), pruner=pruner)
    study.add_trials(create_trial(value=rival, intermediate_values={0: rival}) for rival in rivals)
    (trial := study.ask()).report(score, 0)
    return trial.should_prune()


def _outcome(ledger: Ledger, trials: list[Trial]) -> dict[str, Any]:
    """Of one setting, as arguments of `create_trial`."""
    if scores := [one.score for one in trials if one.state == "finished" and one.score is not None]:
        return {"value": sum(scores) / len(scores)}
    if not all(one.is_over for one in trials):
        return {"state": TrialState.RUNNING}
    # What did not finish counts as worse than all that did, and the more so the sooner it ended.
    rungs = ledger.trials[trials[0].number - 1].rungs
    return {"state": TrialState.PRUNED, "intermediate_values": dict(enumerate(rungs))}


def _within(value: Any, ends: tuple[float, float]) -> float:
    """Rounding may have moved it past an end."""
    return float(min(max(value, ends[0]), ends[1]))


def _distribution(axis: Axis) -> BaseDistribution:
    return (
        FloatDistribution(*axis.range, log=axis.log) if axis.range else CategoricalDistribution(axis.choices)
    )


def _direction(goal: Goal | None) -> Literal["minimize", "maximize"]:
    return "maximize" if goal and goal.mode == "max" else "minimize"
