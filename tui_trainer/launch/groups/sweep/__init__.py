"""Sweeps: a group with a run for each setting. Read `runner.py`, then `worker.py`."""
