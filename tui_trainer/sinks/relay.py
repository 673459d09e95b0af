from tui_trainer.sinks.base import SinkThread as Relay

__all__ = ["Relay"]
