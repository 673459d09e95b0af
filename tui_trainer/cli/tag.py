"""`tag`: adds tags to a run, or takes them off."""

from collections.abc import Sequence
from pathlib import Path

from tui_trainer.cli.output import show
from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.tags import edit_tags


def tag_command(run: Path, tags: Sequence[str], *, remove: bool) -> int:
    if not tags:
        raise Refusal("give a tag after the run")
    # `tag runs/job/* good` would make tags of the other runs' paths.
    if not remove and (
        paths := [tag for tag in tags if "/" in tag and RunFolder(Path(tag[:255])).holds_run()]
    ):
        raise Refusal(f"{paths[0]} is a run, and no tag: tag takes one run at a time")
    folder = RunFolder.existing(run)
    now = edit_tags(folder, remove=tags) if remove else edit_tags(folder, add=tags)
    show(f"{folder}: {', '.join(now) or 'no tags'}")
    return 0
