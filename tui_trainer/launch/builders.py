"""Tells the config package which short names there are."""

from pathlib import Path

from tui_trainer import builtin, callbacks
from tui_trainer.config import Builder, Config

SHORT_NAMES = (
    builtin.SHORT_NAMES | callbacks.SHORT_NAMES | {"Pretrained": "tui_trainer.launch.pretrained:pretrained"}
)
_NAMESPACES = ("torch.nn", "torch.optim", "torch.optim.lr_scheduler")


def make_builder(config: Config, source_copies: Path | None = None) -> Builder:
    return Builder(config, SHORT_NAMES, _NAMESPACES, source_copies)
