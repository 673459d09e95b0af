"""`ls`: a table of runs."""

from pathlib import Path

from tui_trainer.cli.output import complain, one_line, show, table
from tui_trainer.cli.status import as_object, print_json
from tui_trainer.errors import Refusal
from tui_trainer.run import text
from tui_trainer.run.folder import Identity, RunFolder, differing_keys, find_runs
from tui_trainer.run.read.reader import read_statuses
from tui_trainer.run.read.sources import tensorboard_reader
from tui_trainer.run.read.tensorboard.folders import find_folders
from tui_trainer.run.status import Status, read_snapshot

_KEYS_SHOWN = 8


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
        print_json([as_object(folder, status) | {"differs": differences[folder]} for folder, status in runs])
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
