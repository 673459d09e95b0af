"""Wires a config, a run folder, the engine and the sinks together, for the command line and for `fit`."""
