"""A run's tags: those of its config, and the edits in `tags.json`, which no launch ever writes."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tui_trainer.errors import Refusal, refusing
from tui_trainer.run import strict_json
from tui_trainer.run.files import FileLock, write_whole
from tui_trainer.run.folder import RunFolder

_TURN_SECONDS = 2.0


def read_edits(folder: RunFolder) -> dict[str, bool]:
    """True for each tag that was added, and False for each that was taken off."""
    try:
        return strict_json.decode(folder.tags.read_bytes(), dict[str, bool])
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise Refusal(f"cannot read {folder.tags}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal(f"{folder.tags} is damaged: {error}") from None


def edited(config: Mapping[str, Any], edits: Mapping[str, bool]) -> list[str]:
    given = config.get("tags") or []
    tags = dict.fromkeys(given if isinstance(given, list) else [given], True) | dict(edits)
    return [tag for tag, is_on in tags.items() if is_on]


def read_tags(folder: RunFolder) -> list[str]:
    return edited(folder.read_identity().config, read_edits(folder))


def edit_tags(folder: RunFolder, add: Sequence[str] = (), remove: Sequence[str] = ()) -> list[str]:
    """Returns the tags that the run has now."""
    if folder.foreign:
        raise Refusal(f"{folder} holds TensorBoard's files, which are only read")
    for tag in add:
        if not (tag.strip() and tag.isprintable()):
            raise Refusal(f"{tag!r} is no tag: a tag is printable text, on one line")
    turn = FileLock(folder.path)  # so that neither of two edits at one moment is lost
    with refusing(f"cannot write to {folder}"), turn.held(_TURN_SECONDS):
        tags = read_tags(folder)
        if unknown := [tag for tag in remove if tag not in tags]:
            raise Refusal(f"{folder} has no tag {unknown[0]}; it has {', '.join(tags) or 'none'}")
        edits = read_edits(folder) | dict.fromkeys(remove, False) | dict.fromkeys(add, True)
        write_whole(folder.tags, strict_json.encode(edits) + b"\n")
    return read_tags(folder)
