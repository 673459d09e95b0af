"""Turns a run's journal into the script for a replay."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import msgspec

from tui_trainer.config import Change, Config, Reach, diff, load_config, load_config_text, reach
from tui_trainer.config.changes import with_settings
from tui_trainer.engine.start import Script
from tui_trainer.errors import LiveElsewhere, Refusal
from tui_trainer.launch.resolve.choosing import NothingToTrain, choose_for, edited_sources
from tui_trainer.launch.resolve.claim import Claim, Note, writing_to
from tui_trainer.run import strict_json
from tui_trainer.run.events import EpochEnded, Evaluated, Launched, Scalars, Segment, Steered
from tui_trainer.run.files import write_whole
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import JournalReader, Lineage, read_events
from tui_trainer.run.outcome import Ending
from tui_trainer.run.read.history import describe_gaps, missing_steps
from tui_trainer.run.read.reader import read_status

# A launch may change these, but they can alter the numbers, and a replay has only one launch.
_AFFECTING = (
    "device",
    "deterministic",
    "compile",
    "data.batch_size",
    "data.drop_last",
    "monitor",
    "metrics",
    "evaluation.",
    "speed.",
    "distributed.",
)

Flat = dict[str, Any]
Cue = tuple[Steered | Evaluated, Launched]


def claim_replay(run: RunFolder, run_dir: Path) -> Claim:
    state, config_file = read_status(run.single()).state, run.own_config()
    if gaps := missing_steps(run):
        raise Refusal(f"{run} cannot be replayed, as {describe_gaps(run, gaps)}")
    cues, step, epoch = _surviving_line(run)
    latest = load_config([config_file])
    base = with_settings(latest, _settings_between(latest, cues[0][1].config))
    script = Script(
        [_on_top_of(base, cue, launch, run) for cue, launch in cues],
        step,
        epoch,
        "stop" if state == "finished" else "quit",
    )
    file, data = RunFolder(run_dir.expanduser()).replay, strict_json.encode(script)
    is_under_way = file.is_file() and file.read_bytes() == data  # the same command again
    claim = choose_for(base, run_dir, fresh=not is_under_way)
    if isinstance(claim, NothingToTrain):
        raise LiveElsewhere(f"{claim.folder} is being replayed by another process")
    if is_under_way:
        return claim
    with writing_to(run_dir):
        write_whole(claim.folder.replay, data)
    claim.inherit_sources(run)
    launches = list({launch.launch: launch for _, launch in cues}.values())
    claim.notes += [("info", f"replaying {run} up to step {step}"), *_doubts(run, base, launches)]
    return claim


def load_script(claim: Claim) -> None:
    """A replay has its script in its folder until it has played all of it, so that any launch can go on."""
    file = claim.folder.replay
    if file.exists():
        try:
            script = strict_json.decode(file.read_bytes(), Script)
        except (OSError, msgspec.DecodeError) as error:
            raise Refusal(f"cannot read {file}: {error}. Delete it to go on as an ordinary run") from None
        claim.start = dataclasses.replace(claim.start, script=script)
        claim.folder.keep(file)


def drop_script_if_played(claim: Claim, ending: Ending) -> None:
    if ending.state in ("finished", "diverged") or ending.ended_by == "replay":
        with contextlib.suppress(OSError):
            claim.folder.replay.unlink()


def _surviving_line(run: RunFolder) -> tuple[list[Cue], int, int]:
    """What was done to the run, each with its launch; and the step and the epoch that it came to."""
    lineage = Lineage(read_events(run.journal, Segment))
    cues: list[Cue] = []
    launch, step, epoch, from_start = None, 0, 0, False
    for event in JournalReader(run.journal, [Launched, Segment, Steered, Evaluated, Scalars, EpochEnded]):
        if isinstance(event, Launched):
            launch = event
        elif launch is not None and lineage.survives(event.segment, event.seq):
            step = max(step, event.step)
            epoch = event.epoch if isinstance(event, EpochEnded) and event.complete else epoch
            from_start |= isinstance(event, Segment) and event.cause == "start"
            if isinstance(event, Steered) or (isinstance(event, Evaluated) and event.cause == "request"):
                cues.append((event, launch))
    if not from_start or not cues:
        raise Refusal(f"{run} cannot be replayed: its journal does not reach back to the first step")
    return cues, step, epoch


def _on_top_of(
    base: Config, cue: Steered | Evaluated, launch: Launched, run: RunFolder
) -> Steered | Evaluated:
    """The same cue, for a job that was launched with `base`."""
    if isinstance(cue, Evaluated):
        return cue
    wanted = dict(launch.config)
    if cue.settings:  # one key may bear on others, as through `${...}`
        config = load_config_text(launch.config_text, run.config)
        effects = diff(config.flat, with_settings(config, cue.settings).flat)
        wanted |= {change.key: change.new for change in effects} | cue.settings
    return msgspec.structs.replace(cue, settings=_settings_between(base, wanted))


def _settings_between(config: Config, wanted: Flat) -> Flat:
    """What turns `config` into `wanted`, as far as a running job could. A replay has no time limit."""
    wanted = wanted | {"quit_after_minutes": None}
    settings: Flat = {}
    while changes := [
        change
        for change in diff(with_settings(config, settings).flat, wanted)
        if reach(change) is Reach.LIVE and change.key not in settings
    ]:
        for change in changes:
            if "${env:" in str(change.new):
                raise Refusal(f"{change.key} came from the environment, which holds another value now")
            settings[change.key] = change.new
    return settings


def _doubts(run: RunFolder, base: Config, launches: list[Launched]) -> list[Note]:
    changes = (change for launch in launches for change in diff(base.flat, launch.config))
    keys = {change.key for change in changes if _is_beyond_replay(change, base)}
    first = launches[0].versions
    keys |= {name for launch in launches for name in first if launch.versions.get(name) != first[name]}
    causes = ", ".join([*sorted(keys), *edited_sources(run.read_identity(), base)])
    return [("warning", f"the replay may not be exact, as {causes} changed along the way")] if causes else []


def _is_beyond_replay(change: Change, base: Config) -> bool:
    if reach(change) is Reach.LIVE:
        # An argument that was left out later: only the defaults of one optimizer class are known.
        is_opaque = ":" in base.flat.get("optimizer._target_", ":") or any(
            group.optimizer for group in base.settings.groups.values()
        )
        return change.key.startswith("optimizer.") and change.new is None and is_opaque
    return reach(change) is Reach.FIXED or change.key.startswith(_AFFECTING)
