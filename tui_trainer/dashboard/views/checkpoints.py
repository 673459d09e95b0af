"""The checkpoints on disk, to pin against rotation or to go back to."""

from textual.app import ComposeResult

from tui_trainer.dashboard.actions import Action, bindings
from tui_trainer.dashboard.catalog import checkpoint_tags
from tui_trainer.dashboard.lines import Line, Span, tail
from tui_trainer.dashboard.screens.dialogs import Question
from tui_trainer.dashboard.views.base import View
from tui_trainer.dashboard.views.vitals import age
from tui_trainer.dashboard.widgets.table import Column, ListKeys, Rows, Table
from tui_trainer.run.events import CheckpointInfo
from tui_trainer.run.text import duration, number, plural, size


class CheckpointsView(ListKeys, View):
    SCOPES = ("checkpoints", "list")
    BINDINGS = bindings(*SCOPES)

    def compose(self) -> ComposeResult:
        self._listed: list[CheckpointInfo] = []
        self.table = Table(self._rows, selects=True)
        yield self.table

    def hints(self) -> list[Action]:
        label = "rewind to it" if self.session.status.live else "continue from it"
        return [
            action._replace(label=label) if action.key == "enter" else action for action in super().hints()
        ]

    @property
    def _selected(self) -> CheckpointInfo | None:
        return self._listed[min(self.table.cursor, len(self._listed) - 1)] if self._listed else None

    def prepare(self) -> None:
        """The cursor stays on its checkpoint while others come and go."""
        selected = self._selected
        self._listed = sorted(self.session.history.facts.checkpoints.values(), key=lambda info: -info.step)
        steps = [info.step for info in self._listed]
        if selected and selected.step in steps:
            self.table.cursor = steps.index(selected.step)

    def _rows(self, width: int) -> Rows:
        status, listed = self.session.status, self._listed

        def row(index: int) -> list[Line]:
            info = listed[index]
            return [
                [Span(f"{info.step:,}", "bold")],
                [Span(f"{info.epoch:,}")],
                [Span(number(info.value))],
                [Span(age(status.updated - info.time) if status.live else duration(info.seconds), "muted")],
                [Span(size(info.size), "muted")],
                [Span(self.session.folder.checkpoint(info.step).name, "muted")],
                checkpoint_tags(info, status),
            ]

        columns = [
            *(Column("step", True), Column("epoch", True), Column(tail(status.monitor or "", 20), True, 1)),
            *(Column("saved" if status.live else "after", True, 2), Column("size", True, 3)),
            *(Column("file", need=4), Column()),
        ]
        title = f"{plural(len(listed), 'checkpoint')}, {size(sum(info.size for info in listed))}"
        caption = [Span(tail(f"{self.session.folder}/checkpoints", width // 2), "muted")]
        return Rows(
            title if listed else "checkpoints", columns, len(listed), row, "none saved yet", caption, 2
        )

    async def action_pin(self) -> None:
        if info := self._selected:
            await self.screen.run_action(f"send('{'unpin' if info.pinned else 'pin'} {info.step}')")

    async def action_restore(self) -> None:
        if (info := self._selected) is None:
            return
        if self.session.status.live or self.session.link.read_only:
            await self.screen.run_action(f"rewind_to({info.step})")
            return

        async def confirmed(key: str | None) -> None:
            if key:
                await self.app.run_action(f"open({str(self.session.folder.checkpoint(info.step))!r})")

        text = "Training starts again from there. Later steps stay visible, dimmed."
        await self.app.push_screen(
            Question(f"Continue from step {info.step:,}?", text, {"y": "continue"}), confirmed
        )
