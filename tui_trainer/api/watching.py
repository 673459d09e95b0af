"""`watch` and `log`, for a script that keeps its own loop."""

import contextlib
import operator
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

# As `tui-trainer run` loads it into a script, and as `watch` does.
_PROBES = ("_tui_trainer_watching.probe", "tui_trainer.watching.probe")


def log(values: Mapping[str, Any], step: int | None = None) -> None:
    """Add numbers to the watched run, by default at its last step. Outside one it does nothing."""
    if (probe := _active_probe()) is not None:
        if not isinstance(values, Mapping):
            raise TypeError('log takes a dict, such as {"val/loss": 0.3}')
        if step is not None and (step := operator.index(step)) < 0:
            raise ValueError(f"log takes a step of 0 or more, not {step}")
        probe.guarded(probe.log)(values, step)


@contextlib.contextmanager
def watch(name: str | None = None, run_dir: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Watch the training loop inside the block, for `tui-trainer attach` from another terminal.

    It does nothing in a script that is watched already, or on a rank other than 0.
    """
    from tui_trainer.watching import probe as probes

    if _active_probe() is not None or probes.place()[0] != 0:
        yield
        return
    from tui_trainer.launch.watched.run import WatchedRun
    from tui_trainer.run import outcome

    run = WatchedRun(sys.orig_argv, _tell, name, None if run_dir is None else Path(run_dir))
    run.start()
    probe, ending = probes.start(run.ranks.address), outcome.finished("limit", "the block has ended")
    try:
        yield
    except KeyboardInterrupt:
        ending = outcome.left_by("SIGINT")
        raise
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code not in (None, 0):
            ending = outcome.failed(f"{type(error).__name__}: {error}")
        raise
    finally:
        probes.active = None
        probe.close()
        probe.patches.undo.close()
        run.end(ending)


def _active_probe() -> Any:
    return next(filter(None, (getattr(sys.modules.get(name), "active", None) for name in _PROBES)), None)


def _tell(words: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"tui-trainer: {words}", file=sys.stderr)
