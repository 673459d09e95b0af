"""Commands, live settings, rewind and replay."""
