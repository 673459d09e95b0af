import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "scripts" / "soak.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", [("--kills", 15), ("--kills", 8, "--turns")], ids=["one optimizer", "turns"]
)
def test_a_short_soak_ends_as_an_unbroken_run_does(cli, words):
    process = cli.start(*words, "--seed", 1, program=(sys.executable, SOAK))
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert "the weights and the history equal an unbroken run's" in stdout
