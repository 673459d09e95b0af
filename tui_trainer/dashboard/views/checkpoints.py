"""The checkpoints on disk, to pin against rotation or to go back to."""

from collections.abc import Sequence

from textual.app import ComposeResult

from tui_trainer.dashboard.catalog import checkpoint_cells, checkpoint_columns
from tui_trainer.dashboard.lines import age, muted, tail
from tui_trainer.dashboard.opening import go_back
from tui_trainer.dashboard.shortcuts import Shortcut, relabelled
from tui_trainer.dashboard.views.base import View
from tui_trainer.dashboard.widgets import Column, Row, Rows, Table
from tui_trainer.run.events import CheckpointInfo
from tui_trainer.run.text import duration, plural, size


class CheckpointsView(View):
    _listed: Sequence[CheckpointInfo] = ()

    def compose(self) -> ComposeResult:
        yield Table(self._rows, selects=True)

    def hints(self) -> list[Shortcut]:
        label = "rewind to it" if self.session.status.live else "continue from it"
        return relabelled(super().hints(), {"enter": label})

    def prepare(self) -> None:
        """The cursor stays on its checkpoint while others come and go."""
        selected = self.table.selected
        self._listed = self.session.history.facts.newest_checkpoints
        steps = [info.step for info in self._listed]
        if selected and selected.step in steps:
            self.table.cursor = steps.index(selected.step)

    def _rows(self, width: int) -> Rows:
        status, folder, listed = self.session.status, self.session.folder, self._listed

        def cells(info: CheckpointInfo) -> Row:
            when = age(status.updated - info.time) if status.live else duration(info.seconds)
            details = (when, size(info.size), info.file or folder.checkpoint(info.step).name)
            return checkpoint_cells(info, status, [muted(text) for text in details])

        columns = [*checkpoint_columns(status), Column("saved" if status.live else "after", True, 2)]
        columns += [Column("size", True, 3), Column("file", need=4), Column()]
        title = f"{plural(len(listed), 'checkpoint')}, {size(sum(info.size for info in listed))}"
        caption = muted(tail(f"{folder}/checkpoints", width // 2))
        return Rows(title if listed else "checkpoints", columns, listed, cells, "none saved yet", caption, 2)

    def action_pin(self) -> None:
        if info := self.table.selected:
            self.session.send("unpin" if info.pinned else "pin", str(info.step))

    async def action_restore(self) -> None:
        if info := self.table.selected:
            await go_back(self.app, self.session, info.step)
