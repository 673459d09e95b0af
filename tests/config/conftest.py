import sys
import textwrap

import pytest

from tui_trainer.builtin import SHORT_NAMES
from tui_trainer.config import Builder, ConfigError, load_config

LEAST = {"data": {"train": "Digits"}, "model": "Identity"}
NAMESPACES = ("torch.nn", "torch.optim", "torch.optim.lr_scheduler")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    return write


@pytest.fixture
def load(write):
    """Loads the text as cfg.yaml, over the few keys that every config needs."""
    return lambda text="", *overrides: load_config([LEAST, write("cfg.yaml", text)], overrides)


@pytest.fixture
def refusal(load):
    def refusal(text="", *overrides):
        with pytest.raises(ConfigError) as caught:
            load(text, *overrides)
        return str(caught.value)

    return refusal


@pytest.fixture
def builder_for():
    return lambda config, copies=None: Builder(config, SHORT_NAMES, NAMESPACES, copies)
