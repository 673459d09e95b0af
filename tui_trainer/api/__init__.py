"""The functions that users call from Python. `tui_trainer` exports them."""
