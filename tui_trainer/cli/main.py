"""The commands and their arguments. Each imports what it needs only when it runs, so that all start fast."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, NoReturn

from cyclopts import App, CycloptsError, Parameter

import tui_trainer
from tui_trainer.cli import starting
from tui_trainer.cli.arguments import (
    Ascii,
    Json,
    Overrides,
    Run,
    Saved,
    SweepFlags,
    TrainFlags,
    WatchFlags,
    Weights,
    Words,
    mark_command,
)
from tui_trainer.cli.output import complain
from tui_trainer.errors import Exit, Refusal
from tui_trainer.launch.process.exiting import run_exit_handlers
from tui_trainer.run import garbage

app = App(
    name="tui-trainer",
    help="Train a PyTorch model from a YAML file, with a live dashboard.",
    usage="Usage: tui-trainer CONFIG... [KEY=VALUE...] [OPTIONS]\n       tui-trainer COMMAND ...",
    help_format="plaintext",
    version=tui_trainer.__version__,
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
)


@app.default
def train(*words: Words, flags: TrainFlags | None = None) -> int:
    from tui_trainer.cli.training import train_command

    return train_command(words, flags or TrainFlags())


@app.command
def demo(*overrides: Overrides, flags: TrainFlags | None = None) -> int:
    """Train on the bundled digits, always in a new run."""
    from tui_trainer.cli.training import demo_command

    return demo_command(overrides, flags or TrainFlags())


@app.command
def sweep(
    *words: Annotated[
        str,
        Parameter(
            help="Config files, and KEY=VALUES: 1e-3,3e-3, range(1,4), interval(0,0.5) or log(1e-5,1e-2)."
        ),
    ],
    flags: SweepFlags | None = None,
) -> int:
    """Train a grid of settings or search among them, and rank them."""
    from tui_trainer.cli.sweep import sweep_command

    return sweep_command(words, flags or SweepFlags())


@app.command(name="run")
def watch(
    *command: Annotated[str, Parameter(help="Such as python train.py --lr 3e-4, or torchrun ... train.py.")],
    flags: WatchFlags | None = None,
) -> int:
    """Watch and steer any training script, with no line changed."""
    from tui_trainer.cli import watching

    return watching.run_command(command, flags or WatchFlags())


@app.command
def attach(
    run: Run,
    /,
    *others: Annotated[Path, Parameter(help="Further runs, to overlay.")],
    read_only: Annotated[bool, Parameter(help="Watch only: send no commands.")] = False,
    ascii: Ascii = False,
) -> int:
    """Open the dashboard of a live or ended run."""
    from tui_trainer.cli.interactive import attach_command

    return attach_command([run, *others], read_only=read_only, ascii_only=ascii)


@app.command
def ctl(
    run: Run,
    /,
    *action: Annotated[
        str,
        Parameter(
            help="save, lr 1e-4, lr 0.5x, lr undo, pause, continue, eval, stop, quit, rewind STEP, "
            "set KEY=VALUE, pin STEP, unpin STEP, stack, profile [STEPS], drop TRIAL of a sweep, "
            "or input TEXT to a script. With turns, lr NAME 0.5x acts on one.",
            allow_leading_hyphen=True,
        ),
    ],
) -> int:
    """Steer a live run, and wait for the outcome."""
    from tui_trainer.cli.ctl import ctl_command

    return ctl_command(run, action)


@app.command
def status(run: Run, /, *, as_json: Json = False) -> int:
    """Show where one run stands."""
    from tui_trainer.cli.status import status_command

    return status_command(run, as_json=as_json)


@app.command
def ls(
    directory: Annotated[Path | None, Parameter(help="Where to look; runs by default.")] = None,
    /,
    *,
    sort: Annotated[
        str | None,
        Parameter(
            help="best, run, state, step, epoch, time, created, a metric or a config key; -NAME reverses.",
            allow_leading_hyphen=True,
        ),
    ] = None,
    where: Annotated[
        list[str] | None, Parameter(help="Only runs with this KEY=VALUE; may be repeated.")
    ] = None,
    tag: Annotated[list[str] | None, Parameter(help="Only runs with this tag; may be repeated.")] = None,
    as_json: Json = False,
) -> int:
    """List runs, with the config keys in which they differ."""
    from tui_trainer.cli.ls import ls_command

    return ls_command(directory, sort, where or (), tag or (), as_json=as_json)


@app.command
def tag(
    run: Run,
    /,
    *tags: Annotated[str, Parameter(help="Any text; ls --tag finds it.")],
    remove: Annotated[bool, Parameter(help="Take these tags off.")] = False,
) -> int:
    """Edit the tags of a live or ended run, for good."""
    from tui_trainer.cli.tag import tag_command

    return tag_command(run, tags, remove=remove)


@app.command
def rm(
    *runs: Annotated[Path, Parameter(help="Run folders, each by its own path, such as runs/NAME/003.")],
    checkpoints: Annotated[
        bool, Parameter(help="Only their checkpoints, but for the best and the newest.")
    ] = False,
    yes: Annotated[bool, Parameter(help="Do not ask.")] = False,
) -> int:
    """Delete runs that have ended, after asking."""
    from tui_trainer.cli.rm import rm_command

    return rm_command(runs, only_checkpoints=checkpoints, yes=yes)


@app.command
def export(
    run: Saved,
    file: Annotated[Path, Parameter(help="Ends in .csv for the history, .pt or .safetensors for weights.")],
    /,
    *,
    weights: Weights = None,
    pretrained: Annotated[
        bool, Parameter(help="FILE is a folder, for Hugging Face's or peft's from_pretrained.")
    ] = False,
) -> int:
    """Write a run's history or its weights to a file."""
    if pretrained:
        from tui_trainer.cli.export_pretrained import export_pretrained

        return export_pretrained(run, file, weights)
    from tui_trainer.cli.export import export_command

    return export_command(run, file, weights)


