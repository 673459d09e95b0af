"""Builds the sinks that a config asks for."""

import importlib.util
import inspect
from typing import Any

from tui_trainer.config import Builder, Config, without_digests
from tui_trainer.launch.summarizer import Summarizer
from tui_trainer.run.folder import RunFolder
from tui_trainer.sinks.base import RunInfo, Sink
from tui_trainer.sinks.epochs_csv import EpochsCsv
from tui_trainer.sinks.mlflow.sink import Mlflow, Upload
from tui_trainer.sinks.user import METHODS, UserSink


def require_extras(config: Config) -> None:
    for name in ("tensorboard", "mlflow"):
        if getattr(config.settings.log, name) is not None:
            require_extra(config, name)


def require_extra(config: Config, name: str) -> None:
    require_package(config, f"log.{name}", name, extra=name)


def require_package(config: Config, key: str, name: str, *, extra: str) -> None:
    package = importlib.util.find_spec(name)
    if package is None or package.origin is None:  # a mere folder of that name has no origin
        raise config.error(key, f"needs an extra; install it with: pip install 'tui-trainer[{extra}]'")


def make_sinks(config: Config, builder: Builder, folder: RunFolder) -> dict[str, Sink]:
    """By the name that a warning gives each."""
    log, info = config.settings.log, _info(config, folder)
    sinks: dict[str, Sink] = {"epochs.csv": EpochsCsv(folder), "events.summary": Summarizer(folder)}
    if log.tensorboard is not None:
        from tui_trainer.sinks.tensorboard import TensorBoard

        sinks["log.tensorboard"] = TensorBoard(folder, info)
    if (upload := mlflow_upload(config, folder)) is not None:
        sinks["log.mlflow"] = Mlflow(upload)
    for name, spec in log.sinks.items():
        key = f"log.sinks.{name}"
        sinks[key] = UserSink(_checked(config, key, builder.build(spec, key)), folder, info)
    return sinks


def mlflow_upload(config: Config, folder: RunFolder) -> Upload | None:
    mlflow = config.settings.log.mlflow
    return None if mlflow is None else Upload(folder, _info(config, folder), mlflow.uri, mlflow.experiment)


def _info(config: Config, folder: RunFolder) -> RunInfo:
    return RunInfo(
        id=folder.read_identity().id if folder.holds_run() else "",
        name=config.settings.name,
        config={key: _without_digests(value) for key, value in config.flat.items()},
        config_text=config.to_yaml(),
    )


def _without_digests(value: Any) -> Any:
    """A short password could be guessed from its digest, so that stays in the run folder."""
    if isinstance(value, list):
        return [_without_digests(item) for item in value]
    return without_digests(value) if isinstance(value, str) else value


def _checked(config: Config, key: str, theirs: Any) -> Any:
    """A fault is better told now than in a warning when the run is over."""
    spelled = {name: f"{name}({', '.join(arguments)})" for name, arguments in METHODS.items()}
    defined = [name for name in METHODS if hasattr(theirs, name)]
    if not defined:
        raise config.error(key, f"has none of a sink's methods: {', '.join(spelled.values())}")
    for name in defined:
        try:
            inspect.signature(getattr(theirs, name)).bind(*METHODS[name])
        except TypeError:
            raise config.error(key, f"its `{name}` must be a method {spelled[name]}") from None
        except ValueError:  # functions written in C may have no signature
            pass
    return theirs
