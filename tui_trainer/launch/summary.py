"""What is printed when a launch is over: how the run stands, and what the user can do next."""

import contextlib
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

from tui_trainer.errors import Refusal
from tui_trainer.run import text
from tui_trainer.run.events import Checkpoints
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import read_events
from tui_trainer.run.ledger import SEED, in_words
from tui_trainer.run.read.sweep import Sweep, Trial, read_sweep
from tui_trainer.run.status import Status

_SETTINGS_SHOWN = 20


def summary(folder: RunFolder, status: Status, *, in_python: bool = False) -> str:
    members = status.members
    if status.of_sweep:
        return "\n".join(_of_sweep(folder, status))
    place = f"step {status.step}" + (f" of {status.member}" if status.member else "")
    lines = [f"{folder}: {status.shown_state} at {place}" + (f": {status.reason}" if status.reason else "")]
    figures = _group_figures(folder, status, members.kind) if members else _figures(folder, status)
    lines += [f"  {line}" for line in figures]
    return "\n".join([*lines, *_advice(folder, status, in_python)])


def _of_sweep(folder: RunFolder, status: Status) -> Iterator[str]:
    yield f"{folder}: {status.state}" + (f": {status.reason}" if status.reason else "")
    with contextlib.suppress(Refusal):
        sweep = read_sweep(folder)
        yield from (f"  {line}" for line in (sweep.tally, *ranking_lines(sweep)))
        if sweep.best is not None:
            yield f"  the best trial is {sweep.best.folder}, and all settings are in {folder}/ranking.csv"
    if status.live:
        yield f"Watch it with: {attach_hint(folder)}"
    elif status.state != "finished" or status.ended_by == "stop":
        yield "The same command continues it."


def trial_line(trial: Trial, sweep: Sweep) -> str:
    score = (
        f"  {sweep.goal.name} {text.number(trial.score)}" if sweep.goal and trial.score is not None else ""
    )
    cause = f": {trial.cause}" if trial.cause and (trial.state != "finished" or not score) else ""
    return f"{trial.shown_state} at step {trial.step}{score}  {in_words(trial.values)}{cause}"


def ranking_lines(sweep: Sweep) -> Iterator[str]:
    for rank, setting in enumerate(sweep.ranking[:_SETTINGS_SHOWN], 1):
        score = f"{sweep.goal and sweep.goal.name} {text.number(setting.mean)}"
        if SEED in sweep.keys:
            spread = "" if setting.std is None else f" +/- {text.number(setting.std)}"
            score += f"{spread} ({text.plural(len(setting.trials), 'run')})"
        yield f"{rank:>2}. {score}  {in_words(setting.values)}".rstrip()


def _figures(folder: RunFolder, status: Status) -> Iterator[str]:
    if status.best is not None:
        yield f"best     {status.best.name} {text.number(status.best.value)} at step {status.best.step}"
    if tested := {name: value for name, value in status.metrics.items() if name.startswith("test/")}:
        width = shutil.get_terminal_size((text.WIDTH_IN_A_FILE, 0)).columns - len("  test      ")
        monitored = f"test/{(status.monitor or '').partition('/')[2]}"
        yield f"test     {text.figures(tested, width, monitored)}"
    if status.skipped_steps:
        yield f"skipped  {text.plural(status.skipped_steps, 'step')}"
    if status.watched and status.checkpoint_step is not None:
        newest = read_events(folder.journal, Checkpoints)[-1:]
        yield from (f"saved    {Path(str(folder), 'checkpoints', one.saved[0].file or '')}" for one in newest)
    elif status.state == "finished" and not status.watched:
        yield f"weights  {folder}/model.pt"


def _group_figures(folder: RunFolder, status: Status, kind: str) -> Iterator[str]:
    names = [name.removeprefix("mean/") for name in status.metrics if name.startswith("mean/")]
    if status.state == "finished" and names:
        for name in names:
            mean, std = status.metrics[f"mean/{name}"], status.metrics.get(f"std/{name}")
            spread = "" if std is None else f" +/- {text.number(std)}"
            yield f"{name:<{max(map(len, names))}}  {text.number(mean)}{spread}"
        if "report" in status.alerts:
            yield status.alerts["report"]
        yield f"each {kind}'s scores are in {folder}/{folder.table(kind).name}"


def _advice(folder: RunFolder, status: Status, in_python: bool) -> Iterator[str]:
    if folder.foreign:
        return
    if status.live:
        yield f"Watch it with: {attach_hint(folder)}"
    elif status.watched:
        if status.state == "finished" and not status.step:
            yield "We see torch.optim's optimizers, unless the command replaces or ignores PYTHONPATH."
    elif failed_untrained(folder, status):
        yield "Nothing has been trained yet: mend the cause, and start it again."
    elif status.state == "diverged" and status.skipped_steps >= status.step:
        yield "All steps were skipped, so going back cannot help: mend the cause, and start a new run."
    elif status.state == "diverged":
        command = resume_hint(folder, f"nan.rollbacks={status.rollbacks + 3}", in_python=in_python)
        yield f"Go back to its last healthy checkpoint with: {command}"
    elif status.state != "finished" or status.ended_by == "stop":
        if status.state == "failed":
            yield "Mend the cause first. If that takes a setting, add it below as an override, KEY=VALUE."
        yield f"Continue with: {resume_hint(folder, in_python=in_python)}"


def failed_untrained(folder: RunFolder, status: Status) -> bool:
    """Whether it failed before its first step, so that there is nothing to continue or to lose."""
    saved = (step for run in (folder, *folder.members()) for step in run.checkpoint_steps())
    return status.state == "failed" and status.step == 0 and not any(saved)


def resume_hint(folder: RunFolder, *overrides: str, in_python: bool = False) -> str:
    with contextlib.suppress(Refusal):
        in_python |= not folder.read_identity().fingerprint  # no command can build its live objects
    if in_python:
        return f"fit(config, {''.join(f'{word!r}, ' for word in overrides)}resume={str(folder)!r})"
    return shlex.join(["tui-trainer", "--resume", str(folder), *overrides])


def attach_hint(folder: RunFolder) -> str:
    return shlex.join(["tui-trainer", "attach", str(folder)])
