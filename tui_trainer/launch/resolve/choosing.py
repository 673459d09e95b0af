"""Works out which run a command means, and claims its folder."""

import dataclasses
from pathlib import Path

from tui_trainer.config import Change, Config, Reach, diff, load_config, load_config_text, reach
from tui_trainer.engine.origin import Origin
from tui_trainer.errors import Refusal
from tui_trainer.launch.advice import failed_untrained
from tui_trainer.launch.resolve import folders, matching
from tui_trainer.launch.resolve.request import Claim, Note, Request, Settled
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.history import gap_warnings
from tui_trainer.run.read.reader import read_status
from tui_trainer.run.status import Status, read_snapshot

RUNS = Path("runs")
_ENDING_SECONDS = 5.0  # a process that has just written its last status still holds the lock
_REOPENING_KEYS = ("train.epochs", "train.steps", "stop.", "final_weights", "data.test", "folds.only")


def choose(request: Request) -> Claim | Settled:
    """Raises `Refusal`."""
    if request.resume is not None:
        if request.fresh:
            raise Refusal("--fresh never continues a run, and --resume does: give one of them")
        chosen = _resume(request, request.resume.expanduser().absolute())
        anew = "Its config with --fresh, in place of --resume,"
    elif request.sources:
        chosen = choose_for(load_config(request.sources, request.overrides), request)
        anew = "--fresh"
    else:
        raise Refusal("give a config file, or --resume with a run")
    if isinstance(chosen, Settled):
        anew = anew if request.run_dir is None else "Another --run-dir"
        chosen.notes.append(("info", f"Nothing was trained now. {anew} starts a new run."))
    return chosen


def choose_for(config: Config, request: Request) -> Claim | Settled:
    if request.run_dir is None:
        return _by_name(config, request.fresh)
    folder = RunFolder(request.run_dir.expanduser().absolute())
    if folder.holds_run() and not request.fresh:
        return continue_run(folder, config, Origin(), by_resume=False)
    return _new(config, request.run_dir)


def _new(config: Config, run_dir: Path | None, forked_from: Path | None = None) -> Claim:
    path = (RUNS / config.folder_name if run_dir is None else run_dir.expanduser()).absolute()
    with folders.writing_to(path):
        made = folders.make_directories(path)
        folder = folders.next_numbered(path) if run_dir is None else RunFolder(path)
        claim = folders.claim_new(folder, config, [folder.path] * (run_dir is None) + made, forked_from)
    claim.notes.append(("info", f"new run in {folder}"))
    return claim


def _by_name(config: Config, fresh: bool) -> Claim | Settled:
    directory = (RUNS / config.folder_name).absolute()
    with folders.writing_to(directory):
        made = folders.make_directories(directory)
        with folders.one_at_a_time(directory):
            runs = [] if fresh else matching.newest_first(directory)
            if (folder := matching.find_match(runs, config)) is not None:
                return continue_run(folder, config, Origin(), by_resume=False)
            if (folder := matching.find_requeued(runs, config)) is not None:
                changes = filter(matching.is_of_environment, diff(folder.read_identity().config, config.flat))
                origin = Origin(tolerated=frozenset(change.key for change in changes))
                return continue_run(folder, config, origin, by_resume=False)
            claim = _new(config, None)
    claim.made += made
    claim.notes += matching.passed_over(runs, config)
    return claim


def _resume(request: Request, target: Path) -> Claim | Settled:
    checkpoint = target if target.is_file() else None
    source = RunFolder.existing(target) if checkpoint is None else RunFolder.around(checkpoint)
    if request.sources:
        config = load_config(request.sources, request.overrides)
    elif source is not None:
        config = load_config([source.config], request.overrides)
    else:
        config = _config_inside(target).with_overrides(request.overrides)
    destination = source if request.run_dir is None else RunFolder(request.run_dir.expanduser().absolute())
    if source is not None and destination is not None and destination.path.resolve() == source.path.resolve():
        is_newest = checkpoint is None or checkpoint.resolve() == source.last.resolve()
        return continue_run(source, config, Origin(checkpoint), by_resume=True, goes_back=not is_newest)

    if source is not None:
        config = _with_seed_of(source.single(), config)
        checkpoint = checkpoint or source.checkpoint(max(source.checkpoint_steps(), default=0))
    assert checkpoint is not None
    checkpoint = checkpoint.resolve()
    if destination is not None and destination.holds_run():
        if destination.read_identity().forked_from != str(checkpoint):
            raise Refusal(f"{destination} already holds another run, and nothing is ever overwritten")
        return continue_run(destination, config, Origin(), by_resume=False)  # the same command again
    changes = (
        []
        if source is None
        else _applicable(diff(source.read_identity().config, config.flat), config, Origin())
    )
    claim = _new(config, request.run_dir, forked_from=checkpoint)
    claim.origin = Origin(checkpoint, fork=True)
    claim.notes += [("info", f"forked from {checkpoint}"), *map(_note_of, changes)]
    return claim


