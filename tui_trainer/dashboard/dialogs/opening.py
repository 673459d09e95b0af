"""What `o` offers, and what is asked or done before a config, a run or a checkpoint is launched."""

import asyncio
import re
from importlib import import_module
from pathlib import Path

from tui_trainer.dashboard import catalog
from tui_trainer.dashboard.dialogs.base import Item, Picker, Question
from tui_trainer.dashboard.lines import Span, tail
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.widgets.table import Column
from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import STOPPED_BY
from tui_trainer.run.read.liveness import read_status
from tui_trainer.run.status import Status
from tui_trainer.run.text import plural

_RUNS_WITH_CHECKPOINTS = 50
_CHECKPOINTS_A_RUN = 20


async def pick_path(session: Session | None) -> Path | None:
    return await Picker(
        "Open a config or a checkpoint",
        [Column(), Column(least=20)],
        lambda: [_item(path) for path in _openable([session.folder] if session else [])],
        hint="type to filter, or type a path",
        typed=lambda text: [_item(path) for path in catalog.completions(text)] if text else [],
    ).ask()


async def should_launch(path: Path, session: Session | None) -> bool:
    """False if the live run has taken it as a change, or the user has thought again. Raises `Refusal`."""
    folder = RunFolder.around(path) or RunFolder(path)
    if session is not None and session.status.live:
        if path.suffix in catalog.CONFIG_ENDINGS:
            session.notices.tell(f"reading {catalog.shown(path)} …")
            await asyncio.to_thread(import_module, "tui_trainer.config")  # it takes a while
            from tui_trainer.dashboard.dialogs.differences import offer_changes

            return await offer_changes(session, path)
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
    has_finished = status.state == "finished" and not status.reason.startswith(STOPPED_BY)
    if session is not None and session.trains_here and (status.live or (from_its_end and has_finished)):
        # The run that trains here must not leave for nothing.
        obstacle = "is already training" if status.live else "has finished"
        raise Refusal(f"{folder} {obstacle}. This run goes on, and c overlays that one.")
    return from_its_end or status.live or await may_go_back(path, folder, status)


async def may_go_back(checkpoint: Path, folder: RunFolder, status: Status) -> bool:
    step = _step_of(checkpoint, folder, status)
    title = f"Continue from {checkpoint.name if step is None else f'step {step:,}'}?"
    text = f"{folder} is at step {status.step:,}, and trains on from there. Later steps stay visible, dimmed."
    return bool(await Question(title, text, {"y": "continue"}).ask())


async def offer_rewind(session: Session, step: int) -> None:
    if session.allows("rewind"):
        undone = plural(max(session.status.step - step, 0), "step")
        text = f"That undoes {undone}. Their curve stays visible, dimmed."
        if await Question(f"Rewind to step {step:,}?", text, {"y": "rewind"}).ask():
            session.send("rewind", str(step))


def _step_of(checkpoint: Path, folder: RunFolder, status: Status) -> int | None:
    """None if it is not on the current line. Without links, `last.pt` and `best.pt` are copies."""
    if checkpoint.resolve().parent != folder.checkpoints.resolve():
        return None
    if name := re.fullmatch(r"step-(\d+)\.pt", checkpoint.resolve().name):
        return int(name[1])
    best_step = status.best.step if status.best else None
    return {folder.last.name: status.checkpoint_step, folder.best.name: best_step}.get(checkpoint.name)


def _openable(own: list[RunFolder]) -> list[Path]:
    paths = catalog.configs()
    folders = dict.fromkeys([*own, *(run.folder for run in catalog.runs()[:_RUNS_WITH_CHECKPOINTS])])
    for folder in folders:
        paths += [path for path in (folder.last, folder.best) if path.exists()]
        paths += [folder.checkpoint(step) for step in folder.checkpoint_steps()[::-1][:_CHECKPOINTS_A_RUN]]
    return paths


def _item(path: Path) -> Item[Path]:
    kind = Span("checkpoint", "curve1") if path.suffix == ".pt" else Span("run", "good")
    kind = Span("config", "accent") if path.suffix in catalog.CONFIG_ENDINGS else kind
    return Item(path, [[kind], [Span(tail(catalog.shown(path), 60))]])
