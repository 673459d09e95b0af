"""Python runs this as it starts, since `tui-trainer run` puts its folder on PYTHONPATH. So do all ranks."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_NAME = "_tui_trainer_watching"  # the script may have another version of tui_trainer, or none


def _watch() -> None:
    import importlib.util

    spec = importlib.util.spec_from_file_location(_NAME, os.path.join(os.path.dirname(_HERE), "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules[_NAME] = importlib.util.module_from_spec(spec)
    importlib.import_module(_NAME + ".probe").start(os.environ["TUI_TRAINER_WATCHER"])


def _run_the_users_own() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found, unused-ignore]  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _HERE]
try:
    _watch()
except Exception as error:
    sys.stderr.write("tui-trainer cannot watch " + sys.executable + ": " + repr(error) + "\n")
_run_the_users_own()
