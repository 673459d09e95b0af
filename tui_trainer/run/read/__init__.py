"""Reads a run's folder, live or ended."""
