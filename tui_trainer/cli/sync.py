"""`sync`: sends MLflow what it missed of a run that has ended."""

from pathlib import Path

from tui_trainer.cli.output import complain, show
from tui_trainer.config import load_config
from tui_trainer.errors import Refusal
from tui_trainer.launch.resolve.claim import lock_run
from tui_trainer.launch.sinks import mlflow_upload, require_extra
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import FAILED
from tui_trainer.run.read.reader import read_status
from tui_trainer.sinks.mlflow.sink import send_the_rest


def sync_command(run: Path, overrides: tuple[str, ...]) -> int:
    folder = RunFolder.existing(run)
    if foreign := [override for override in overrides if not override.startswith("log.mlflow")]:
        raise Refusal(f"only log.mlflow can be overridden here, not {foreign[0]}")
    config = load_config([folder.own_config()], overrides)
    if (order := mlflow_upload(config, folder)) is None:
        raise Refusal(f"{folder} does not log to MLflow; name a server, as in log.mlflow.uri=URL")
    require_extra(config, "mlflow")
    state = read_status(folder).state
    lock = lock_run(folder)
    try:
        cause = send_the_rest(order, state)
    finally:
        lock.release()
    if cause is not None:
        complain(f"error: MLflow does not have all of {folder}: {config.redact(cause)}")
        return FAILED
    show(f"MLflow has all of {folder}")
    return 0
