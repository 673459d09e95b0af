import subprocess

import pytest

from tui_trainer.cli.main import run_command


@pytest.fixture
def command(capsys):
    """A command in the test's own process, which spares it the loading of torch."""

    def run(*words, code=0):
        capsys.readouterr()
        returned = run_command([str(word) for word in words])
        out, err = capsys.readouterr()
        assert returned == code, f"{out}\n{err}"
        return subprocess.CompletedProcess(words, returned, out, err)

    return run
