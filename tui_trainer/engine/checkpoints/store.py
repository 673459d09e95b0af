"""The checkpoints in a run folder. All that lie directly in `checkpoints/` are on the surviving line."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from tui_trainer.config.sections import CheckpointSettings
from tui_trainer.engine.checkpoints.file import Checkpoint, Damaged, Storage, info_of, write_tensors
from tui_trainer.engine.checkpoints.pieces import directory_of
from tui_trainer.errors import Refusal
from tui_trainer.run.events import CheckpointInfo, Checkpoints, Segment
from tui_trainer.run.files import again_if_deleted, link_whole, remove_unfinished
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import Lineage, read_events
from tui_trainer.run.status import read_snapshot
from tui_trainer.run.write.reporter import Reporter

_MOST_SHARDS_KEPT = 128  # open, of the few files that a folder can keep so


class Store:
    """For the leading rank alone, and for one thread at a time."""

    def __init__(self, folder: RunFolder, reporter: Reporter, storage: Storage) -> None:
        self.storage = storage
        self.folder = folder
        self._reporter = reporter
        status = read_snapshot(folder)
        self.ever_saved = status is not None and status.checkpoint_step is not None
        known: dict[int, CheckpointInfo] = {}
        for event in read_events(folder.journal, Checkpoints):
            self.ever_saved |= bool(event.saved)
            known = {step: info for step, info in known.items() if step not in event.removed}
            known |= {info.step: info for info in event.saved}
        self._announced = set(known)
        self._kept_shards: set[Path] = set()
        self.infos = {step: known[step] for step in folder.checkpoint_steps() if step in known}

    def newest(self, *, healthy: bool = False) -> tuple[Checkpoint, Path] | None:
        """The newest that loads. None only for a run that has never saved."""
        steps = self.folder.checkpoint_steps()
        for step in reversed(steps):
            path = self.folder.checkpoint(step)
            try:
                checkpoint = self.storage.read(path)
            except Damaged as damage:
                self._reporter.say(f"{damage}; trying the one before", "warning")
                continue
            if checkpoint["info"]["healthy"] or not healthy:
                return checkpoint, path
        if steps or self.ever_saved:
            raise Refusal(
                f"{self.folder} has no usable checkpoint to continue from; start a new run, in another folder"
            )
        return None

    def go_to(self, checkpoint: Checkpoint, path: Path) -> None:
        """Make this the newest checkpoint. A crash at any point leaves one line of whole checkpoints."""
        folder, info = self.folder, info_of(checkpoint, path)
        folder.checkpoints.mkdir(exist_ok=True)
        for directory in (folder.path, folder.checkpoints):
            remove_unfinished(directory)
        line = Lineage(read_events(folder.journal, Segment), (info.segment, info.seq))
        home, path = folder.checkpoint(info.step), path.resolve()
        at_home = path == home.resolve()
        for step in reversed(folder.checkpoint_steps()):
            other = None if step > info.step else self._info(step)
            on_line = other is not None and (at_home or line.survives(other.segment, other.seq))
            if not on_line or (step == info.step and not at_home):
                self._move_aside(step)
        self.infos = {step: self.infos[step] for step in folder.checkpoint_steps() if step in self.infos}
        if not at_home:
            self._bring_best(info, path, line)
            self.storage.copy(path, home)
        self.storage.tidy(home, checkpoint)
        self.infos[info.step] = replace(info, pinned=self.infos.get(info.step, info).pinned)

    def write(self, checkpoint: Checkpoint) -> None:
        """Raises OSError, and then nothing has changed."""
        folder, step = self.folder, checkpoint["step"]

        def write() -> None:
            folder.checkpoints.mkdir(exist_ok=True)
            self.storage.write(folder.checkpoint(step), checkpoint)

        again_if_deleted(write)
        self.storage.tidy(folder.checkpoint(step), checkpoint)
        self.infos[step] = info_of(checkpoint, folder.checkpoint(step))
        # A rescue from a deleted folder brings only the newest and the best along.
        self.infos = {there: self.infos[there] for there in folder.checkpoint_steps() if there in self.infos}
        self._announce([self.infos[step]])

    def write_model(self, weights: object) -> None:
        """Raises OSError."""
        again_if_deleted(lambda: write_tensors(self.folder.model, weights))
        self.folder.keep(self.folder.model)

    def read(self, step: int) -> Checkpoint:
        return self.storage.read(self.folder.checkpoint(step))

    def forget_scores(self, best_step: int | None) -> int | None:
        """Under a new monitor. Returns the old best step, if that is here, which is then kept for good."""
        old_best = self.infos[newest := max(self.infos)].best_step
        for step, info in self.infos.items():
            self.infos[step] = replace(info, value=None, pinned=info.pinned or step == old_best)
        self.infos[newest] = replace(self.infos[newest], best_step=best_step)
        return old_best if old_best in self.infos else None

    def thin_out(self, settings: CheckpointSettings, rolled_back_to: int | None) -> None:
        if unwanted := self.infos.keys() - steps_to_keep(self.infos.values(), settings, rolled_back_to):
            for step in unwanted:
                self.storage.remove(self.folder.checkpoint(step))
                del self.infos[step]
            self._announce([])

    def pin(self, step: int, pinned: bool) -> None:
        self.infos[step] = replace(self.infos[step], pinned=pinned)
        self._announce([self.infos[step]])

    def announce_all(self, best_step: int | None = None) -> None:
        self._announce(list(self.infos.values()), best_step)

    def _announce(self, saved: list[CheckpointInfo], best_step: int | None = None) -> None:
        folder, last_step = self.folder, max(self.infos)
        best_step = self.infos[last_step].best_step if best_step is None else best_step
        best_step = best_step if best_step in self.infos else None
        with contextlib.suppress(OSError):  # they are derived, and the next save or launch repairs them
            link_whole(folder.last, folder.checkpoint(last_step))
            if best_step is None:
                folder.best.unlink(missing_ok=True)
            else:
                link_whole(folder.best, folder.checkpoint(best_step))
        folder.keep(folder.last, folder.best)
        self._keep_shards(last_step, best_step)
        removed, self._announced = sorted(self._announced - self.infos.keys()), set(self.infos)
        event = Checkpoints(saved=saved, removed=removed, best_step=best_step)
        self._reporter.emit(event, saved[0].step if len(saved) == 1 else None)

    def _keep_shards(self, *steps: int | None) -> None:
        """For a rescue from a deleted folder. To name a file that is gone lets go of its space."""
        top = self.folder.checkpoints
        directories = (directory_of(self.folder.checkpoint(step)) for step in steps if step is not None)
        wanted = {file.relative_to(top) for directory in directories for file in directory.glob("*.pt")}
        gone = {name for name in self._kept_shards if not (top / name).exists()}
        new = wanted - self._kept_shards
        self._kept_shards -= gone
        new = new if len(self._kept_shards) + len(new) <= _MOST_SHARDS_KEPT else set()
        self._kept_shards |= new
        self.folder.keep(*(top / name for name in (*gone, *new)))

    def _info(self, step: int) -> CheckpointInfo | None:
        """A crash may have come between a file's appearing and the journal's telling of it."""
        if step not in self.infos:
            path = self.folder.checkpoint(step)
            with contextlib.suppress(Refusal):
                self.infos[step] = info_of(self.storage.read(path), path)
        return self.infos.get(step)

    def _move_aside(self, step: int) -> None:
        path, info = self.folder.checkpoint(step), self.infos.pop(step, None)
        aside = self.folder.checkpoints / "abandoned" / f"segment-{info.segment if info else 0:03d}"
        stem = path.stem
        try:
            aside.mkdir(parents=True, exist_ok=True)
        except OSError:  # a full disk has no room for a folder, but lets a file take another name
            aside, stem = path.parent, f"abandoned-{aside.name}-{stem}"
        names = (f"{stem}-{copy}.pt" if copy else f"{stem}.pt" for copy in range(1 << 30))
        self.storage.move(path, next(aside / name for name in names if not (aside / name).exists()))

    def _bring_best(self, info: CheckpointInfo, path: Path, line: Lineage) -> None:
        step = info.best_step
        if step is None or step == info.step or step in self.infos:
            return
        run, name = RunFolder.around(path), self.folder.checkpoint(step).name
        for candidate in path.parent.glob(name) if run is None else run.checkpoints.rglob(name):
            with contextlib.suppress(Refusal):
                best = info_of(self.storage.read(candidate), candidate)
                if best.best_step == step and line.survives(best.segment, best.seq):
                    self.storage.copy(candidate, self.folder.checkpoint(step))
                    self.infos[step] = best
                    return
        words = f"the best checkpoint so far, of step {step}, was not found beside {path}"
        self._reporter.say(words, "warning")


def steps_to_keep(
    checkpoints: Iterable[CheckpointInfo], settings: CheckpointSettings, rolled_back_to: int | None = None
) -> set[int]:
    """After a rollback, the healthy checkpoint before its target is kept as the next resort."""
    infos = sorted(checkpoints, key=lambda info: info.step)
    healthy = [info for info in infos if info.healthy]
    kept = infos if settings.keep is None else infos[-settings.keep :]
    kept = [*kept, *healthy[-1:], *(info for info in infos if info.pinned)]
    if rolled_back_to is not None:
        kept += [info for info in healthy if info.step < rolled_back_to][-1:]
    hours = settings.keep_every_hours
    for measure, period in (("epoch", settings.keep_every_epochs), ("seconds", hours and 3600 * hours)):
        if period:
            firsts = {int(getattr(info, measure) / period): info for info in reversed(infos)}
            kept += [info for number, info in firsts.items() if number]
    return {step for info in kept for step in (info.step, info.best_step) if step is not None}
