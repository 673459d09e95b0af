import errno
from pathlib import Path

import pytest

from tui_trainer.errors import Refusal
from tui_trainer.run import text
from tui_trainer.run.events import Scalars
from tui_trainer.run.files import link_whole, replacing
from tui_trainer.run.folder import RunFolder, find_runs
from tui_trainer.run.outcome import left_by
from tui_trainer.run.pace import Pace
from tui_trainer.run.read.listing import differing_keys


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), replacing(path) as file:
        file.write(b"new")
        raise OSError(errno.ENOSPC, "full")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_a_link_is_relative_or_else_a_copy(tmp_path, monkeypatch):
    def no_links(*_):
        raise OSError(errno.EPERM, "no links here")

    (target := tmp_path / "step.pt").write_text("weights")
    link_whole(tmp_path / "last.pt", target)
    assert (tmp_path / "last.pt").readlink() == Path("step.pt")
    monkeypatch.setattr(Path, "symlink_to", no_links)
    link_whole(tmp_path / "best.pt", target)
    assert (tmp_path / "best.pt").read_text() == "weights"


def test_a_folder_of_runs_means_its_newest(tmp_path):
    for name in ("002", "999", "1000", "1001"):
        (tmp_path / "runs" / name).mkdir(parents=True)
        if name != "1001":
            (tmp_path / "runs" / name / "run.json").touch()
    assert str(RunFolder.existing(Path("runs"))) == "runs/1000"
    assert len(list(find_runs(tmp_path))) == 3
    for path, cause in (("runs/1001", "is not a run folder"), ("none", "does not exist")):
        with pytest.raises(Refusal, match=cause):
            RunFolder.existing(Path(path))


def test_differing_keys():
    assert differing_keys([{"a": 1, "b": 2}, {"a": 1, "b": 3, "c": 0}]) == ["b", "c"]


def test_exit_codes():
    codes = [left_by(source).exit_code for source in ("SIGINT", "SIGTERM", "key", "quit_after_minutes")]
    assert codes == [130, 143, 75, 75]


def test_the_speed_is_recent_and_the_time_left_looks_further_back():
    pace = Pace()
    for step, seconds in ((0, 0), (100, 100), (140, 110), (180, 120)):
        pace.add(Scalars(step=step, first_step=0, epoch=1, samples=80, started=0, ended=seconds, columns={}))
    assert pace.speed() == (4, 8)
    assert pace.seconds_left(360) == 120


def test_users_text_cannot_act_on_a_terminal():
    assert text.printable("ü\t\x1b[2J\r\x9b\u202e\udcff\n") == "ü\t\\x1b[2J\\r\\x9b\\u202e\\udcff\n"


def test_figures_are_spelled_for_people():
    numbers = (None, 0, 0.123456, 999.96, 1.5e-7, float("nan"))
    assert list(map(text.number, numbers)) == ["-", "0", "0.1235", "1000", "1.50e-7", "nan"]
    assert list(map(text.duration, (59.6, 3660, 90000))) == ["1m 00s", "1h 01m", "1d 1h"]
    assert list(map(text.size, (999, 999.5, 2.5e12))) == ["999 B", "1 kB", "2.5 TB"]
