"""Losses that combine other losses."""
