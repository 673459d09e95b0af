import errno
from pathlib import Path

import pytest

from tui_trainer.run.files import link_whole, replacing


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
