"""The former place of `launch.process.background`."""

from tui_trainer.launch.process.background import Tether, start

__all__ = ["Tether", "start"]
