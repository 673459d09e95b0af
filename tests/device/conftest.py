"""These tests run only with `--device standin`, or the name of a real one, and then alone."""

import pytest

from tests.cli.conftest import command  # noqa: F401
from tests.device.tools import Device


@pytest.fixture
def device(request):
    return Device(request.config.getoption("--device"))


@pytest.fixture
def standin(device):
    if device.name != "standin":
        pytest.skip("looks at what only the stand-in records")
    from tests.device import standin

    return standin
