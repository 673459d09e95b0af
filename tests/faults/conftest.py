import pytest

from tests.faults.job import Job
from tests.support.terminal import Terminal


@pytest.fixture
def job(cli):
    return Job(cli)


@pytest.fixture
def new_terminal(cli):
    opened = []

    def new(**size):
        opened.append(Terminal(cli, **size))
        return opened[-1]

    yield new
    cli.end_all()  # while they are still the shells' children
    for terminal in opened:
        terminal.hang_up()


@pytest.fixture
def terminal(new_terminal):
    return new_terminal()
