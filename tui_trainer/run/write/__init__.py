"""Writes a live run's folder. It needs no engine."""
