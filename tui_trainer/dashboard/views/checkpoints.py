"""The checkpoints on disk, to pin against rotation or to go back to."""

from textual.app import ComposeResult

from tui_trainer.dashboard.actions import Action, relabelled
from tui_trainer.dashboard.catalog import checkpoint_cells, checkpoint_columns, checkpoint_tags
from tui_trainer.dashboard.dialogs.opening import may_go_back, offer_rewind
from tui_trainer.dashboard.lines import Line, Span, age, tail
from tui_trainer.dashboard.views.base import View
from tui_trainer.dashboard.widgets.table import Column, Rows, Table
from tui_trainer.run.events import CheckpointInfo
from tui_trainer.run.text import duration, plural, size


class CheckpointsView(View):
    def compose(self) -> ComposeResult:
        self._listed: list[CheckpointInfo] = []
        self.table = Table(self._rows, selects=True)
        yield self.table

    def hints(self) -> list[Action]:
        label = "rewind to it" if self.session.status.live else "continue from it"
        return relabelled(super().hints(), {"enter": label})

    @property
    def _selected(self) -> CheckpointInfo | None:
        return self._listed[min(self.table.cursor, len(self._listed) - 1)] if self._listed else None

    def prepare(self) -> None:
        """The cursor stays on its checkpoint while others come and go."""
        selected = self._selected
        self._listed = self.session.history.facts.newest_checkpoints
        steps = [info.step for info in self._listed]
        if selected and selected.step in steps:
            self.table.cursor = steps.index(selected.step)

    def _rows(self, width: int) -> Rows:
        status, listed = self.session.status, self._listed

        def row(index: int) -> list[Line]:
            info = listed[index]
            return [
                *checkpoint_cells(info),
                [Span(age(status.updated - info.time) if status.live else duration(info.seconds), "muted")],
                [Span(size(info.size), "muted")],
                [Span(self.session.folder.checkpoint(info.step).name, "muted")],
                checkpoint_tags(info, status),
            ]

        columns = [
            *checkpoint_columns(status),
            *(Column("saved" if status.live else "after", True, 2), Column("size", True, 3)),
            *(Column("file", need=4), Column()),
        ]
        title = f"{plural(len(listed), 'checkpoint')}, {size(sum(info.size for info in listed))}"
        caption = [Span(tail(f"{self.session.folder}/checkpoints", width // 2), "muted")]
        return Rows(
            title if listed else "checkpoints", columns, len(listed), row, "none saved yet", caption, 2
        )

    def action_pin(self) -> None:
        if info := self._selected:
            self.session.send("unpin" if info.pinned else "pin", str(info.step))

    async def action_restore(self) -> None:
        session = self.session
        if (info := self._selected) is None:
            return
        if session.status.live or session.link.read_only:
            await offer_rewind(session, info.step)
            return
        path = session.folder.checkpoint(info.step)
        is_newest = path.resolve() == session.folder.last.resolve()  # for any other, opening asks
        if not is_newest or await may_go_back(path, session.folder, session.status):
            await self.app.run_action(f"open({str(path)!r})")
