"""`status`: where one run stands."""

import json
from pathlib import Path
from typing import Any

import msgspec

from tui_trainer.cli.output import complain, one_line, show, table
from tui_trainer.launch.summary import ranking_lines, trial_line
from tui_trainer.run import stacks, strict_json, text
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import require_readable
from tui_trainer.run.read.history import gap_warnings, missing_steps
from tui_trainer.run.read.reader import read_status
from tui_trainer.run.read.sources import runs_at, tensorboard_reader
from tui_trainer.run.read.sweep import Sweep, is_sweep, read_sweep
from tui_trainer.run.status import Status
from tui_trainer.run.tags import read_tags

_INTERNAL = ("answers", "heartbeat", "locked", "journal_bytes")


def status_command(run: Path, *, as_json: bool) -> int:
    folder = one_run(run)
    if folder.foreign:
        status = tensorboard_reader(folder).read_all().status()
    else:
        require_readable(folder)
        status = read_status(folder)
        status.missing_steps = [] if status.members else missing_steps(folder)
        status.alerts |= {f"gap {index}": words for index, words in enumerate(gap_warnings(folder), 1)}
    tags = [] if folder.foreign else read_tags(folder)
    sweep = read_sweep(folder) if is_sweep(folder) else None
    if as_json:
        of_sweep = {} if sweep is None else {"sweep": _sweep_object(sweep)}
        print_json(as_object(folder, status) | {"tags": tags} | of_sweep)
    else:
        rows = _rows(folder, status) if sweep is None else _sweep_rows(folder, status, sweep)
        rows.append(("tags", ", ".join(tags)))
        lines = table([(label, value) for label, value in rows if value])
        show("\n".join([*lines, *([""] if status.stacks else []), *stacks.report(status.stacks)]))
    return 0


def one_run(path: Path) -> RunFolder:
    folder, *others = runs_at(path)
    if others:
        complain(f"{path} holds {len(others) + 1} runs, which ls lists. This is the newest, {folder}")
    return folder


def as_object(folder: RunFolder, status: Status) -> dict[str, Any]:
    fields = msgspec.structs.asdict(status)
    return {"run": str(folder)} | {key: value for key, value in fields.items() if key not in _INTERNAL}


def print_json(value: object) -> None:
    """With all but ASCII escaped, so that no locale or terminal can alter the text."""
    show(json.dumps(json.loads(strict_json.encode(value)), indent=2))


def _sweep_object(sweep: Sweep) -> dict[str, Any]:
    trials = [trial._asdict() | {"folder": str(trial.folder)} for trial in sweep.trials]
    ranking = [one._asdict() | {"trials": [trial.number for trial in one.trials]} for one in sweep.ranking]
    return sweep._asdict() | {
        "goal": sweep.goal and sweep.goal._asdict(),
        "trials": trials,
        "ranking": ranking,
    }


def _sweep_rows(folder: RunFolder, status: Status, sweep: Sweep) -> list[tuple[str, str | None]]:
    notable = (one for one in sweep.trials if one.state in ("running", "paused", "failed", "diverged"))
    return [
        ("sweep", str(folder)),
        ("state", one_line(f"{status.state}: {status.reason}" if status.reason else status.shown_state)),
        *(("warning", words) for words in status.alerts.values()),
        ("process", f"{status.pid} on {status.host}" if status.live else None),
        ("progress", sweep.tally),
        *((f"trial {one.number}", one_line(trial_line(one, sweep))) for one in notable),
        *(("" if rank else "ranking", one_line(line)) for rank, line in enumerate(ranking_lines(sweep))),
        ("best", sweep.best and str(sweep.best.folder)),
    ]


def _rows(folder: RunFolder, status: Status) -> list[tuple[str, str | None]]:
    def of(done: int, total: int | None) -> str:
        return f"{done}" if total is None else f"{done} of {total}"

    best, skips, detail = status.best, status.skips, status.reason or status.activity
    causes = {"loss": skips.loss, "gradient": skips.gradient, "norm": skips.norm, "overflow": skips.overflow}
    skipped = ", ".join(f"{count} {cause}" for cause, count in causes.items() if count)
    speeds = text.speed(status.samples_per_second, None), text.speed(None, status.tokens_per_second)
    if status.watched and status.steps_per_second:
        speeds = f"{text.three_digits(status.steps_per_second)} steps/s", ""
    members = status.members
    numbers = ", ".join(map(str, members.numbers if members else ()))
    first: list[tuple[str, str | None]] = [
        ("run", str(folder)),
        ("state", f"{status.shown_state}: {detail}" if detail else status.shown_state),
        *(("warning", words) for words in status.alerts.values()),
    ]
    if folder.foreign:
        values = ((one_line(name), text.spell(name, value)) for name, value in status.metrics.items())
        return [*first, ("step", str(status.step)), ("time", text.duration(status.seconds)), *values]
    return [
        *first,
        ("process", f"{status.pid} on {status.host}" if status.live else None),
        *([(members.kind, f"{members.current} of {numbers}")] if members and members.current else []),
        ("step", of(status.step, status.total_steps)),
        ("epoch", None if status.watched else of(status.epoch, status.total_epochs)),
        ("time", text.duration(status.seconds)),
        ("time left", None if status.seconds_left is None else text.duration(status.seconds_left)),
        ("speed", "  ".join(filter(None, speeds))),
        ("lr", text.rate(status.lr)),
        ("rate factor", None if status.lr_factor == 1 else f"{status.lr_factor:.3g}x"),
        *(
            (one_line(name), text.spell(name, value))
            for name, value in status.metrics.items()
            if name != "lr"
        ),
        (
            f"best in {status.member}" if status.member else "best",
            None if best is None else f"{best.name} {text.number(best.value)} at step {best.step}",
        ),
        ("non-finite steps", skipped or "0")
        if status.watched
        else ("skipped steps", f"{status.skipped_steps} ({skipped})" if skipped else "0"),
        ("diagnosis", None if status.diagnosis is None else status.diagnosis.text),
        ("rollbacks", str(status.rollbacks or "")),
        ("set live", " ".join(f"{key}={value}" for key, value in status.settings.items())),
        ("checkpoint", None if status.checkpoint_step is None else f"step {status.checkpoint_step}"),
    ]
