"""Small windows over a screen. `await dialog.ask()` shows one, and returns its answer."""
