"""The commands and their arguments. Each imports what it needs only when it runs, so that all start fast."""

import atexit
import contextlib
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NoReturn

from cyclopts import App, CycloptsError, Parameter

import tui_trainer
from tui_trainer.cli.output import complain
from tui_trainer.errors import Refusal

app = App(
    name="tui-trainer",
    help="Train a PyTorch model from a YAML file, with a live dashboard.",
    usage="Usage: tui-trainer CONFIG... [KEY=VALUE...] [OPTIONS]\n       tui-trainer COMMAND ...",
    help_format="plaintext",
    version=tui_trainer.__version__,
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
)

Json = Annotated[bool, Parameter(name="--json", help="Print JSON.")]
Ascii = Annotated[bool, Parameter(name="--ascii", help="Draw the dashboard with ASCII characters only.")]
Run = Annotated[Path, Parameter(help="A run folder. For runs/NAME, its newest run.")]


@Parameter(name="*")
@dataclass(kw_only=True)
class TrainFlags:
    headless: Annotated[bool, Parameter(help="Print plain lines in place of the dashboard.")] = False
    run_dir: Annotated[
        Path | None, Parameter(help="Use exactly this folder, and continue the run in it.")
    ] = None
    resume: Annotated[Path | None, Parameter(help="Continue this run or checkpoint.")] = None
    fresh: Annotated[bool, Parameter(help="Start a new run, even if one matches.")] = False
    detach: Annotated[bool, Parameter(help="Train in a background process.")] = False
    ascii: Ascii = False


@app.default
def train(
    *words: Annotated[
        str, Parameter(help="Config files, and overrides as KEY=VALUE or ~KEY. Later ones win.")
    ],
    flags: TrainFlags | None = None,
) -> int:
    from tui_trainer.cli.training import train_command

    return train_command(words, flags or TrainFlags())


@app.command
def demo(
    *overrides: Annotated[str, Parameter(help="KEY=VALUE or ~KEY.")], flags: TrainFlags | None = None
) -> int:
    """Train on the bundled digits, always in a new run."""
    from tui_trainer.cli.training import demo_command

    return demo_command(overrides, flags or TrainFlags())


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
            "set KEY=VALUE, pin STEP or unpin STEP.",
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
    as_json: Json = False,
) -> int:
    """List runs, with the config keys in which they differ."""
    from tui_trainer.cli.ls import ls_command

    return ls_command(directory, as_json=as_json)


@app.command
def export(run: Run, file: Annotated[Path, Parameter(help="Ends in .csv for the history.")], /) -> int:
    """Write a run's history to a file."""
    from tui_trainer.cli.export import export_command

    return export_command(run, file)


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
        return int(app(words, exit_on_error=False, print_error=False) or 0)
    except CycloptsError as error:
        complain(f"error: {error}\nSee tui-trainer --help.")
        return Refusal.exit_code
    except Refusal as refusal:
        complain(f"error: {refusal}")
        return refusal.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def main() -> NoReturn:
    code = run_command(sys.argv[1:])
    # Leaving by `sys.exit` would wait for the user's threads, or crash on an engine that is stuck in a step.
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(code)
