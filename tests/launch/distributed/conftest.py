import pytest

from tests.launch.distributed.support import Team


@pytest.fixture(scope="session")
def two(tmp_path_factory):
    team = Team(2, tmp_path_factory.mktemp("two"))
    yield team
    team.close()


@pytest.fixture(scope="session")
def three(tmp_path_factory):
    team = Team(3, tmp_path_factory.mktemp("three"))
    yield team
    team.close()
