"""What `o` offers, and what is asked or done before a config, a run or a checkpoint is launched."""

import asyncio
import re
from pathlib import Path
from typing import Any

from textual.app import App

from tui_trainer.dashboard import catalog
from tui_trainer.dashboard.dialogs import Dialog, Picker, choices_line, confirm
from tui_trainer.dashboard.lines import Span, as_yaml, muted, tail
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.widgets import Column, Row, Rows, Table
from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.reader import read_status
from tui_trainer.run.status import Status
from tui_trainer.run.text import plural

_RUNS_WITH_CHECKPOINTS = 50
_CHECKPOINTS_A_RUN = 20
_READING_SECONDS = 0.05


class PathPicker(Picker[Path]):
    """Offers the configs and checkpoints around, those of the run on show first, and what a path leads to."""

    HINT = "type to filter, or type a path"

    def __init__(self, session: Session | None) -> None:
        super().__init__("Open a config or a checkpoint", [Column(), Column(least=20)], self._openable)
        self._own = [session.folder] if session else []

    def _openable(self) -> dict[Path, Row]:
        paths = list(catalog.configs(catalog.walk(Path.cwd())))
        for run in [*self._own, *(run.folder for run in catalog.runs()[:_RUNS_WITH_CHECKPOINTS])]:
            paths += [path for path in (run.last, run.best) if path.exists()]
            paths += [run.checkpoint(step) for step in run.checkpoint_steps()[::-1][:_CHECKPOINTS_A_RUN]]
        return {path: _cells(path) for path in paths}

    def matching(self, text: str) -> dict[Path, Row]:
        typed = catalog.completions(text) if text else []
        return super().matching(text) | {path: _cells(path) for path in typed}


def _cells(path: Path) -> Row:
    kind = Span("checkpoint", "curve1") if path.suffix == ".pt" else Span("run", "good")
    kind = Span("config", "accent") if path.suffix in catalog.CONFIG_ENDINGS else kind
    return [kind, tail(catalog.shown(path), 60)]


async def should_launch(path: Path, session: Session | None) -> bool:
    """False if the live run has taken it as a change, or the user has thought again. Raises `Refusal`."""
    folder = RunFolder.around(path) or RunFolder(path)
    if session is not None and session.status.live:
        if path.suffix in catalog.CONFIG_ENDINGS:
            return await _offer_changes(session, path)
        if folder.path.resolve() == session.folder.path.resolve():
            if path.is_dir():
                session.notices.tell("that is this run")
            elif (step := _step_of(path, folder, session.status)) is None:
                raise Refusal(f"{catalog.shown(path)} is not on this run's current line")
            else:
                await offer_rewind(session, step)
            return False
    if not folder.holds_run():
        return True
    status = await asyncio.to_thread(read_status, folder)
    from_its_end = path.resolve() in (folder.path.resolve(), folder.last.resolve())
    has_finished = status.state == "finished" and status.ended_by != "stop"
    if session is not None and session.trains_here and (status.live or (from_its_end and has_finished)):
        # The run that trains here must not leave for nothing.
        obstacle = "is already training" if status.live else "has finished"
        raise Refusal(f"{folder} {obstacle}. This run goes on, and c overlays that one.")
    return from_its_end or status.live or await may_go_back(path, folder, status)


async def _offer_changes(session: Session, path: Path) -> bool:
    """Lists how a config differs from the live run's, and may apply what can change. True for a new run."""
    session.notices.tell(f"reading {catalog.shown(path)} …")
    while session.read(_READING_SECONDS):  # the run's config is in its journal
        await asyncio.sleep(0)
    entries, assignments = await asyncio.to_thread(_differences, session.config, path)
    session.notices.tell("" if entries else f"{catalog.shown(path)} does not differ from this run")
    choices = {"a": f"apply {len(assignments)} live"} if assignments and not session.refusal("set") else {}
    choices["n"] = "save, then new run" if session.trains_here else "new run"
    columns = [Column("key", least=12), Column("this run", least=8), Column("file", least=8), Column("takes")]

    def rows(width: int) -> Rows:
        keys = choices_line(choices | ({"escape": "cancel"} if width >= 64 else {}))
        return Rows(f"{path.name} differs from this run", columns, entries, caption=keys)

    dialog = Dialog(Table(rows, framed=False), answers={key: key for key in choices}, classes="list")
    dialog.app.page.redraw()  # without the notice
    if (answer := entries and await dialog.ask()) == "a":
        session.send("set", *assignments)
    return answer == "n"


def _differences(current: dict[str, Any], path: Path) -> tuple[list[Row], list[str]]:
    """A row for each, and the assignments that the run can take live. Raises `ConfigError`."""
    from tui_trainer.config import Reach, diff, load_config, reach  # takes a while to load

    wanted = load_config([path]).flat
    changes = diff(current, wanted)
    # An argument that the file leaves out has its component's default, which we cannot know.
    live = [change for change in changes if reach(change) is Reach.LIVE and change.key in wanted]
    entries: list[Row] = []
    for change in sorted(changes, key=lambda change: change not in live):
        takes = Span("live", "good") if change in live else Span("new run", "warning")
        entries.append([change.key, muted(as_yaml(change.old)), Span(as_yaml(change.new), "bold"), takes])
    return entries, [f"{change.key}={as_yaml(change.new)}" for change in live]


async def may_go_back(checkpoint: Path, folder: RunFolder, status: Status) -> bool:
    step = _step_of(checkpoint, folder, status)
    title = f"Continue from {checkpoint.name if step is None else f'step {step:,}'}?"
    text = f"{folder} goes back from step {status.step:,} and trains on. Later steps stay visible, dimmed."
    return await confirm(title, text, "continue")


async def go_back(app: App[Any], session: Session, step: int) -> None:
    """To a checkpoint of the run on show: by a rewind if it is live, and else by a new launch."""
    path = session.folder.checkpoint(step)
    if session.status.watched:
        session.notices.refuse("only the script can go back to a checkpoint")
    elif session.status.live or session.link.read_only:
        await offer_rewind(session, step)
    elif path.resolve() != session.folder.last.resolve() or await may_go_back(
        path, session.folder, session.status
    ):
        await app.run_action(f"open({str(path)!r})")  # for any but the newest, opening asks


async def offer_rewind(session: Session, step: int) -> None:
    if session.allows("rewind"):
        undone = plural(max(session.status.step - step, 0), "step")
        text = f"That undoes {undone}. Their curve stays visible, dimmed."
        if await confirm(f"Rewind to step {step:,}?", text, "rewind"):
            session.send("rewind", str(step))


def _step_of(checkpoint: Path, folder: RunFolder, status: Status) -> int | None:
    """None if it is not on the current line. Without links, `last.pt` and `best.pt` are copies."""
    if checkpoint.resolve().parent != folder.checkpoints.resolve():
        return None
    if name := re.fullmatch(r"step-(\d+)\.pt", checkpoint.resolve().name):
        return int(name[1])
    best_step = status.best.step if status.best else None
    return {folder.last.name: status.checkpoint_step, folder.best.name: best_step}.get(checkpoint.name)
