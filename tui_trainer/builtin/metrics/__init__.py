"""Metrics that pool exactly: each batch gives a tally, and a value comes from the tallies' total."""
