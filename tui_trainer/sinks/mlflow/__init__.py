"""Copies a run's journal to an MLflow server.

A process of its own does it: MLflow's client holds the GIL for long, draws from the global `random`, and
cannot be interrupted while it waits. The journal is the queue, so an outage loses nothing.
"""
