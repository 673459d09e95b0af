"""`init`, `schema` and `completion`: what sets up a project, an editor and a shell."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

from tui_trainer import builtin
from tui_trainer.cli.output import show
from tui_trainer.errors import Refusal

Shell = Literal["bash", "zsh", "fish"]

_TEMPLATES = Path(builtin.__file__).with_name("starter")
_TEMPLATE_NAME = re.compile(r"starter(?=\.(py|yaml)\b)")
_IMPORTED_BY_TEMPLATE = ("torch", "numpy", "tui_trainer")
# Configs share their place with overrides, so cyclopts offers no files there. Fish does so anyway.
_OR_ELSE_FILES = {
    "bash": "compopt -o default tui-trainer",
    "zsh": """_tui-trainer() {
  _cyclopts_tui-trainer "$@"
  (( compstate[nmatches] )) || _files
}
compdef _tui-trainer tui-trainer""",
    "fish": "",
}
_ZSH_HINT = re.compile(r"'\*:Config files[^']*'")  # where zsh shows a hint, it inserts no file


def init(name: Annotated[str, Parameter(help="For NAME.yaml and NAME.py.")] = "starter", /) -> None:
    """Write a starter config and its Python file into this folder."""
    if not name.isidentifier():
        raise Refusal(f"{name} cannot name a Python file; use letters, digits and _")
    if name in sys.stdlib_module_names or name in _IMPORTED_BY_TEMPLATE:
        raise Refusal(f"{name}.py would hide the module {name}; choose another name")
    config, code = Path(f"{name}.yaml"), Path(f"{name}.py")
    written: list[Path] = []
    try:
        for path in (config, code):
            template = (_TEMPLATES / f"starter{path.suffix}").read_text(encoding="utf-8")
            with path.open("x", encoding="utf-8") as file:
                written.append(path)
                file.write(_TEMPLATE_NAME.sub(name, template))
    except OSError as error:
        for unwanted in written:
            unwanted.unlink()
        if isinstance(error, FileExistsError):
            raise Refusal(
                f"{path} is already there, so nothing was written; try: tui-trainer init NAME"
            ) from None
        raise Refusal(f"cannot write {path}: {error.strerror}") from None
    show(f"wrote {config} and {code}\nTrain with: tui-trainer {config}")


def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from tui_trainer.config import json_schema

    show(json.dumps(json_schema(), indent=2))


def print_completion(app: App, shell: Shell) -> None:
    script = _ZSH_HINT.sub("'*:config:_files'", app.generate_completion(shell=shell).rstrip())
    # Bash would take a folder named `run` or `eval` for a further command.
    script = script.replace('cmd_path+=("$word")', '((i == 1)) && cmd_path+=("$word")')
    show(f"{script}\n\n{_OR_ELSE_FILES[shell]}")
