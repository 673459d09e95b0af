"""`rm`: deletes runs, or their spare checkpoints, after asking."""

import sys
from collections.abc import Sequence
from pathlib import Path

from tui_trainer.cli.output import complain, one_line, show, table
from tui_trainer.errors import Refusal
from tui_trainer.run import text
from tui_trainer.run.outcome import FAILED
from tui_trainer.run.removal import Removal, notes_on_forks


def rm_command(runs: Sequence[Path], *, only_checkpoints: bool, yes: bool) -> int:
    if not runs:
        raise Refusal("give a run to delete")
    # All are checked before any is deleted.
    checked = [Removal(path, only_checkpoints=only_checkpoints) for path in runs]
    removals = list({one.folder: one for one in checked}.values())
    for words in notes_on_forks(removals):
        show(words)
    if not yes and not _agrees(removals, only_checkpoints):
        complain("nothing was deleted")
        return FAILED
    for removal in removals:
        show(removal.carry_out())
    return 0


def _agrees(removals: Sequence[Removal], only_checkpoints: bool) -> bool:
    """The question goes to stderr, so that it is seen when the output goes to a file."""
    rows = [(one_line(str(one.folder)), one.state, text.size(one.size)) for one in removals]
    complain("\n".join(table(rows, right=2)))
    if sys.stdin is None or not sys.stdin.isatty():
        raise Refusal("there is no terminal to ask on, so nothing was deleted; --yes deletes without asking")
    what = "all checkpoints but the best and the newest, pinned ones too, of " if only_checkpoints else ""
    print(
        f"Delete {what}{text.plural(len(removals), 'run')} for good? [y/N] ",
        end="",
        file=sys.stderr,
        flush=True,
    )
    return sys.stdin.readline().strip().lower() in ("y", "yes")
