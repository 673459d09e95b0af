import contextlib
import os
from pathlib import Path

import pytest

from tests.run.tools import beat, locked
from tui_trainer.errors import Refusal
from tui_trainer.run.commands import Command
from tui_trainer.run.folder import RunFolder
from tui_trainer.run.read.link import FolderLink

NOBODY = 65534


def test_a_read_only_link_and_a_link_to_an_ended_run_send_nothing(folder):
    beat(folder)
    with locked(folder), pytest.raises(Refusal, match="read-only"):
        FolderLink(folder, read_only=True).send(Command("save"))
    with pytest.raises(Refusal, match="its state is lost"):
        FolderLink(folder).send(Command("save"))
    assert not list(folder.path.glob(".command-*"))


def test_who_may_only_read_the_folder_can_watch_but_not_steer(folder, tmp_path):
    beat(folder)
    with locked(folder), contextlib.ExitStack() as undo:
        tmp_path.chmod(0o755)
        folder.path.chmod(0o555)
        undo.callback(folder.path.chmod, 0o755)
        if os.geteuid() == 0:  # who may write anywhere
            os.seteuid(NOBODY)
            undo.callback(os.seteuid, 0)
        link = FolderLink(RunFolder(Path("run")))
        assert link.status().state == "running"
        with pytest.raises(Refusal, match="cannot steer run, as we cannot write to it"):
            link.send(Command("save"))
