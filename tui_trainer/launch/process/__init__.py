"""The process around a run: its signals, its output and its host."""
