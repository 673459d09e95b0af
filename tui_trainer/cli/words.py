from tui_trainer.cli.arguments import split_words

__all__ = ["split_words"]
