import io
import json
import math
import os
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.run.tools import begin, end
from tests.support.process import PATIENCE_SECONDS, wait_for_status
from tui_trainer.run.events import (
    Evaluated,
    Plan,
    StateChanged,
)
from tui_trainer.run.folder import Identity, RunFolder
from tui_trainer.run.read.history import history, missing_steps, write_history
from tui_trainer.run.read.reader import status_from_journal
from tui_trainer.run.status import read_snapshot


def test_the_snapshot_and_the_export_tell_what_the_journal_holds(folder):
    recorder = begin(folder)
    recorder.log_step(1, 1, 4, 0.1, {"loss": math.inf, "=sum": 1.0})
    recorder.log_step(2, 1, 4, 0.2, {"loss": 0.1 + 0.2})
    for value in (9.0, math.nan):
        recorder.emit(Evaluated(epoch=1, seconds=0.3, cause="request", values={"val/loss": value}))
    end(recorder)

    for status in (read_snapshot(folder), status_from_journal(folder)):
        assert (status.step, repr(status.metrics)) == (
            2,
            repr({"loss": 0.1 + 0.2, "=sum": 1.0, "val/loss": math.nan}),
        )
    write_history(history(folder.journal), file := io.StringIO())
    assert file.getvalue().split() == [
        "step,epoch,name,value",
        "1,1,'=sum,1.0",
        "1,1,loss,inf",
        "2,1,loss,0.30000000000000004",
        "2,1,val/loss,nan",
    ]


def test_nothing_can_be_saved_once_the_journal_is_closed(folder):
    recorder = begin(folder)
    end(recorder)
    with pytest.raises(OSError, match="the launch is over"):
        recorder.sync()


@given(st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=4), min_size=1, max_size=4))
def test_values_come_back_at_the_steps_that_they_were_logged_at(tmp_path_factory, blocks):
    """Each number is how far the next step lies ahead."""
    folder = RunFolder(tmp_path_factory.mktemp("run"))
    folder.write_identity(Identity.new("run"))
    writer, step, logged = begin(folder), 0, {}
    for block in blocks:
        for stride in block:
            step += stride
            logged[step] = float(len(logged) + stride)
            writer.log_step(step, 1, 1, time.monotonic(), {"loss": logged[step]})
        writer.flush()
    end(writer)
    assert [(row.step, row.value) for row in history(folder.journal)] == list(logged.items())
    folder.status_file.unlink()
    assert missing_steps(folder) == []


def test_a_run_without_an_engine_is_read_and_steered_like_any_other(folder, cli):
    writer = begin(folder)
    limits = dict.fromkeys(["total_steps", "total_epochs", "steps_per_epoch"])
    writer.emit(Plan(**limits, monitor="", modes={}, device="cpu", precision="fp32", actions=("pause",)))
    writer.emit(StateChanged(state="running"))
    for step in range(10, 51, 10):
        writer.log_step(step, 1, 8, step / 10, {"loss": 1 / step})
    asking = cli.start("ctl", "run", "pause")
    writer.answer(writer.commands.get(timeout=PATIENCE_SECONDS), "as you wish")
    assert asking.communicate()[0] == "as you wish\n"
    status = json.loads(cli.run("status", "run", "--json").stdout)
    assert [status[key] for key in ("state", "step", "actions", "alerts")] == ["running", 50, ["pause"], {}]
    end(writer)
    assert cli.run("export", "run", "history.csv").stderr == ""
    assert Path("history.csv").read_text().split()[1:] == [f"{n},1,loss,{1 / n}" for n in range(10, 51, 10)]


def test_other_hosts_get_the_journal_and_the_log_before_the_status_that_tells_of_them(folder, monkeypatch):
    """Over NFS they see a file as it was when a descriptor of it was last closed."""
    close, shared = os.close, {}

    def close_and_share(descriptor):
        file = os.fstat(descriptor)
        shared[file.st_ino] = file.st_size
        close(descriptor)

    monkeypatch.setattr(os, "close", close_and_share)
    writer = begin(folder)
    writer.write_output("a line\n")
    writer.log_step(1, 1, 4, 0.1, {"loss": 1.0})
    status = wait_for_status(folder.path, lambda status: status.step == 1)
    assert shared[folder.journal.stat().st_ino] >= status.journal_bytes > 0
    assert shared[folder.log.stat().st_ino] >= len("a line\n")
    end(writer)
