"""`status` and `ls`: where one run stands, and a table of runs."""

import json
from pathlib import Path
from typing import Any

import msgspec

from tui_trainer.cli.output import complain, one_line, show, table
from tui_trainer.errors import Refusal
from tui_trainer.run import strict_json, text
from tui_trainer.run.folder import Identity, RunFolder, differing_keys, find_runs
from tui_trainer.run.journal import require_readable
from tui_trainer.run.read.history import gap_warnings, missing_steps
from tui_trainer.run.read.reader import read_status, read_statuses
from tui_trainer.run.read.sources import runs_at, tensorboard_reader
from tui_trainer.run.read.tensorboard.folders import find_folders
from tui_trainer.run.status import Status, read_snapshot

_INTERNAL = ("answers", "heartbeat", "locked", "journal_bytes")
_KEYS_SHOWN = 8


def status_command(run: Path, *, as_json: bool) -> int:
    folder = one_run(run)
    if folder.foreign:
        status = tensorboard_reader(folder).read_all().status()
    else:
        require_readable(folder)
        status = read_status(folder)
        status.missing_steps = [] if status.members else missing_steps(folder)
        status.alerts |= {f"gap {index}": words for index, words in enumerate(gap_warnings(folder), 1)}
    if as_json:
        _print_json(_as_object(folder, status))
    else:
        show("\n".join(table([(label, value) for label, value in _rows(folder, status) if value])))
    return 0


def one_run(path: Path) -> RunFolder:
    folder, *others = runs_at(path)
    if others:
        complain(f"{path} holds {len(others) + 1} runs, which ls lists. This is the newest, {folder}")
    return folder


def _as_object(folder: RunFolder, status: Status) -> dict[str, Any]:
    fields = msgspec.structs.asdict(status)
    return {"run": str(folder)} | {key: value for key, value in fields.items() if key not in _INTERNAL}


def _print_json(value: object) -> None:
    """With all but ASCII escaped, so that no locale or terminal can alter the text."""
    show(json.dumps(json.loads(strict_json.encode(value)), indent=2))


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
        ("state", f"{status.state}: {detail}" if detail else status.state),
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


def ls_command(directory: Path | None, *, as_json: bool) -> int:
    if directory is not None and not directory.expanduser().is_dir():
        raise Refusal(f"{directory} is not a folder")
    identities: dict[RunFolder, Identity] = {}
    for folder in find_runs(root := (directory or Path("runs")).expanduser()):
        try:
            read_snapshot(folder)
            identities[folder] = folder.read_identity()
        except Refusal as refusal:
            complain(f"warning: {refusal}")
    runs = list(zip(identities, read_statuses(list(identities)), strict=True))
    try:
        runs += [(folder, tensorboard_reader(folder).read_all().status()) for folder in find_folders(root)]
    except Refusal as refusal:
        complain(f"warning: {refusal}")
    differences: dict[RunFolder, dict[str, object]] = {folder: {} for folder, _ in runs} | {
        folder: _differences(identity, list(identities.values())) for folder, identity in identities.items()
    }
    if as_json:
        _print_json(
            [_as_object(folder, status) | {"differs": differences[folder]} for folder, status in runs]
        )
    elif runs:
        header = ["RUN", "STATE", "STEP", "EPOCH", "BEST", "TIME", "DIFFERS IN"]
        rows = [_run_row(folder, status, differences[folder]) for folder, status in runs]
        show("\n".join(table([header, *rows])))
    else:
        show(f"no runs in {directory or 'runs'}")
    return 0


def _differences(identity: Identity, everyone: list[Identity]) -> dict[str, object]:
    """Against the runs of the same name. One that is alone under its name is compared with all."""
    namesakes = [other for other in everyone if other.name == identity.name]
    keys = differing_keys([other.config for other in (namesakes if len(namesakes) > 1 else everyone)])
    return {key: identity.config[key] for key in keys if key in identity.config and key != "name"}


def _run_row(folder: RunFolder, status: Status, differences: dict[str, object]) -> list[str]:
    pairs = [f"{key}={'null' if value is None else value}" for key, value in differences.items()]
    more = [f"(+{len(pairs) - _KEYS_SHOWN})"] if len(pairs) > _KEYS_SHOWN else []
    epoch = "-" if folder.foreign or status.watched else status.epoch
    cells = [folder, status.state, status.step, epoch, _best(status), text.duration(status.seconds)]
    return [one_line(str(cell)) for cell in (*cells, " ".join(pairs[:_KEYS_SHOWN] + more))]


def _best(status: Status) -> str:
    """A group is judged by its mean, and not by the member that came last."""
    if (best := status.best) is None:
        return "-"
    if (mean := f"mean/{best.name}") in status.metrics:
        return f"{mean} {text.number(status.metrics[mean])}"
    return f"{best.name} {text.number(best.value)}" + (f" in {status.member}" if status.member else "")