def _config_inside(checkpoint: Path) -> Config:
    from tui_trainer.engine.checkpoints.file import read_checkpoint  # loads torch

    return load_config_text(read_checkpoint(checkpoint)["config"], checkpoint)


def _with_seed_of(folder: RunFolder, config: Config) -> Config:
    return (
        config.with_values({"seed": folder.read_identity().seed}) if config.settings.seed is None else config
    )


def continue_run(
    folder: RunFolder, config: Config, origin: Origin, *, by_resume: bool, goes_back: bool = False
) -> Claim | Settled:
    identity, status = folder.read_identity(), read_status(folder)
    if status.live:
        return Settled(folder, status)
    config = _with_seed_of(folder, config)
    changes, has_saved = (
        diff(identity.config, config.flat),
        bool(folder.checkpoint_steps() or folder.members()),
    )
    afresh = failed_untrained(folder, status) and origin.checkpoint is None and identity.forked_from is None
    if has_saved and not afresh:
        _applicable(changes, config, origin)
    if not goes_back and not _has_more_to_do(status, changes, by_resume):
        warnings = [*gap_warnings(folder), *(f"not applied: {_words_of(change)}" for change in changes)]
        return Settled(folder, status, [("warning", words) for words in warnings])

    with folders.writing_to(folder.path):
        lock = folders.lock_run(folder, _ENDING_SECONDS)
    if (now := read_snapshot(folder)) is not None and now.launch != status.launch:
        lock.release()  # another launch came and went while we waited
        return continue_run(folder, config, origin, by_resume=by_resume, goes_back=goes_back)
    if not has_saved and identity.forked_from is not None:
        origin = Origin(Path(identity.forked_from), fork=True)
    identity.seed = config.settings.seed or 0
    notes: list[Note] = [("info", f"continuing {folder}, which was {status.state} at step {status.step}")]
    notes += [_note_of(change, change.key in origin.tolerated) for change in changes]
    if edited := matching.edited_sources(identity, config):
        notes.append(("warning", f"{', '.join(edited)} changed since this run's last launch"))
    origin = dataclasses.replace(origin, afresh=afresh, healthy=status.state == "diverged")
    return Claim(folder, lock, config, identity, origin, notes, previous=status)


def _has_more_to_do(status: Status, changes: list[Change], by_resume: bool) -> bool:
    if status.state == "diverged":
        return by_resume or any(
            reach(change) is Reach.LIVE and not change.key.startswith(("checkpoint.", "quit_"))
            for change in changes
        )
    if status.state == "finished":
        was_stopped = by_resume and status.ended_by == "stop"
        # A new monitor takes back an early stop. At the run's limit it would only lose the best weights.
        may_be_early = status.members or status.ended_by in ("patience", "target")
        keys = (*_REOPENING_KEYS, "monitor") if may_be_early else _REOPENING_KEYS
        return was_stopped or any(change.key.startswith(keys) for change in changes)
    return True


def _applicable(changes: list[Change], config: Config, origin: Origin) -> list[Change]:
    fixed = [
        change for change in changes if reach(change) is Reach.FIXED and change.key not in origin.tolerated
    ]
    if fixed:
        first, others = fixed[0], "".join(f", nor can {change.key}" for change in fixed[1:])
        raise config.error(
            first.key,
            f"was {first.old!r} in this run, and cannot change within a run{others}. "
            "Start a new run for that.",
        )
    return changes


def _words_of(change: Change) -> str:
    old, new = ("unset" if value is None else value for value in (change.old, change.new))
    return f"{change.key} changes from {old} to {new}"


def _note_of(change: Change, by_environment: bool = False) -> Note:
    if by_environment:
        return "warning", f"the environment has changed {change.key} since this job was requeued"
    return "info", _words_of(change)
