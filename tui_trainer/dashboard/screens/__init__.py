"""The two screens: the start screen, and that of a run."""
