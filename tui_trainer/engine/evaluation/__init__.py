"""Scores a model, and picks its best weights."""