@app.command(name="eval")
def evaluate(
    run: Saved,
    /,
    *overrides: Overrides,
    sets: Annotated[
        list[str] | None,
        Parameter(
            name="--set", help="train, val, val/NAME or test; may be repeated. By default val and test."
        ),
    ] = None,
    weights: Weights = None,
    worst: Annotated[int | None, Parameter(help="Also list this many samples with the highest loss.")] = None,
    as_json: Json = False,
) -> int:
    """Score a run's weights on its data sets."""
    from tui_trainer.cli.evaluating import eval_command

    return eval_command(run, overrides, sets or (), weights, worst, as_json=as_json)


@app.command
def predict(
    run: Saved,
    file: Annotated[Path, Parameter(help="Ends in .csv for a row a sample, or .pt for tensors.")],
    /,
    *overrides: Overrides,
    name: Annotated[
        str | None,
        Parameter(name="--set", help="train, val, val/NAME or test. By default test, or else val."),
    ] = None,
    weights: Weights = None,
) -> int:
    """Write the model's outputs for one set to a file."""
    from tui_trainer.cli.predicting import predict_command

    return predict_command(run, file, overrides, name, weights)


@app.command
def check(
    *words: Words,
    steps: Annotated[int | None, Parameter(help="Train this many steps; by default up to 20.")] = None,
    samples: Annotated[Path | None, Parameter(help="Write inputs as PNG or WAV into this folder.")] = None,
    sample_rate: Annotated[int | None, Parameter(help="Of the WAV files, in Hz.")] = None,
    batch: Annotated[
        Path | None, Parameter(help="Only run this saved batch, from a run's nan folder.")
    ] = None,
) -> int:
    """Try a config for a few steps and report, leaving no run behind."""
    if batch is not None:
        if (steps, samples, sample_rate) != (None, None, None):
            raise Refusal("--batch runs one saved batch, and takes no other option")
        from tui_trainer.cli.rerun import rerun_command

        return rerun_command(batch, words)
    from tui_trainer.cli.check.command import check_command

    return check_command(words, steps, samples, sample_rate)


@app.command
def find_lr(
    *words: Words,
    low: Annotated[float, Parameter(name="--min", help="The first rate.", show_default=True)] = 1e-7,
    high: Annotated[float, Parameter(name="--max", help="The last rate.", show_default=True)] = 10.0,
    steps: Annotated[int, Parameter(help="Steps from the one to the other.", show_default=True)] = 200,
    ascii: Annotated[bool, Parameter(help="Draw with ASCII characters only.")] = False,
) -> int:
    """Train briefly at a rising rate, chart the loss and suggest a rate."""
    from tui_trainer.cli.find_lr import find_lr_command

    return find_lr_command(words, low=low, high=high, steps=steps, ascii_only=ascii)


app.command(starting.init)
app.command(starting.schema)


@app.command
def completion(shell: Annotated[starting.Shell, Parameter(help="Your shell.")], /) -> None:
    """Print a script that gives your shell completion."""
    starting.print_completion(app, shell)


@app.command
def sync(run: Run, /, *overrides: Annotated[str, Parameter(help="Such as log.mlflow.uri=URL.")]) -> int:
    """Send MLflow what it lacks of a run that has ended."""
    from tui_trainer.cli.sync import sync_command

    return sync_command(run, overrides)


@app.command
def replay(
    run: Run,
    /,
    *,
    run_dir: Annotated[Path, Parameter(help="A new folder for the replay.")],
    headless: Annotated[bool, Parameter(show=False)] = True,
) -> int:
    """Train a run's surviving line again, with each recorded change at its step."""
    from tui_trainer.cli.training import replay_command

    return replay_command(run, run_dir)


def run_command(words: list[str]) -> int:
    try:
        return int(app(mark_command(words), exit_on_error=False, print_error=False) or 0)
    except CycloptsError as error:
        complain(f"error: {error}\nSee tui-trainer --help.")
        return Refusal.exit_code
    except Refusal as refusal:
        complain(f"error: {refusal}")
        return refusal.exit_code
    except Exit as ending:
        return ending.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def main() -> NoReturn:
    garbage.collect_rarely()
    code = run_command(sys.argv[1:])
    # Leaving by `sys.exit` would wait for the user's threads, or crash on an engine that is stuck in a step.
    run_exit_handlers()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(code)
