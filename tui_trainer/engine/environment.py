"""What every part of a job may count on: where it computes, and how it talks to the run."""

from dataclasses import dataclass

from tui_trainer.engine.compute.hardware import Hardware
from tui_trainer.engine.compute.seeding import Seeder
from tui_trainer.engine.inbox import Inbox
from tui_trainer.engine.parallel.ranks import Ranks
from tui_trainer.engine.timing import Timer
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.write.reporter import Reporter


@dataclass(frozen=True)
class Environment:
    hardware: Hardware  # device and precision
    ranks: Ranks
    seeder: Seeder
    folder: RunFolder
    reporter: Reporter  # events go out
    inbox: Inbox  # commands come in
    timer: Timer

    def warn(self, text: str) -> None:
        self.reporter.say(text, "warning")
