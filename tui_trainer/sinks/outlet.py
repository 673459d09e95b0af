from tui_trainer.run.nonblocking import write_unless_stalled

__all__ = ["write_unless_stalled"]
