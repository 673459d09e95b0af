"""Readers of a run's events, each on a thread of its own, so that training waits for none of them."""
