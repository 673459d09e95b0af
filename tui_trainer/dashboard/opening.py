"""What `o` and the start screen do with a config, a run or a checkpoint."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tui_trainer.dashboard import catalog
from tui_trainer.dashboard.lines import Span, tail
from tui_trainer.dashboard.screens.dialogs import Item, Picker, Question
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.widgets.table import Column
from tui_trainer.errors import Refusal
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.outcome import STOPPED_BY
from tui_trainer.run.read.link import Link
from tui_trainer.run.read.liveness import read_status

if TYPE_CHECKING:
    from tui_trainer.dashboard.app import Dashboard

_RUNS_WITH_CHECKPOINTS = 50
_CHECKPOINTS_A_RUN = 20


class Opener:
    def __init__(self, app: "Dashboard") -> None:
        self.launching = False
        self._app = app
        self._busy = False

    async def pick(self) -> None:
        own = [self._app.session.folder] if self._app.session else []
        picker = Picker(
            "Open a config or a checkpoint",
            [Column(), Column(least=20)],
            lambda: [_item(path) for path in _openable(own)],
            hint="type to filter, or type a path",
            typed=lambda text: [_item(path) for path in catalog.completions(text)] if text else [],
        )
        await self._app.push_screen(picker, lambda path: self.open(path) if path else None)

    def open(self, path: Path | None) -> None:
        """None is the demo."""
        if self._busy:
            self._app.say("still opening the last one", refusal=True)
        else:
            self._busy = True
            self._app.run_worker(self._guarded(lambda: self._open(path)))

    async def _guarded(self, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        try:
            await job()
        except (Refusal, OSError) as error:
            self._app.say("nothing was opened", refusal=True)
            await self._app.push_screen(Question("That cannot be opened", str(error), {}))
        finally:
            self._busy = self.launching = False

    async def _open(self, path: Path | None) -> None:
        session = self._app.session
        if path is None or session is None or not session.status.live:
            await self._launch(path)
        elif path.suffix in catalog.CONFIG_ENDINGS:
            await self._open_config(session, path)
        elif _same(RunFolder.around(path), session.folder):
            await self._app.screen.run_action(f"rewind_to({_step_of(path, session)})")
        elif _same(RunFolder(path), session.folder):
            self._app.say("that is this run")
        else:
            await self._launch(path)

    async def _open_config(self, session: Session, path: Path) -> None:
        self._app.say(f"reading {catalog.shown(path)} …")
        module = await asyncio.to_thread(import_module, "tui_trainer.dashboard.screens.differences")
        edit = await asyncio.to_thread(module.compare, session.config, path)
        if not (edit.live or edit.others):
            self._app.say(f"{catalog.shown(path)} does not differ from this run")
            return
        self._app.say("")
        dialog = module.Differences(path, edit, steers=session.steerable, quits=session.trains_here)
        match await self._app.push_screen_wait(dialog):
            case "a":
                await self._app.screen.run_action(f"set({edit.assignments!r})")
            case "n":
                await self._launch(path)

    async def _launch(self, path: Path | None, *, fresh: bool = False) -> None:
        app, session = self._app, self._app.session
        if session is not None and session.trains_here:
            if path is not None:
                _require_something_to_continue(path)
            if not session.send("quit"):
                return
            app.say("saving this run first …")
            while session.trains_here:
                await asyncio.sleep(0.05)
                session.poll()
        if not app.leaving:
            app.say(f"starting {catalog.shown(path) if path else 'the demo'} …")
            self.launching = True
            link = await asyncio.to_thread(app.host.launch, path, fresh=fresh)
            await app.show(link)
            self.launching = False
            if link.attached and path is not None:
                await self._explain_no_training(path, link)

    async def _explain_no_training(self, path: Path, link: Link) -> None:
        status = link.status()
        if status.live:
            self._app.say(f"attached: {link.folder} is already training")
        elif path.suffix not in catalog.CONFIG_ENDINGS:
            self._app.say(f"nothing to continue: {link.folder} has {status.state}")
        else:
            title = f"{path.name} has been trained already"
            text = f"Its run {link.folder} has {status.state}, and is shown here."
            if await self._app.push_screen_wait(Question(title, text, {"y": "train it again, in a new run"})):
                await self._launch(path, fresh=True)


def _require_something_to_continue(path: Path) -> None:
    """Asked before the live run is made to leave, so that it does not leave for nothing."""
    folder = RunFolder.around(path) or RunFolder(path)
    if not folder.holds_run():
        return
    status = read_status(folder)
    from_its_end = path.resolve() in (folder.path.resolve(), folder.last.resolve())
    if status.live:
        raise Refusal(f"{folder} is already training. This run goes on, and c overlays that one.")
    if from_its_end and status.state == "finished" and not status.reason.startswith(STOPPED_BY):
        raise Refusal(f"{folder} has finished. This run goes on, and c overlays that one.")


def _same(folder: RunFolder | None, other: RunFolder) -> bool:
    return folder is not None and folder.path.resolve() == other.path.resolve()


def _step_of(checkpoint: Path, session: Session) -> int:
    """`last.pt` and `best.pt` are copies where the file system has no links."""
    status, folder = session.status, session.folder
    if checkpoint.resolve().parent != folder.checkpoints.resolve():
        raise Refusal(f"{catalog.shown(checkpoint)} is not on this run's current line")
    if name := re.fullmatch(r"step-(\d+)\.pt", checkpoint.resolve().name):
        return int(name[1])
    steps = {folder.last.name: status.checkpoint_step, folder.best.name: status.best and status.best.step}
    if not isinstance(step := steps.get(checkpoint.name), int):
        raise Refusal(f"{catalog.shown(checkpoint)} is not one of this run's checkpoints")
    return step


def _openable(own: list[RunFolder]) -> list[Path]:
    paths = catalog.configs()
    folders = dict.fromkeys([*own, *(run.folder for run in catalog.runs()[:_RUNS_WITH_CHECKPOINTS])])
    for folder in folders:
        paths += [path for path in (folder.last, folder.best) if path.exists()]
        paths += [folder.checkpoint(step) for step in folder.checkpoint_steps()[::-1][:_CHECKPOINTS_A_RUN]]
    return paths


def _item(path: Path) -> Item[Path]:
    kind = (
        "config" if path.suffix in catalog.CONFIG_ENDINGS else "checkpoint" if path.suffix == ".pt" else "run"
    )
    role = {"config": "accent", "checkpoint": "curve1", "run": "good"}[kind]
    return Item(path, [[Span(kind, role)], [Span(tail(catalog.shown(path), 60))]])
