"""The keys that act on a run."""

from textual.screen import Screen

from tui_trainer.dashboard import catalog
from tui_trainer.dashboard.lines import Span
from tui_trainer.dashboard.screens.dialogs import Item, Picker, Prompt, Question
from tui_trainer.dashboard.session import Session
from tui_trainer.dashboard.widgets.table import Column
from tui_trainer.run.commands import parse_command
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.text import number, plural, rate


class SteeringScreen(Screen[None]):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, self.notices = session, session.notices

    def action_answer_key(self) -> None:
        """Draw at once what a key has changed."""
        raise NotImplementedError

    def send(self, *words: str) -> None:
        self.session.send(*words)
        self.action_answer_key()

    def refuse(self, reason: str) -> None:
        self.notices.refuse(reason)
        self.action_answer_key()

    def may_steer(self) -> bool:
        if refusal := self.session.steering_refusal():
            self.refuse(refusal)
        return refusal is None

    async def confirm(self, question: Question, *words: str) -> None:
        if self.may_steer():
            await self.app.push_screen(question, lambda key: self.send(*words) if key else None)

    def action_send(self, command: str) -> None:
        self.send(*command.split())

    def action_set(self, assignments: list[str]) -> None:
        self.send("set", *assignments)

    def action_pause(self) -> None:
        paused = self.session.status.state == "paused"
        for command in self.notices.pending.values():  # a second press takes back the first
            paused = {"pause": True, "continue": False}.get(command.action, paused)
        self.send("continue" if paused else "pause")

    async def action_stop(self) -> None:
        text = "It evaluates, writes the final weights and counts as finished."
        await self.confirm(Question("Stop the run early?", text, {"y": "stop"}), "stop")

    async def action_set_rate(self) -> None:
        if self.may_steer():
            title = f"Set the learning rate, now {rate(self.session.status.lr)}"
            text = "A rate such as 1e-4, a factor such as 2x, or undo for the last change."
            prompt = Prompt(title, text, lambda typed: parse_command(["lr", typed], "key"))
            await self.app.push_screen(prompt, lambda typed: self.send("lr", typed) if typed else None)

    async def action_rewind(self) -> None:
        if not self.may_steer():
            return
        status = self.session.status
        items = [
            Item(
                info.step,
                [
                    [Span(f"{info.step:,}", "bold")],
                    [Span(f"{info.epoch:,}")],
                    [Span(number(info.value))],
                    catalog.checkpoint_tags(info, status),
                ],
            )
            for _, info in sorted(self.session.history.facts.checkpoints.items(), reverse=True)
        ]
        columns = [
            Column("step", True),
            Column("epoch", True),
            Column(status.monitor or "", True, 1),
            Column(),
        ]
        picker = Picker("Rewind to a checkpoint", columns, lambda: items)
        await self.app.push_screen(
            picker, lambda step: None if step is None else self.send("rewind", str(step))
        )

    async def action_rewind_to(self, step: int) -> None:
        undone = plural(max(self.session.status.step - step, 0), "step")
        text = f"That undoes {undone}. Their curve stays visible, dimmed."
        await self.confirm(Question(f"Rewind to step {step:,}?", text, {"y": "rewind"}), "rewind", str(step))

    async def action_compare(self) -> None:
        session = self.session
        overlaid = [overlay.folder for overlay in session.overlays]

        def find() -> list[Item[RunFolder]]:
            return [
                Item(run.folder, [[Span("✓" * (run.folder in overlaid), "good")], *catalog.run_cells(run)])
                for run in catalog.runs(also=overlaid, beside=session.folder)
                if run.folder != session.folder
            ]

        async def chosen(folder: RunFolder | None) -> None:
            if folder is not None:
                session.toggle_overlay(folder)
                await self.run_action("view('compare')")

        await self.app.push_screen(Picker("Overlay a run", [Column(), *catalog.RUN_COLUMNS], find), chosen)

    async def action_open(self) -> None:
        await self.app.run_action("open")

    async def action_detach(self) -> None:
        await self.app.run_action("detach")

    async def action_quit(self) -> None:
        async def confirmed(key: str | None) -> None:
            if key:
                await self.app.run_action("leave")

        if self.session.trains_here and self.session.status.state != "starting":
            text = "The run is saved at this step, and can be continued later."
            await self.app.push_screen(Question("Save and quit?", text, {"y": "quit"}), confirmed)
        else:
            await confirmed("y")
