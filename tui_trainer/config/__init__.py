"""Reads, merges and checks configs, and builds the components that they name."""
