from tui_trainer.api.fitting import FitResult, TrainingFailed, fit

__all__ = ["FitResult", "TrainingFailed", "fit"]
