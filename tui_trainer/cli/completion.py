"""`completion`: the script for a shell."""

import re
from typing import Literal

from cyclopts import App

from tui_trainer.cli.output import show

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


def completion_command(app: App, shell: Literal["bash", "zsh", "fish"]) -> int:
    script = app.generate_completion(shell=shell).rstrip()
    script = _ZSH_HINT.sub("'*:config:_files'", script)
    show(f"{script}\n\n{_OR_ELSE_FILES[shell]}")
    return 0
