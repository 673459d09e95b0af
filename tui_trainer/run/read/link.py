"""How a dashboard or `ctl` holds on to a run: it reads the folder, and sends commands."""

from typing import Protocol

from tui_trainer.errors import Refusal
from tui_trainer.run import mailbox
from tui_trainer.run.commands import Command
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.journal import require_readable
from tui_trainer.run.read.liveness import FolderReader
from tui_trainer.run.read.reader import RunReader
from tui_trainer.run.tracking import tracked


class Link(RunReader, Protocol):
    """A command's answer appears in `status().answers`, under its id."""

    @property
    def attached(self) -> bool:
        """True if the run trains in another process, and so goes on when this one ends."""

    @property
    def read_only(self) -> bool: ...

    def send(self, command: Command) -> None:
        """Returns at once. Raises `Refusal` if the command cannot be delivered."""


class FolderLink(FolderReader):
    """A link to a run in another process, perhaps on another host, or to one that has ended."""

    attached = True

    def __init__(self, folder: RunFolder, *, read_only: bool = False) -> None:
        require_readable(folder)
        super().__init__(tracked(folder))
        self.read_only = read_only
        self._letters: dict[str, str] = {}

    def send(self, command: Command) -> None:
        if self.read_only:
            raise Refusal("this dashboard is read-only")
        status = self.status()
        if not status.live:
            raise Refusal(f"{self.folder} is not training: its state is {status.state}")
        self._letters[command.id] = mailbox.post(self.folder, status.launch, command).name

    def withdraw(self, command: Command) -> bool:
        """True if the run had not taken the command, and now never will."""
        return mailbox.withdraw(self.folder.path / self._letters.pop(command.id))
