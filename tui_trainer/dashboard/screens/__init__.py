"""The run screen, the start screen and the dialogs."""
