import pytest

from tui_trainer.run.folder import Identity, RunFolder


@pytest.fixture
def folder(tmp_path):
    """A run that has not begun."""
    folder = RunFolder(tmp_path / "run")
    folder.path.mkdir()
    folder.write_identity(Identity.new("run"))
    return folder
