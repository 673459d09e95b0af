"""Checkpoints: what they hold, when they are written, and which are kept."""
