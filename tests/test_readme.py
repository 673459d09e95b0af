"""The commands and examples that a newcomer meets first, run as they are printed."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.training import train

ROOT = Path(__file__).parents[1]


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.S | re.M)
    chosen = [(language, text) for language, text in found if language in languages]
    assert chosen, f"{page} has no such example"
    return chosen


def commands(text):
    return [words for line in text.splitlines() if (words := shlex.split(line, comments=True))]


def test_the_readmes_configs_learn():
    for _, text in blocks("README.md", "yaml"):
        Path("job.yaml").write_text(text, encoding="utf-8")
        losses = list(train("job.yaml").values("val/loss").values())
        assert losses[-1] < losses[0] / 2


def test_the_readmes_make_targets_exist(cli):
    if shutil.which("make") is None:
        pytest.skip("make is not installed")
    lines = [words for _, text in blocks("README.md", "sh") for words in commands(text)]
    for _, *arguments in (words for words in lines if words[0] == "make"):
        cli.run("--dry-run", *arguments, program=["make"], cwd=ROOT)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/getting-started.md", "docs/porting.md"])
def test_following_the_page_in_an_empty_folder(cli, page):
    """An example that begins with a file's name as a comment is that file."""
    for language, text in blocks(page, "sh", "python", "yaml"):
        if named := re.match(r"# (\w+\.(py|yaml))\n", text):
            Path(named[1]).write_text(text, encoding="utf-8")
        elif language == "python":
            cli.run("-c", text, program=[sys.executable])
        elif language == "sh":
            for program, *words in commands(text):
                assert program in ("tui-trainer", "make", "pip"), "no test covers this line"
                if program == "tui-trainer":  # test_install.py installs, and runs what `make demo` runs
                    assert "NOT EXACT" not in cli.run(*words).stdout
    assert list(Path("runs").glob("*/001/model.pt"))


@pytest.mark.slow
def test_the_ported_config_trains_as_its_script_does(cli):
    (_, script), (_, config), _ = blocks("docs/porting.md", "python", "yaml")
    Path("train.py").write_text(script, encoding="utf-8")
    Path("job.yaml").write_text(config, encoding="utf-8")
    lines = cli.run("train.py", program=[sys.executable]).stdout.splitlines()
    steps, rates, accuracies = zip(*(map(float, line.split()) for line in lines), strict=True)
    run = train("job.yaml")
    assert tuple(run.values("val/accuracy")) == steps
    assert [run.values("lr")[step] for step in steps] == pytest.approx(rates)
    assert run.values("val/accuracy")[300] == pytest.approx(accuracies[-1], abs=0.02)


@pytest.mark.slow
def test_the_python_page_is_one_script(cli):
    script = "\n".join(text for _, text in blocks("docs/python.md", "python"))
    accuracy = re.search(r"^finished (\S+) ", cli.run("-c", script, program=[sys.executable]).stdout, re.M)
    assert float(accuracy[1]) > 0.85
