"""Turns a run's journal into the script for a replay."""

from pathlib import Path
from typing import Any

import msgspec

from tui_trainer.config import Config, Reach, diff, load_config, reach
from tui_trainer.engine.origin import Origin, Script
from tui_trainer.errors import Refusal
from tui_trainer.launch import folders
from tui_trainer.launch.choosing import choose_for
from tui_trainer.launch.matching import edited_sources
from tui_trainer.launch.request import Claim, Note, Request
from tui_trainer.run.events import EpochEnded, Evaluated, Launched, Scalars, Segment, Steered
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import JournalReader, read_events
from tui_trainer.run.lineage import Lineage
from tui_trainer.run.watch import read_status

# A launch may change these, but they can alter the numbers, and a replay has only one launch.
_AFFECTING = (
    "device",
    "deterministic",
    "compile",
    "data.batch_size",
    "evaluation.",
    "speed.",
    "distributed.",
)


Cue = tuple[Steered | Evaluated, dict[str, Any]]  # with the config of its launch


def claim_replay(run: RunFolder, run_dir: Path) -> Claim:
    state, lineage = read_status(run).state, Lineage(read_events(run.journal, Segment))
    cues: list[Cue] = []
    config, step, epoch, from_start = {}, 0, 0, False
    for event in JournalReader(run.journal, [Launched, Segment, Steered, Evaluated, Scalars, EpochEnded]):
        if isinstance(event, Launched):
            config = event.config
        elif lineage.survives(event.segment, event.seq):
            step = max(step, event.step)
            epoch = event.epoch if isinstance(event, EpochEnded) and event.complete else epoch
            from_start |= isinstance(event, Segment) and event.cause == "start"
            if isinstance(event, Steered) or (isinstance(event, Evaluated) and event.cause == "request"):
                cues.append((event, config))
    if not from_start or not cues:
        raise Refusal(f"{run} cannot be replayed: its journal does not reach back to the first step")

    base = _as_at_start(load_config([run.config]), cues[0][1])
    last_action: Any = "stop" if state == "finished" else "quit"
    script = Script([_on_top_of(base, *cue) for cue in cues], step, epoch, last_action)
    claim = choose_for(base, Request(run_dir=run_dir, fresh=True))
    assert isinstance(claim, Claim)
    with folders.writing_to(run_dir):
        folders.inherit_sources(run, claim.folder)
    claim.origin = Origin(script=script)
    claim.notes += [("info", f"replaying {run} up to step {step}"), *_doubts(run, base, cues)]
    return claim


def _as_at_start(latest: Config, first: dict[str, Any]) -> Config:
    """The latest config, whose files are where they are now, with the first launch's live settings."""
    values = _live_values(latest, first)
    added_later = [f"~{key}" for key in values if key not in first]
    kept = {key: value for key, value in values.items() if key in first}
    return latest.with_overrides(added_later).with_values(kept | {"quit_after_minutes": None})


def _on_top_of(base: Config, cue: Steered | Evaluated, config: dict[str, Any]) -> Steered | Evaluated:
    if isinstance(cue, Evaluated):
        return cue
    settings = _live_values(base, config) | cue.settings
    settings.pop("quit_after_minutes", None)
    return msgspec.structs.replace(cue, settings=settings)


def _live_values(base: Config, config: dict[str, Any]) -> dict[str, Any]:
    """What turns `base` into `config`, as far as a running job could."""
    values = {change.key: change.new for change in diff(base.flat, config) if reach(change) is Reach.LIVE}
    for key, value in values.items():
        if "${env:" in str(value):
            raise Refusal(f"{key} came from the environment, which held another value then than it does now")
    return values


def _doubts(run: RunFolder, base: Config, cues: list[Cue]) -> list[Note]:
    changes = [
        change
        for config in {id(config): config for _, config in cues}.values()
        for change in diff(config, base.flat)
    ]
    keys = {
        change.key
        for change in changes
        if reach(change) is Reach.FIXED
        or (reach(change) is Reach.RELAUNCH and change.key.startswith(_AFFECTING))
    }
    causes = ", ".join([*sorted(keys), *edited_sources(run.read_identity())])
    return [("warning", f"the replay may not be exact, as {causes} changed along the way")] if causes else []
