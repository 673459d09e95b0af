"""The former name of `Shutdown`."""

from tui_trainer.launch.distributed.connection import Shutdown

Dismissal = Shutdown
